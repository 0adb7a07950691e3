"""What holds for targets, whichever reader they come from."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ed_jax.core.errors import InputError
from ed_jax.data import sources
from ed_jax.data.sources import ArraySource, Source, Subset

MAX_TAGS = 10_000
MAX_READ = 50_000  # Of a source that holds no array of its labels.
_MAX_LISTED = 20
_DOUBTFUL = ("none", "null", "na", "n/a", "-", "-1", "-100", "unknown", "unlabeled", "unlabelled")
_MARKS = ("", "?", "nan", "<na>", "#n/a")


def varies(values: np.ndarray) -> bool:
    """Whether they differ by more than rounding, which standardising would blow up."""
    spread, size = float(values.max()) - float(values.min()), float(np.abs(values).max())
    if spread <= 1e-13 * size:
        return False
    close = (spread < 1e-5 * size or size < 1e-14) and (values != values.round()).any()
    return not close or len(np.unique(values)) > 16


class Scaling(NamedTuple):
    """The mean and the standard deviation of each column, by which it is standardised."""

    mean: tuple[float, ...]
    scale: tuple[float, ...]

    @classmethod
    def of(cls, rows: np.ndarray) -> "Scaling":
        """A constant column keeps its scale."""
        scale = np.where(list(map(varies, rows.T)), rows.std(axis=0, dtype=np.float64), 1)
        return cls(tuple(rows.mean(axis=0, dtype=np.float64).tolist()), tuple(scale.tolist()))

    @classmethod
    def stored(cls, encoding: Mapping[str, Any], name: str) -> "Scaling | None":
        """From a `Dataset.encoding`."""
        return cls(**{k: tuple(x) for k, x in encoding[name].items()}) if name in encoding else None

    def apply(self, rows: Any) -> np.ndarray:
        return ((np.asarray(rows) - self.mean) / self.scale).astype(np.float32)

    def narrowed(self, rows: np.ndarray) -> np.ndarray:
        """Inputs in float32, unless a column lies so far from 0 that it would lose detail."""
        harmless = (np.abs(self.mean) <= 1000 * np.array(self.scale)).all()
        return as_float32(rows) if harmless else rows

    def undo(self, rows: Any) -> np.ndarray:
        return np.asarray(rows, np.float64) * self.scale + self.mean


def as_float32(rows: Any) -> Any:
    """Only float64 changes."""
    return rows.astype(np.float32) if getattr(rows, "dtype", None) == np.float64 else rows


@dataclasses.dataclass(frozen=True, eq=False)
class _Scaled:
    source: Source
    inputs: Scaling | None
    targets: Scaling | None

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Any:
        x, y = self.source[index]
        return _apply(self.inputs, self.targets, x, y)

    def describe(self, index: int) -> str:
        return self.source.describe(index)


def scaled(source: Source, inputs: Scaling | None, targets: Scaling | None) -> Source:
    """A source that is standardised."""
    if isinstance(source, ArraySource):
        x, y = _apply(inputs, targets, source.inputs, source.labels)
        return ArraySource(x, y, source.origin)
    wide = getattr(source[0][0], "dtype", None) == np.float64
    return _Scaled(source, inputs, targets) if inputs or targets or wide else source


def _apply(inputs: Scaling | None, targets: Scaling | None, x: Any, y: Any) -> tuple[Any, Any]:
    x = inputs.apply(inputs.narrowed(x)) if inputs else as_float32(x)
    return x, targets.apply(y) if targets else y


def known_labels(source: Any) -> np.ndarray | None:
    """All of a source's labels, if it takes no reading to know them."""
    if isinstance(source, Subset):
        labels = known_labels(source.source)
        return None if labels is None else labels[source.indices]
    labels = getattr(source, "labels", None)
    return labels if isinstance(labels, np.ndarray) else None


def labels_of(source: Source) -> np.ndarray:
    """All of a source's labels."""
    known = known_labels(source)
    return np.array([source[i][1] for i in range(len(source))]) if known is None else known


def stratified(labels: np.ndarray, count: int) -> np.ndarray:
    """`count` rows, evenly spaced in the order of their labels or first targets.

    A class's only example is not taken. Stored runs depend on this choice, so it comes from no
    library that is free to change it.
    """
    order = sources.fixed_order(len(labels))
    if labels.ndim == 1:
        shared = order[np.bincount(labels)[labels[order]] > 1]
        order = shared if len(shared) > count else order
    return by_label(labels, order)[((np.arange(count) + 0.5) * len(order) / count).astype(int)]


