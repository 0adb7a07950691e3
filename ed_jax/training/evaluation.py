"""The scores of a run's model on its data."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ed_jax.data import loading
from ed_jax.data.batches import Unaugmented
from ed_jax.data.extra_tests import ExtraTest, Groups
from ed_jax.data.sources import Source
from ed_jax.training import predictors, sharding
from ed_jax.training.experiment import Experiment
from ed_jax.training.predictors import MEASURE_SEED
from ed_jax.training.task import Task, Variables

__all__ = ["MEASURE_SEED", "evaluate", "evaluate_splits", "evaluate_tests", "measure"]


@functools.partial(jax.jit, static_argnames=("task", "groups"))
def _totals(
    task: Task, variables: Variables, batch: loading.Batch, groups: Groups
) -> dict[str, jax.Array]:
    logits = task.predict(variables, task.embed(variables, task.prepare(batch["inputs"])))
    if groups:
        widest = max(map(len, groups))
        logits = logits[:, np.array([np.resize(group, widest) for group in groups])].max(axis=2)
    labels, mask, predicted = batch["labels"], batch["mask"], logits.argmax(axis=1)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)

    def count(classes: jax.Array, where: jax.Array) -> jax.Array:
        return jnp.sum(jax.nn.one_hot(classes, logits.shape[1]), axis=0, where=where[:, None])

    return {
        "loss": jnp.sum(losses, where=mask),
        "actual": count(labels, mask),
        "predicted": count(predicted, mask),
        "correct": count(labels, mask & (predicted == labels)),
    }


def class_scores(
    actual: np.ndarray, predicted: np.ndarray, correct: np.ndarray
) -> dict[str, float]:
    """Accuracy, F1 and Matthews' correlation, from the counts for each class.

    With two classes F1 is the second's, and with more it is the mean over those that occur.
    """
    total, involved = actual.sum(), actual + predicted
    f1 = 2 * correct / np.maximum(involved, 1)
    spread = math.sqrt((total**2 - actual @ actual) * (total**2 - predicted @ predicted))
    return {
        "accuracy": float(correct.sum() / total),
        "f1": float(f1[1] if len(f1) == 2 else f1[involved > 0].mean()),
        "matthews": float((correct.sum() * total - actual @ predicted) / spread) if spread else 0.0,
    }


def evaluate(
    task: Task,
    variables: Variables,
    batches: Iterable[loading.Batch],
    *,
    scores: Sequence[str] = ("accuracy", "loss"),
    groups: Groups = (),
) -> dict[str, Any]:
    """The `scores` and the number of `examples`, over masked batches.

    `groups` maps the logits to a test set's classes, as `ExtraTest` describes.
    """
    parts: list[dict[str, jax.Array]] = []
    for batch in batches:
        parts.append(_totals(task, variables, batch, groups))
        jax.block_until_ready(parts[-2:-1])  # Keeps unprocessed batches from piling up.
    totals = jax.tree.map(lambda *x: np.sum(x, axis=0, dtype=np.float64), *jax.device_get(parts))
    count = round(totals["actual"].sum())
    found = {"loss": totals.pop("loss").item() / count, **class_scores(**totals)}
    return {**{name: found[name] for name in scores}, "examples": count}


def evaluate_splits(
    experiment: Experiment, variables: Variables, splits: Mapping[str, Source | ExtraTest]
) -> dict[str, Any]:
    """Scores under names such as `validation_accuracy`."""
    by_row = sharding.by_row(experiment.plan.mesh)
    scores: dict[str, float] = {}
    for split, data in splits.items():
        source, groups, border = data if isinstance(data, ExtraTest) else ExtraTest(data)
        pipeline = dataclasses.replace(experiment.pipeline, border=border)
        batches = loading.evaluation_batches(
            source, pipeline, by_row, batch_size=experiment.eval_batch_size
        )
        found = evaluate(
            experiment.task, variables, batches, scores=experiment.dataset.scores, groups=groups
        )
        scores |= {f"{split}_{name}": value for name, value in found.items()}
    return scores


def evaluate_tests(experiment: Experiment, variables: Variables) -> dict[str, Any]:
    """The scores on every test set. The further sets get their mean only if none is absent."""
    tests = {k: v for k, v in experiment.dataset.splits.items() if k.startswith("test")}
    extra = {f"test_{name}": test for name, test in experiment.extra_tests.items() if test}
    scores = evaluate_splits(experiment, variables, {**tests, **extra})
    if extra and not experiment.absent_tests:
        accuracies = [scores[f"{name}_accuracy"] for name in extra]
        scores["test_extra_mean_accuracy"] = statistics.fmean(accuracies)
    return scores


def majority_scores(experiment: Experiment) -> dict[str, float]:
    """The test scores of always naming the most frequent training class."""
    train, test = (
        np.bincount(
            [source[index][1] for index in range(len(source))],
            minlength=experiment.task.num_classes,
        ).astype(float)
        for source in (experiment.dataset.splits["train"], experiment.dataset.splits["test"])
    )
    chosen = np.eye(len(train))[train.argmax()]
    scores = class_scores(test, chosen * test.sum(), chosen * test)
    return {f"test_{name}": value for name, value in scores.items()}


def along_interpolation(
    experiment: Experiment, first: Variables, last: Variables
) -> list[dict[str, Any]]:
    """The held-out scores of `(1 − share) · first + share · last` (Wortsman et al. 2022)."""
    validation = {k: v for k, v in experiment.dataset.splits.items() if k == "validation"}
    rows = []
    for step in range(experiment.interpolation_steps + 1):
        share = step / experiment.interpolation_steps
        blend = optax.incremental_update(last, first, share)
        scores = evaluate_splits(experiment, blend, validation) | evaluate_tests(experiment, blend)
        rows.append({"share": share, **scores})
    return rows


def measure(experiment: Experiment, variables: Variables, *, last: bool = True) -> dict[str, float]:
    """ED with the model in float32, and the rival predictors if they are due."""
    if experiment.measure is None:
        return {}
    task = experiment.task.in_float32()
    local = jax.tree.map(lambda x: x.addressable_data(0), variables)
    data = Unaugmented(experiment.dataset.splits["train"], experiment.pipeline)
    options = {"chunk_size": experiment.measure_chunk_size, "progress": False}
    estimate = predictors.task_ed(task, local, data, experiment.measure, **options)
    found = predictors.ed_figures(estimate)
    if experiment.rivals and (last or experiment.track_rivals):
        found |= predictors.all_predictors(
            task, local, data, estimate, experiment.rivals, **options
        )
    return found
