"""Several labels at once: a sigmoid for each."""

import functools
from collections.abc import Mapping

import jax
import numpy as np
import optax
import scipy.special
from jax.typing import ArrayLike

from ed_jax.calibration import calibration_error
from ed_jax.data.targets import as_rows
from ed_jax.tasks.task import Targets, Task


class Multilabel(Task):
    """Targets are rows of 0 and 1, and the loss is the mean binary cross-entropy."""

    score_names: tuple[str, ...] = ("mean_average_precision", "f1", "loss", "calibration_error")
    main_score = "mean_average_precision"
    lower_is_better = False
    output = "sigmoid"
    minimized: tuple[str, ...] = ("calibration_error",)
    maximized: tuple[str, ...] = ("mean_average_precision", "f1")

    @classmethod
    def read_targets(cls, targets: np.ndarray, num_outputs: int) -> Targets:
        encode = functools.partial(as_rows, task="multilabel", where="The data")
        width = encode(targets).shape[1]
        return Targets(width, encode, tuple(map(str, range(width))))

    def training_targets(self, targets: jax.Array, smoothing: ArrayLike) -> jax.Array:
        return targets + smoothing * (0.5 - targets)

    def loss(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(outputs, targets).mean(axis=1)

    def metrics(self, outputs: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
        return {"loss": self.loss(outputs, targets), "logits": outputs, "actual": targets > 0.5}

    def scores(self, metrics: Mapping[str, np.ndarray]) -> dict[str, float]:
        """Precision is averaged over the labels that occur. F1 pools all decisions, at 0.5."""
        logits, actual = metrics["logits"], metrics["actual"]
        predicted = logits > 0
        occurring_labels = np.flatnonzero(actual.any(axis=0))
        precisions = [_average_precision(logits[:, i], actual[:, i]) for i in occurring_labels]
        confidence = scipy.special.expit(np.abs(logits)).ravel()
        return {
            "mean_average_precision": float(np.mean(precisions or 0)),
            "f1": float(2 * (predicted & actual).sum() / max(predicted.sum() + actual.sum(), 1)),
            "loss": float(metrics["loss"].mean(dtype=np.float64)),
            "calibration_error": calibration_error(confidence, (predicted == actual).ravel()),
        }

    def constant_outputs(self, targets: np.ndarray) -> np.ndarray:
        return scipy.special.logit((targets.sum(axis=0) + 0.5) / (len(targets) + 1))


def _average_precision(logits: np.ndarray, actual: np.ndarray) -> float:
    """Computes one label's average precision, as scikit-learn does.

    It leaves out scikit-learn's checks, which a jackknife would repeat for each label.
    """
    # Each positive example's logit is a threshold, and those at or above it are predicted.
    thresholds = np.sort(logits[actual])
    true_positives = len(thresholds) - np.searchsorted(thresholds, thresholds)
    predicted = len(logits) - np.searchsorted(np.sort(logits), thresholds)
    return float(np.mean(true_positives / predicted))
