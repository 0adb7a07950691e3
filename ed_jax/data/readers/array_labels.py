"""The labels of `.npz` files: their shapes, their spellings, and their class numbers."""

import itertools
from collections.abc import Sequence

import numpy as np

from ed_jax.core.errors import InputError
from ed_jax.data import missing
from ed_jax.data.classes import outputs_for
from ed_jax.data.label_encoder import LabelEncoder, refuse_missing, untrained_label_error


def flatten_labels(labels: np.ndarray, count: int, where: str) -> np.ndarray:
    """Returns one label for each of `count` examples, also from a column or from one-hot rows."""
    if labels.shape in ((count, 1), (1, count)):
        return labels.ravel()
    if _is_one_hot(labels):
        return labels.argmax(axis=1)
    if labels.ndim != 1 or labels.dtype.kind in "cV":
        raise InputError(
            f"{where}: the labels have shape {list(labels.shape)}; give one class for each "
            "example, as [n], [n, 1] or one-hot rows. Or set task=regression or task=multilabel."
        )
    return labels


def _is_one_hot(labels: np.ndarray) -> bool:
    if labels.ndim != 2 or labels.dtype.kind not in "biuf":
        return False
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all())


def are_withheld(labels: np.ndarray) -> bool:
    """Returns whether every label is a mark for a missing one, as in a competition's test set."""
    if not labels.size:
        return False
    words = {str(label).casefold() for label in np.unique(labels).tolist()}
    return words.issubset(missing.WITHHELD_IN_ARRAYS)


def number_labels(
    shards: Sequence[np.ndarray],
    wheres: Sequence[str],
    in_training: Sequence[bool],
    num_classes: int,
) -> tuple[list[np.ndarray], tuple[str, ...]]:
    """Returns each shard's labels as int32, and the names of the classes.

    Dates count as words, and numerals such as `"7"` as numbers.
    """
    all_text = all(shard.dtype.kind in "US" for shard in shards)
    if any(shard.dtype.kind in "USMm" for shard in shards):
        shards = [_as_words(shard) for shard in shards]
        if all_text and any(in_training):
            shards = _spelt_as_in_training(shards, wheres, in_training)
        if all(np.char.isdecimal(shard).all() for shard in shards):
            shards = [shard.astype(float) for shard in shards]
    encoder = LabelEncoder.fit(shards, wheres, num_classes)
    return [encoder.encode(shard) for shard in shards], encoder.names


def _as_words(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind == "S":
        return np.char.strip(np.char.decode(labels, "utf-8", "replace"))
    return np.char.strip(labels.astype(str))


def _spelt_as_in_training(
    shards: Sequence[np.ndarray], wheres: Sequence[str], in_training: Sequence[bool]
) -> list[np.ndarray]:
    """Spells held-out words as the training shards do, and refuses any that those lack."""
    names = np.unique(np.concatenate(list(itertools.compress(shards, in_training))))
    if np.char.isdecimal(names).all():
        return list(shards)
    respelt = []
    for shard, where in zip(shards, wheres, strict=True):
        refuse_missing(shard, where)
        words, word_of_row = np.unique(shard, return_inverse=True)
        matches = outputs_for(words.tolist(), names.tolist(), by_number=False)
        if None in matches:
            raise untrained_label_error(str(words[matches.index(None)]), where)
        respelt.append(names[np.array(matches)][word_of_row])
    return respelt
