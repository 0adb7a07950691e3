"""Classification: cross-entropy, and scores from the counts for each class."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from ed_jax.core.errors import InputError
from ed_jax.data.datasets import Dataset
from ed_jax.data.targets import labels_of, refuse_marks, refuse_measurements
from ed_jax.tasks.task import Targets, Task

_MAX_CLASSES = 10**6


class Classification(Task):
    """Targets are class numbers, and outputs are logits."""

    score_names: tuple[str, ...] = ("accuracy", "loss")
    main_score, lower_is_better = "accuracy", False
    further_scores = ("balanced_accuracy", "f1", "matthews", "calibration_error")
    minimized: tuple[str, ...] = ("calibration_error",)
    maximized: tuple[str, ...] = ("accuracy", "balanced_accuracy", "f1", "matthews", "confidence")
    f1_class = 1  # Of two.

    @classmethod
    def read_targets(cls, targets: np.ndarray, num_outputs: int) -> Targets:
        """Numbers are classes as they are, and names are numbered in sorted order."""
        if targets[0].size != 1:
            raise InputError(
                f"Each label has shape {list(targets.shape[1:])}; a classifier takes one class for "
                "each example. For one-hot rows, pass y.argmax(-1); or set task=regression or "
                "task=multilabel."
            )
        if targets.dtype.kind == "U":
            refuse_marks(targets, "The data")
            names = tuple(np.unique(targets).tolist())
            encode: Any = functools.partial(_number_names, names=names)
        else:
            if not num_outputs:
                refuse_measurements(targets.astype(float), "The data")
            encode = functools.partial(_check_numbers, count=num_outputs or _MAX_CLASSES)
            names = tuple(map(str, range(encode(targets).max() + 1)))
        if len(np.unique(targets)) < 2 or 0 < num_outputs < len(names):
            raise InputError(
                f"The labels have {len(np.unique(targets))} distinct value(s). A classifier needs "
                f"two, and no more than data.num_classes={num_outputs}, unless that is 0."
            )
        return Targets(num_outputs or len(names), encode, names)

    def training_targets(self, targets: jax.Array, smoothing: ArrayLike) -> jax.Array:
        """Smoothed one-hot rows."""
        return optax.smooth_labels(jax.nn.one_hot(targets, self.num_outputs), smoothing)

    def loss(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        """The cross-entropy."""
        return optax.softmax_cross_entropy(outputs, targets)

    def training_metrics(self, outputs: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
        """The accuracy. Under mixup, the larger share names the class."""
        return {"accuracy": jnp.mean(outputs.argmax(1) == targets.argmax(1))}

    def metrics(self, outputs: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
        """The loss, the actual and the predicted class, and the latter's probability."""
        return {
            "loss": optax.softmax_cross_entropy_with_integer_labels(outputs, targets),
            "actual": targets,
            "predicted": outputs.argmax(1),
            "confidence": jax.nn.softmax(outputs).max(1),
            "classes": jnp.full(len(outputs), outputs.shape[1]),
        }

    def scores(self, metrics: Mapping[str, np.ndarray]) -> dict[str, float]:
        """The mean loss and confidence, the calibration error, and `class_scores`."""
        rest = dict(metrics)
        actual, predicted, width = (rest.pop(name) for name in ("actual", "predicted", "classes"))
        right = actual == predicted
        counts = (np.bincount(x, None, width[0]) * 1.0 for x in (actual, predicted, actual[right]))
        error = calibration_error(rest["confidence"], right)
        return (
            super().scores(rest)
            | class_scores(*counts, positive=self.f1_class)
            | {"calibration_error": error}
        )

    def constant_outputs(self, targets: np.ndarray) -> np.ndarray:
        """The logarithms of the classes' counts."""
        return np.log(np.bincount(targets, minlength=self.num_outputs) + 0.5)

    def reference_scores(self, dataset: Dataset) -> dict[str, Any]:
        """For texts and tables, whose classes are seldom balanced, those of `majority_scores`."""
        return {"majority_class": majority_scores(dataset)} if "f1" in dataset.scores else {}


def calibration_error(confidence: np.ndarray, right: np.ndarray, bins: int = 15) -> float:
    """The mean gap between confidence and accuracy, in bins of equal width (Guo et al. 2017)."""
    which = np.minimum(np.nan_to_num(confidence) * bins, bins - 1).astype(int)
    return float(np.abs(np.bincount(which, confidence - right)).sum() / len(right))


def class_scores(
    actual: np.ndarray, predicted: np.ndarray, correct: np.ndarray, *, positive: int = 1
) -> dict[str, float]:
    """Accuracy, its mean over the classes, F1 and Matthews' correlation, from their counts.

    With two classes F1 is the `positive` one's, and with more the mean over those that occur.
    """
    total, involved = actual.sum(), actual + predicted
    f1 = 2 * correct / np.maximum(involved, 1)
    spread = math.sqrt((total**2 - actual @ actual) * (total**2 - predicted @ predicted))
    return {
        "accuracy": float(correct.sum() / total),
        "balanced_accuracy": float(np.mean(correct[actual > 0] / actual[actual > 0])),
        "f1": float(f1[positive] if len(f1) == 2 else f1[involved > 0].mean()),
        "matthews": float((correct.sum() * total - actual @ predicted) / spread) if spread else 0.0,
    }


def majority_scores(dataset: Dataset) -> dict[str, float]:
    """The test scores of always naming the most frequent training class."""
    train, test = (
        np.bincount(labels_of(s), minlength=dataset.num_classes).astype(float)
        for s in (dataset.splits["train"], dataset.splits["test"])
    )
    chosen = np.eye(len(train))[train.argmax()]
    scores = class_scores(
        test, chosen * test.sum(), chosen * test, positive=dataset.encoding.get("f1_class", 1)
    )
    return {f"test_{name}": value for name, value in scores.items() if name in dataset.scores}


def _number_names(labels: np.ndarray, names: tuple[str, ...]) -> np.ndarray:
    if unknown := set(labels.ravel().tolist()) - set(names):
        raise InputError(f"The label {min(unknown)!r} is new; number a large source's classes.")
    return np.searchsorted(names, labels.ravel()).astype(np.int32)


def _check_numbers(labels: np.ndarray, count: int) -> np.ndarray:
    values = labels.ravel().astype(float)
    wrong = values[~((values >= 0) & (values < count) & (values == values.round()))]
    if wrong.size:
        raise InputError(
            f"The label {wrong[0]:g} is no class: those are whole numbers in 0..{count - 1}, or "
            "names. Check data.num_classes, or for measurements set task=regression."
        )
    return values.astype(np.int32)
