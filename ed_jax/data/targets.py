"""Checks, standardises, samples and describes targets, whichever reader they come from."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ed_jax.core.errors import InputError
from ed_jax.data import missing, sources
from ed_jax.data.sources import ArraySource, Source, Subset

MAX_TAGS = 10_000
MAX_READ = 50_000  # The most examples to read from a source that holds no array of its labels.
_MAX_LISTED = 20


def varies(values: np.ndarray) -> bool:
    """Returns whether values differ by more than rounding, which standardising would blow up."""
    spread = float(values.max()) - float(values.min())
    magnitude = float(np.abs(values).max())
    if spread <= 1e-13 * magnitude:
        return False
    nearly_constant = spread < 1e-5 * magnitude or magnitude < 1e-14
    if nearly_constant and (values != values.round()).any():
        # Rounding leaves only a few different values, and a real measurement many.
        return len(np.unique(values)) > 16
    return True


class Scaling(NamedTuple):
    """The mean and the standard deviation of each column, by which it is standardised."""

    mean: tuple[float, ...]
    scale: tuple[float, ...]

    @classmethod
    def of(cls, rows: np.ndarray) -> "Scaling":
        """Measures the columns of `rows`. A constant column gets a scale of 1."""
        varying = [varies(column) for column in rows.T]
        mean = rows.mean(axis=0, dtype=np.float64)
        scale = np.where(varying, rows.std(axis=0, dtype=np.float64), 1)
        return cls(tuple(mean.tolist()), tuple(scale.tolist()))

    @classmethod
    def stored(cls, encoding: Mapping[str, Any], name: str) -> "Scaling | None":
        """Returns the scaling that a `Dataset.encoding` holds under `name`, if it has one."""
        if name not in encoding:
            return None
        return cls(tuple(encoding[name]["mean"]), tuple(encoding[name]["scale"]))

    def apply(self, rows: Any) -> np.ndarray:
        return ((np.asarray(rows) - self.mean) / self.scale).astype(np.float32)

    def narrowed(self, rows: np.ndarray) -> np.ndarray:
        """Casts inputs to float32, unless a column lies so far from 0 that it would lose detail."""
        harmless = (np.abs(self.mean) <= 1000 * np.array(self.scale)).all()
        return as_float32(rows) if harmless else rows

    def undo(self, rows: Any) -> np.ndarray:
        return np.asarray(rows, np.float64) * self.scale + self.mean


def as_float32(rows: Any) -> Any:
    """Casts an array of float64 to float32, and returns anything else as it is."""
    return rows.astype(np.float32) if _is_float64(rows) else rows


def _is_float64(value: Any) -> bool:
    return getattr(value, "dtype", None) == np.float64


@dataclasses.dataclass(frozen=True, eq=False)
class _Scaled:
    """A source that standardises each example as it is read."""

    source: Source
    inputs: Scaling | None
    targets: Scaling | None

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Any:
        x, y = self.source[index]
        return _standardise(self.inputs, self.targets, x, y)

    def describe(self, index: int) -> str:
        return self.source.describe(index)


def scaled(source: Source, inputs: Scaling | None, targets: Scaling | None) -> Source:
    """Standardises a source's inputs and targets, where each has a scaling.

    Inputs in float64 become float32 even without one.
    """
    if isinstance(source, ArraySource):
        x, y = _standardise(inputs, targets, source.inputs, source.labels)
        return ArraySource(x, y, source.origin)
    first_input = source[0][0]
    if inputs or targets or _is_float64(first_input):
        return _Scaled(source, inputs, targets)
    return source


def _standardise(
    inputs: Scaling | None, targets: Scaling | None, x: Any, y: Any
) -> tuple[Any, Any]:
    x = inputs.apply(inputs.narrowed(x)) if inputs else as_float32(x)
    if targets:
        y = targets.apply(y)
    return x, y


def known_labels(source: Any) -> np.ndarray | None:
    """Returns all of a source's labels, or None if its examples would have to be read."""
    if isinstance(source, Subset):
        labels = known_labels(source.source)
        return None if labels is None else labels[source.indices]
    labels = getattr(source, "labels", None)
    return labels if isinstance(labels, np.ndarray) else None


def labels_of(source: Source) -> np.ndarray:
    """Returns all of a source's labels, and reads every example if that is the only way."""
    labels = known_labels(source)
    if labels is not None:
        return labels
    return np.array([source[i][1] for i in range(len(source))])


