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
    """One key for `Tabby_cat` and `tabby cat`, or for `07` and `7`."""
    key = " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())
    return str(int(key)) if key.isdecimal() else key


def outputs_for(
    names: Sequence[str], model: Sequence[str], width: int = 0, by_number: bool = True
) -> list[int | None]:
    """For each class, the output of a model with these names and this many outputs, or None."""
    keys, width = list(map(class_key, names)), width or len(model)
    exact = {name: i for i, name in enumerate(model)}
    places: dict[str, set[int]] = {}
    for i, name in enumerate(model):
        places.setdefault(class_key(name), set()).add(i)
    whole = set(places)
    for i, name in enumerate(model):  # ImageNet's names list synonyms: `tench, Tinca tinca`.
        for synonym in {*map(class_key, name.split(","))} - whole:
            places.setdefault(synonym, set()).add(i)
    if len(model) == 2 and {TRUTH.get(key) for key in whole} == {0, 1}:
        places = {word: places[key] for key in whole for word in TRUTH if TRUTH[word] == TRUTH[key]}
    numbered = by_number and all(key.isdecimal() for key in keys)
    if numbered and not any(key.isdecimal() for key in whole):
        return [int(key) if int(key) < width else None for key in keys]
    imagenet = len(keys) == width == 1000 and all(map(_WORDNET_ID.fullmatch, keys))
    if imagenet and not any(map(_WORDNET_ID.fullmatch, whole)):  # Its ids, in order, are numbers.
        ranks = {key: i for i, key in enumerate(sorted(keys))}
        return [ranks[key] for key in keys]
    places |= {str(i): {i} for i in range(len(model), width)}
    found = (places.get(key, set()) for key in keys)
    return [
        exact.get(name, min(own) if len(own) == 1 else None)
        for name, own in zip(names, found, strict=True)
    ]


def why_unmatched(names: Sequence[str], outputs: Sequence[int | None], model: Sequence[str]) -> str:
    """Empty if every class has an output."""
    lacking = [name for name, output in zip(names, outputs, strict=True) if output is None]
    if not lacking:
        return ""
    own = ", ".join(repr(name[:20]) for name in model[:3]) + ", …" * (len(model) > 3)
    more = f" and {len(lacking) - 1:,} more" if len(lacking) > 1 else ""
    return f"the class {lacking[0]!r}{more}, which the model lacks (it has {own})"


def relabelled(
    source: Source, names: Sequence[str], model: Sequence[str], task: str, width: int = 0
) -> tuple[Source, str]:
    """A source with the model's numbers for its labels; or as it is, with `why_unmatched`."""
    if tuple(names) == tuple(model):
        return source, ""
    if task != "classification":
        outputs = outputs_for(names, model)
        tags = task == "multilabel" and isinstance(source, ArraySource)  # Some may not occur.
        if None in outputs or (len(names) != len(model) and not tags):
            return (
                source,
                f"the targets {', '.join(names[:9])}, and the model {', '.join(model[:9])}",
            )
        assert isinstance(source, ArraySource)
        labels = np.zeros((len(source), len(model)), source.labels.dtype)
        labels[:, np.array(outputs)] = source.labels
        return dataclasses.replace(source, labels=labels), ""
    # An array's classes are all numbers up to its largest, whether they occur or not.
    known = known_labels(source)
    occur = range(len(names)) if known is None else np.unique(known).tolist()
    own = [names[i] for i in occur]
    if why := why_unmatched(own, outputs := outputs_for(own, model, width), model):
        return source, why
    numbers = np.zeros(len(names), np.int32)
    numbers[list(occur)] = np.array(outputs)
    if isinstance(source, ArraySource):
        return dataclasses.replace(source, labels=numbers[source.labels]), ""
    return Relabelled(source, tuple(numbers.tolist())), ""
