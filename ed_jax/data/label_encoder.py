"""Numbers the classes of a data set, and refuses labels that are no classes.

Arrays in Python, `.npz` files and tables all number their classes here. What only one format
needs comes first, in its reader: `readers/array_labels.py` strips and decodes words, and
`tables/spellings.py` joins the spellings of a class. Stored runs depend on the numbering.
"""

import dataclasses
import functools
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ed_jax.core.errors import InputError
from ed_jax.data import missing

_MAX_CLASSES = 1_000_000
_UNNAMED_DATA = "The data"


@dataclasses.dataclass(frozen=True)
class LabelEncoder:
    """Maps labels to class numbers.

    Attributes:
      names: the name of each class, in the order of their numbers.
      limit: if the labels are class numbers already, all must be below this. If they are names,
        it is None.
    """

    names: tuple[str, ...]
    limit: int | None = None

    @classmethod
    def fit(
        cls, shards: Sequence[np.ndarray], wheres: Sequence[str], num_classes: int = 0
    ) -> "LabelEncoder":
        """Finds the classes in arrays of labels, which hold either all words or all numbers.

        Words are numbered alphabetically. Numbers stay as they are, so every number up to the
        largest is a class, whether it occurs or not.

        Args:
          shards: the labels, in one array or several.
          wheres: the place of each shard, for messages. It is empty for data that is in no file.
          num_classes: the number of classes, or 0 if the user has not set it.
        """
        if shards[0].dtype.kind == "U":
            for shard, where in zip(shards, wheres, strict=True):
                refuse_missing(shard, where or _UNNAMED_DATA)
            return cls(tuple(np.unique(np.concatenate(shards)).tolist()))

        values = np.concatenate(shards).astype(float)
        if not num_classes and np.isfinite(values).all():
            refuse_measurements(values, wheres[0] or _UNNAMED_DATA)
        limit = num_classes or _MAX_CLASSES
        for shard, where in zip(shards, wheres, strict=True):
            _refuse_out_of_range(shard, limit, where)
        count = int(values.max()) + 1
        return cls(tuple(str(number) for number in range(count)), limit)

    @classmethod
    def from_groups(cls, names_by_key: Mapping[str, Collection[str]]) -> "LabelEncoder":
        """Numbers classes in the order of their keys, and alphabetically if they share a key."""
        groups = [sorted(names_by_key[key]) for key in sorted_keys(names_by_key)]
        return cls(tuple(name for group in groups for name in group))

    def encode(self, labels: np.ndarray) -> np.ndarray:
        """Returns the class number of each label, as a flat array of int32."""
        if self.limit is None:
            return self.encode_names(labels.ravel().tolist())
        _refuse_out_of_range(labels, self.limit)
        return labels.ravel().astype(float).astype(np.int32)

    def encode_names(self, names: Sequence[str]) -> np.ndarray:
        """Returns the class number of each name, as an array of int32."""
        numbers = self._numbers
        unknown = {name for name in names if name not in numbers}
        if unknown:
            raise InputError(f"The label {min(unknown)!r} is new; number a large source's classes.")
        return np.array([numbers[name] for name in names], np.int32)

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.names)}


def sorted_keys(keys: Collection[str]) -> list[str]:
    """Sorts keys by value if all are whole numbers, and otherwise alphabetically."""
    if all(re.fullmatch(r"-?\d+", key) for key in keys):
        return sorted(keys, key=int)
    return sorted(keys)


def refuse_missing(labels: np.ndarray, where: str) -> None:
    """Refuses words that only say that a label is missing."""
    words, counts = np.unique(labels, return_counts=True)
    exact_marks = {missing.NOT_A_TIME, *missing.rare_dashes(words.tolist(), counts)}
    for word in words.tolist():
        if word.strip().casefold() in missing.IN_LABELS or word in exact_marks:
            example = (labels.ravel() == word).argmax()
            raise InputError(
                f"{where}: example {example} has the label {word!r}, which marks a missing value; "
                "fill it in, remove the example, or rename the class."
            )


def refuse_measurements(labels: np.ndarray, where: str, *, sparse: bool = True) -> None:
    """Refuses numbers that look like measurements rather than classes.

    Over 20 different numbers are classes only if they count from 0 or 1, with few gaps. With
    `sparse`, any whole numbers are classes too if each has ten examples on average.
    """
    values = np.unique(labels)
    if len(values) <= 20:
        return
    whole = (values == values.round()).all()
    counting = values[0] in (0, 1) and len(values) > 0.8 * values[-1]
    repeated = sparse and len(labels) >= 10 * len(values)
    if whole and (counting or repeated):
        return
    raise InputError(
        f"{where} has {len(values):,} different labels from {values[0]:g} to {values[-1]:g}, "
        "which look like measurements. Set task=regression; or, if they are classes, "
        "data.num_classes."
    )


def untrained_label_error(label: str, where: str) -> InputError:
    """Returns the error for a held-out label that the training split lacks."""
    return InputError(
        f"{where}: the training split has no label {label!r}; mend or remove those examples."
    )


def _refuse_out_of_range(labels: np.ndarray, limit: int, where: str = "") -> None:
    """Requires whole numbers below `limit`.

    Without `where`, the labels may be a sample or several splits, so no position is named.
    """
    labels = labels.ravel()
    values = labels.astype(float)
    valid = (values >= 0) & (values < limit) & (values == values.round())
    if valid.all():
        return
    example = valid.argmin()
    if where:
        subject = f"{where}: label {labels[example]} of example {example}"
    else:
        subject = f"The label {values[example]:g}"
    raise InputError(
        f"{subject} is out of range, so it is no class. Labels must be whole numbers in "
        f"0..{limit - 1}, or names. Mend it, check data.num_classes, or for measurements set "
        "task=regression."
    )