def stratified(labels: np.ndarray, count: int) -> np.ndarray:
    """Chooses `count` rows, evenly spaced in the order of their labels or first targets.

    A class's only example is not taken. Stored runs depend on this choice, so it comes from no
    library that is free to change it.
    """
    order = sources.fixed_order(len(labels))
    if labels.ndim == 1:
        class_sizes = np.bincount(labels)
        not_alone = order[class_sizes[labels[order]] > 1]
        if len(not_alone) > count:
            order = not_alone
    positions = (np.arange(count) + 0.5) * len(order) / count
    return by_label(labels, order)[positions.astype(int)]


def by_label(labels: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Sorts the rows in `order` by their labels. Rows with equal labels keep their order."""
    columns = labels[order].reshape(len(order), -1).T
    return order[np.lexsort(columns[::-1])]  # `lexsort` sorts by its last key first.


def redrawn(source: Source, share: float, classes: int) -> Source:
    """Draws a share of the labels anew among all classes, in the same way for every seed."""
    if not isinstance(source, ArraySource) or source.labels.ndim > 1:
        raise InputError("data.label_noise needs classes, in arrays or a table; unset it.")
    rng = np.random.RandomState(1)
    labels = source.labels.copy()
    rows = rng.permutation(len(labels))[: round(share * len(labels))]
    labels[rows] = rng.randint(classes, size=len(rows))
    return dataclasses.replace(source, labels=labels)


def as_rows(targets: np.ndarray, task: str, where: str) -> np.ndarray:
    """Checks the targets of a regression or multilabel task, and shapes them `[n, outputs]`."""
    if targets.dtype.kind not in "biuf" or targets.ndim not in (1, 2):
        raise InputError(
            f"{where}: task={task} takes numbers [n] or [n, outputs], not "
            f"{targets.dtype}{list(targets.shape)}."
        )
    rows = targets.reshape(len(targets), -1).astype(np.float64)
    if task == "regression":
        wrong = ~np.isfinite(rows)
        wanted = "finite numbers"
    else:
        wrong = ~np.isin(rows, (0, 1))
        wanted = "a 0 or a 1 for each label"
    if wrong.any():
        raise InputError(
            f"{where}: example {wrong.any(axis=1).argmax()} has the target {rows[wrong][0]:g}, "
            f"and task={task} takes {wanted}; mend or remove it."
        )
    return rows if task == "regression" else rows.astype(np.float32)


def describe_classes(splits: Mapping[str, Source], names: Sequence[str]) -> list[str]:
    """Returns notes that count the classes in training, and point out any that look wrong."""
    counts = _count_classes(splits, len(names))
    if "train" not in counts:
        return []
    train = counts["train"]
    everywhere = np.sum(list(counts.values()), axis=0)

    trained = [f"{name} ({train[i]:,.0f})" for i, name in enumerate(names) if train[i]]
    notes = [f"In training: {_listing(trained)}"]
    if 2 * np.count_nonzero(everywhere) < len(names):
        notes.append(f"Most numbers below the label {names[-1]} are unused: is it a class?")
    if any(re.fullmatch(r"[-+]?\d*[.,]\d+", name) for name in names):
        notes.append("These labels are trained as classes. For scores, set task=regression.")
    untrained = [name for i, name in enumerate(names) if everywhere[i] and not train[i]]
    if untrained:
        notes.append(f"Training has no example of these held-out classes: {_listing(untrained)}")
    doubtful = [name for name in names if name.casefold() in missing.DOUBTFUL_CLASSES]
    if doubtful and "+" not in names:
        notes.append(
            f"These may mark a missing label, but are trained as classes: {_listing(doubtful)}"
        )
    return notes


def _count_classes(splits: Mapping[str, Source], num_classes: int) -> dict[str, np.ndarray]:
    """Counts each class's examples, in the splits whose labels are known without reading."""
    counts = {}
    for split, source in splits.items():
        labels = known_labels(source)
        if labels is None:
            continue
        if labels.ndim > 1:
            counts[split] = labels.sum(axis=0)
        else:
            counts[split] = np.bincount(labels, minlength=num_classes)
    return counts


def _listing(items: Sequence[str]) -> str:
    """Lists the first items, as the end of a sentence."""
    ending = ", …" if len(items) > _MAX_LISTED else "."
    return ", ".join(items[:_MAX_LISTED]) + ending