def by_label(labels: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Some rows, sorted by their labels, and otherwise in the same `order`."""
    return order[np.lexsort(labels[order].reshape(len(order), -1).T[::-1])]


def redrawn(source: Source, share: float, classes: int) -> Source:
    """A share of the labels is drawn anew among all classes, alike for every seed."""
    if not isinstance(source, ArraySource) or source.labels.ndim > 1:
        raise InputError("data.label_noise needs classes, in arrays or a table; unset it.")
    rng, labels = np.random.RandomState(1), source.labels.copy()
    rows = rng.permutation(len(labels))[: round(share * len(labels))]
    labels[rows] = rng.randint(classes, size=len(rows))
    return dataclasses.replace(source, labels=labels)


def refuse_measurements(labels: np.ndarray, where: str, *, sparse: bool = True) -> None:
    """Many different numbers are classes only if they count from 0 or 1, with few gaps.

    With `sparse`, any whole numbers are classes if each has ten examples on average.
    """
    values = np.unique(labels)
    whole = (values == values.round()).all()
    counted = values[0] in (0, 1) and len(values) > 0.8 * values[-1]
    if len(values) > 20 and not (
        whole and (counted or (sparse and len(labels) >= 10 * len(values)))
    ):
        raise InputError(
            f"{where} has {len(values):,} different labels from {values[0]:g} to {values[-1]:g}, "
            "which look like measurements. Set task=regression; or, if they are classes, "
            "data.num_classes."
        )


def rare_dashes(words: Sequence[str], counts: np.ndarray) -> set[str]:
    """A dash that is rare among words marks a missing label. Beside a `+`, it is a class."""
    rare = {word for word, count in zip(words, counts, strict=True) if 5 * count < counts.sum()}
    return set() if "+" in words else rare & {"-", "--", "–", "—", "."}


def refuse_marks(labels: np.ndarray, where: str) -> None:
    """Refuses words that only say that a label is missing."""
    words, counts = np.unique(labels, return_counts=True)
    dashes = rare_dashes(words.tolist(), counts)
    for word in words.tolist():
        if word.strip().casefold() in _MARKS or word in ("NaT", *dashes):
            raise InputError(
                f"{where}: example {(labels.ravel() == word).argmax()} has the label {word!r}, "
                "which marks a missing value; fill it in, remove the example, or rename the class."
            )


def as_rows(targets: np.ndarray, task: str, where: str) -> np.ndarray:
    """An array's targets as `[n, outputs]`, for regression or for several labels at once."""
    if targets.dtype.kind not in "biuf" or targets.ndim not in (1, 2):
        raise InputError(
            f"{where}: task={task} takes numbers [n] or [n, outputs], not "
            f"{targets.dtype}{list(targets.shape)}."
        )
    rows = targets.reshape(len(targets), -1).astype(np.float64)
    wrong = ~(np.isfinite(rows) if task == "regression" else np.isin(rows, (0, 1)))
    if wrong.any():
        wanted = "finite numbers" if task == "regression" else "a 0 or a 1 for each label"
        raise InputError(
            f"{where}: example {wrong.any(axis=1).argmax()} has the target {rows[wrong][0]:g}, "
            f"and task={task} takes {wanted}; mend or remove it."
        )
    return rows if task == "regression" else rows.astype(np.float32)


def describe_classes(splits: Mapping[str, Source], names: Sequence[str]) -> list[str]:
    """The classes with their counts in training, and those that training lacks."""
    counts = {
        split: labels.sum(axis=0) if labels.ndim > 1 else np.bincount(labels, minlength=len(names))
        for split, source in splits.items()
        if (labels := known_labels(source)) is not None
    }
    if "train" not in counts:
        return []

    def few(parts: list[str]) -> str:
        return ", ".join(parts[:_MAX_LISTED]) + (", …" if len(parts) > _MAX_LISTED else ".")

    train, everywhere = counts["train"], np.sum(list(counts.values()), axis=0)
    notes = [
        "In training: "
        + few([f"{name} ({train[i]:,.0f})" for i, name in enumerate(names) if train[i]])
    ]
    if 2 * np.count_nonzero(everywhere) < len(names):
        notes.append(f"Most numbers below the label {names[-1]} are unused: is it a class?")
    if any(re.fullmatch(r"[-+]?\d*[.,]\d+", name) for name in names):
        notes.append("These labels are trained as classes. For scores, set task=regression.")
    if lacking := [name for i, name in enumerate(names) if everywhere[i] and not train[i]]:
        notes.append(f"Training has no example of these held-out classes: {few(lacking)}")
    if odd := [
        name for name in names if name.casefold() in (*_DOUBTFUL, *_MARKS) and "+" not in names
    ]:
        notes.append(f"These may mark a missing label, but are trained as classes: {few(odd)}")
    return notes
