"""Matches a data set's classes to a model's outputs: by name, or by number. Never by position."""

import dataclasses
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from ed_jax.data.sources import ArraySource, Relabelled, Source
from ed_jax.data.targets import known_labels

TRUTH = {"0": 0, "1": 1, "false": 0, "true": 1, "no": 0, "yes": 1}
_WORDNET_ID = re.compile(r"n\d{8}")


def class_key(name: str) -> str:
    """Returns one key for `Tabby_cat` and `tabby cat`, or for `07` and `7`."""
    key = " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())
    return str(int(key)) if key.isdecimal() else key


def outputs_for(
    names: Sequence[str], model: Sequence[str], width: int = 0, by_number: bool = True
) -> list[int | None]:
    """Finds the model's output for each class, or None for a class that the model lacks.

    Args:
      names: the names of the data's classes.
      model: the names of the model's outputs.
      width: the number of the model's outputs, if it has more than it names.
      by_number: whether classes that are all numbers may stand for the outputs of those numbers,
        if the model names none of its outputs by a number.
    """
    keys = [class_key(name) for name in names]
    model_keys = {class_key(name) for name in model}
    width = width or len(model)

    numbered = by_number and all(key.isdecimal() for key in keys)
    if numbered and not any(key.isdecimal() for key in model_keys):
        return [int(key) if int(key) < width else None for key in keys]

    imagenet = len(keys) == width == 1000 and all(_WORDNET_ID.fullmatch(key) for key in keys)
    if imagenet and not any(_WORDNET_ID.fullmatch(key) for key in model_keys):
        # ImageNet's classes are numbered in the order of their WordNet ids.
        ranks = {key: rank for rank, key in enumerate(sorted(keys))}
        return [ranks[key] for key in keys]

    exact = {name: output for output, name in enumerate(model)}
    candidates = _outputs_by_key(model)
    for unnamed in range(len(model), width):
        candidates[str(unnamed)] = {unnamed}
    unambiguous = {key: min(outputs) for key, outputs in candidates.items() if len(outputs) == 1}
    return [exact.get(name, unambiguous.get(key)) for name, key in zip(names, keys, strict=True)]


def _outputs_by_key(model: Sequence[str]) -> dict[str, set[int]]:
    """Maps each key that could name an output of the model to the outputs that it could name."""
    outputs: dict[str, set[int]] = {}
    for output, name in enumerate(model):
        outputs.setdefault(class_key(name), set()).add(output)
    full_keys = set(outputs)

    if len(model) == 2 and {TRUTH.get(key) for key in full_keys} == {0, 1}:
        by_truth = {TRUTH[key]: outputs[key] for key in full_keys}
        return {word: by_truth[truth] for word, truth in TRUTH.items()}

    for output, name in enumerate(model):  # ImageNet's names list synonyms: `tench, Tinca tinca`.
        synonyms = {class_key(part) for part in name.split(",")}
        for synonym in synonyms - full_keys:
            outputs.setdefault(synonym, set()).add(output)
    return outputs


def why_unmatched(names: Sequence[str], outputs: Sequence[int | None], model: Sequence[str]) -> str:
    """Names the classes that have no output, as the end of "The data has …", or returns ""."""
    lacking = [name for name, output in zip(names, outputs, strict=True) if output is None]
    if not lacking:
        return ""
    examples = ", ".join(repr(name[:20]) for name in model[:3])
    if len(model) > 3:
        examples += ", …"
    more = f" and {len(lacking) - 1:,} more" if len(lacking) > 1 else ""
    return f"the class {lacking[0]!r}{more}, which the model lacks (it has {examples})"


def relabelled(
    source: Source, names: Sequence[str], model: Sequence[str], task: str, width: int = 0
) -> tuple[Source, str]:
    """Gives a source's labels the numbers of the model's outputs.

    Returns:
      The new source and an empty text. If the two do not match, the source as it was and the
      reason, as the end of "The data has …".
    """
    if tuple(names) == tuple(model):
        return source, ""
    if task == "classification":
        return _renumber_classes(source, names, model, width)
    return _reorder_targets(source, names, model, task)


def _renumber_classes(
    source: Source, names: Sequence[str], model: Sequence[str], width: int
) -> tuple[Source, str]:
    # An array's classes are all numbers up to its largest, whether they occur or not.
    labels = known_labels(source)
    occurring = list(range(len(names))) if labels is None else np.unique(labels).tolist()
    occurring_names = [names[i] for i in occurring]
    outputs = outputs_for(occurring_names, model, width)
    reason = why_unmatched(occurring_names, outputs, model)
    if reason:
        return source, reason
    numbers = np.zeros(len(names), np.int32)
    numbers[occurring] = np.array(outputs)
    if isinstance(source, ArraySource):
        return dataclasses.replace(source, labels=numbers[source.labels]), ""
    return Relabelled(source, tuple(numbers.tolist())), ""


def _reorder_targets(
    source: Source, names: Sequence[str], model: Sequence[str], task: str
) -> tuple[Source, str]:
    """Moves each column of targets to the model's output of the same name.

    Returns the new source and "". If the names do not match, it returns the source as it is, and
    words that describe the mismatch.
    """
    outputs = outputs_for(names, model)
    # Some of the model's tags may not occur in this data.
    may_lack_some = task == "multilabel" and isinstance(source, ArraySource)
    if None in outputs or (len(names) != len(model) and not may_lack_some):
        return source, f"the targets {', '.join(names[:9])}, and the model {', '.join(model[:9])}"
    assert isinstance(source, ArraySource)
    labels = np.zeros((len(source), len(model)), source.labels.dtype)
    labels[:, np.array(outputs)] = source.labels
    return dataclasses.replace(source, labels=labels), ""
