"""Classification: cross-entropy, and scores from the counts for each class."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from ed_jax.calibration import SCALED_SCORES, calibration_error
from ed_jax.core.errors import InputError
from ed_jax.data.datasets import Dataset
from ed_jax.data.label_encoder import LabelEncoder
from ed_jax.data.targets import labels_of
from ed_jax.tasks.task import Targets, Task


class Classification(Task):
    """The task of naming one class for each example. Its outputs are logits."""

    score_names: tuple[str, ...] = ("accuracy", "loss")
    main_score = "accuracy"
    lower_is_better = False
    further_scores = ("balanced_accuracy", "f1", "matthews", "calibration_error", *SCALED_SCORES)
    minimized: tuple[str, ...] = ("calibration_error", *SCALED_SCORES)
    maximized: tuple[str, ...] = ("accuracy", "balanced_accuracy", "f1", "matthews", "confidence")
    f1_class = 1  # With two classes, F1 is reported for this one.

    @classmethod
    def read_targets(cls, targets: np.ndarray, num_outputs: int) -> Targets:
        """Finds the classes. Numbers stay as they are, and names are numbered in sorted order."""
        if targets[0].size != 1:
            raise InputError(
                f"Each label has shape {list(targets.shape[1:])}; a classifier takes one class for "
                "each example. For one-hot rows, pass y.argmax(-1); or set task=regression or "
                "task=multilabel."
            )
        encoder = LabelEncoder.fit([targets], wheres=[""], num_classes=num_outputs)
        num_distinct = len(np.unique(targets))
        too_many = 0 < num_outputs < len(encoder.names)
        if num_distinct < 2 or too_many:
            raise InputError(
                f"The labels have {num_distinct} distinct value(s). A classifier needs "
                f"two, and no more than data.num_classes={num_outputs}, unless that is 0."
            )
        return Targets(num_outputs or len(encoder.names), encoder.encode, encoder.names)

    def training_targets(self, targets: jax.Array, smoothing: ArrayLike) -> jax.Array:
        """Turns class numbers into one-hot rows, with label smoothing."""
        return optax.smooth_labels(jax.nn.one_hot(targets, self.num_outputs), smoothing)

    def loss(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        """Returns each example's cross-entropy."""
        return optax.softmax_cross_entropy(outputs, targets)

    def training_metrics(self, outputs: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
        """Returns the batch's accuracy. Under mixup, the larger share names the class."""
        return {"accuracy": jnp.mean(outputs.argmax(1) == targets.argmax(1))}

    def metrics(self, outputs: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
        """Returns each example's loss, its actual and predicted class, and the confidence."""
        return {
            "loss": optax.softmax_cross_entropy_with_integer_labels(outputs, targets),
            "actual": targets,
            "predicted": outputs.argmax(1),
            "confidence": jax.nn.softmax(outputs).max(1),
            "classes": jnp.full(len(outputs), outputs.shape[1]),
        }

    def metrics_at(
        self, outputs: jax.Array, targets: jax.Array, temperature: ArrayLike
    ) -> dict[str, jax.Array]:
        """Returns `metrics`, and each example's loss and confidence after temperature scaling."""
        scaled = outputs / temperature
        return self.metrics(outputs, targets) | {
            "scaled_loss": optax.softmax_cross_entropy_with_integer_labels(scaled, targets),
            "scaled_confidence": jax.nn.softmax(scaled).max(1),
        }

    def scores(self, metrics: Mapping[str, np.ndarray]) -> dict[str, float]:
        """Returns the mean loss and confidence, the calibration error, and `class_scores`."""
        to_average = dict(metrics)
        actual = to_average.pop("actual")
        predicted = to_average.pop("predicted")
        num_classes = to_average.pop("classes")[0]
        right = actual == predicted
        from_counts = class_scores(
            _class_counts(actual, num_classes),
            _class_counts(predicted, num_classes),
            _class_counts(actual[right], num_classes),
            positive=self.f1_class,
        )
        errors = {"calibration_error": calibration_error(metrics["confidence"], right)}
        if "scaled_confidence" in metrics:
            scaled_confidence = to_average.pop("scaled_confidence")
            errors["scaled_calibration_error"] = calibration_error(scaled_confidence, right)
        return super().scores(to_average) | from_counts | errors

    def constant_outputs(self, targets: np.ndarray) -> np.ndarray:
        """Returns the logits of a model that ignores its input: the logs of the classes' counts."""
        return np.log(np.bincount(targets, minlength=self.num_outputs) + 0.5)

    def reference_scores(self, dataset: Dataset) -> dict[str, Any]:
        """Scores the majority class for texts and tables, whose classes are seldom balanced."""
        if "f1" not in dataset.scores:
            return {}
        return {"majority_class": majority_scores(dataset)}


def class_scores(
    actual: np.ndarray, predicted: np.ndarray, correct: np.ndarray, *, positive: int = 1
) -> dict[str, float]:
    """Computes accuracy, its mean over the classes, F1 and Matthews' correlation.

    Each array has a count for each class. With two classes F1 is that of the `positive` one, and
    with more it is the mean over those that occur.
    """
    total = actual.sum()
    involved = actual + predicted
    class_f1 = 2 * correct / np.maximum(involved, 1)
    f1 = class_f1[positive] if len(class_f1) == 2 else class_f1[involved > 0].mean()
    covariance = correct.sum() * total - actual @ predicted
    spread = math.sqrt((total**2 - actual @ actual) * (total**2 - predicted @ predicted))
    return {
        "accuracy": float(correct.sum() / total),
        "balanced_accuracy": float(np.mean(correct[actual > 0] / actual[actual > 0])),
        "f1": float(f1),
        "matthews": float(covariance / spread) if spread else 0.0,
    }


def majority_scores(dataset: Dataset) -> dict[str, float]:
    """Returns the test scores of always naming the most frequent training class."""
    train_counts = _class_counts(labels_of(dataset.splits["train"]), dataset.num_classes)
    test_counts = _class_counts(labels_of(dataset.splits["test"]), dataset.num_classes)
    is_majority = np.arange(len(train_counts)) == train_counts.argmax()
    scores = class_scores(
        actual=test_counts,
        predicted=is_majority * test_counts.sum(),
        correct=is_majority * test_counts,
        positive=dataset.encoding.get("f1_class", 1),
    )
    return {f"test_{name}": value for name, value in scores.items() if name in dataset.scores}


def _class_counts(labels: np.ndarray, num_classes: int) -> np.ndarray:
    """Counts each class in floats, as products of counts could overflow integers."""
    return np.bincount(labels, minlength=num_classes).astype(float)
