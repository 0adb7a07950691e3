"""Several labels at once: a sigmoid for each."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax
import scipy.special
from jax.typing import ArrayLike

from ed_jax.calibration import gaps_by_bin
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
        one_group = np.zeros(len(metrics["loss"]), int)
        (scores,) = _scores_of_subsets(metrics, one_group, subsets=np.ones((1, 1)))
        return scores

    def jackknife_scores(
        self, metrics: Mapping[str, np.ndarray], groups: np.ndarray
    ) -> list[dict[str, float]]:
        """Reads the logits once for all groups, as there can be thousands for each example."""
        return _scores_of_subsets(metrics, groups, subsets=1 - np.eye(groups.max() + 1))

    def constant_outputs(self, targets: np.ndarray) -> np.ndarray:
        return scipy.special.logit((targets.sum(axis=0) + 0.5) / (len(targets) + 1))


def _scores_of_subsets(
    metrics: Mapping[str, np.ndarray], groups: np.ndarray, subsets: np.ndarray
) -> list[dict[str, float]]:
    """Scores several subsets of the examples, each of which consists of whole groups.

    Args:
      metrics: what `Multilabel.metrics` gave for `n` examples.
      groups: `[n]`, the number of each example's group.
      subsets: `[subsets, groups]`, with 1 where a subset includes a group, and 0 elsewhere.
    """
    logits, actual = metrics["logits"], metrics["actual"]
    by_group = [
        _sums({name: values[groups == group] for name, values in metrics.items()})
        for group in range(subsets.shape[1])
    ]
    sums = {name: subsets @ [group[name] for group in by_group] for name in by_group[0]}

    occurs = sums["positives"] > 0  # [subsets, labels]
    precisions = np.zeros(len(subsets))
    for label in np.flatnonzero(occurs.any(axis=0)):
        precisions += _average_precision(logits[:, label], actual[:, label], groups, subsets)

    scores = {
        "mean_average_precision": precisions / np.maximum(occurs.sum(axis=1), 1),
        "f1": 2 * sums["hits"] / np.maximum(sums["predicted"] + sums["positives"].sum(axis=1), 1),
        "loss": sums["loss"] / sums["examples"],
        "calibration_error": np.abs(sums["gaps"]).sum(axis=1) / sums["examples"] / logits.shape[1],
    }
    return [{name: float(x[i]) for name, x in scores.items()} for i in range(len(subsets))]


def _sums(metrics: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Returns the sums over some examples from which the scores are computed."""
    logits, actual = metrics["logits"], metrics["actual"]
    predicted = logits > 0
    confidence = scipy.special.expit(np.abs(logits))
    return {
        "examples": len(logits),
        "loss": metrics["loss"].sum(dtype=np.float64),
        "positives": actual.sum(axis=0),
        "predicted": predicted.sum(),
        "hits": (predicted & actual).sum(),
        "gaps": gaps_by_bin(confidence.ravel(), (predicted == actual).ravel()),
    }


def _average_precision(
    logits: np.ndarray, actual: np.ndarray, groups: np.ndarray, subsets: np.ndarray
) -> np.ndarray:
    """Computes one label's average precision in each subset, as scikit-learn defines it.

    It is 0 for a subset without a positive example.
    """
    # Each positive example's logit is a threshold, and those at or above it are predicted.
    positives = np.flatnonzero(actual)
    positives = positives[np.argsort(logits[positives])]
    thresholds_reached = np.searchsorted(logits[positives], logits, side="right")

    def reaching_each_threshold(rows: Any) -> np.ndarray:
        num_groups, width = subsets.shape[1], len(positives) + 1
        cells = groups[rows] * width + thresholds_reached[rows]
        counts = np.bincount(cells, minlength=num_groups * width).reshape(num_groups, width)
        return subsets @ (counts.sum(axis=1, keepdims=True) - counts.cumsum(axis=1)[:, :-1])

    true_positives = reaching_each_threshold(positives)
    predicted = reaching_each_threshold(slice(None))
    included = subsets[:, groups[positives]]
    precisions = included * true_positives / np.maximum(predicted, 1)
    return precisions.sum(axis=1) / np.maximum(included.sum(axis=1), 1)
