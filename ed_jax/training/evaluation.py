"""Accuracy, loss and measured ED of a run's model."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ed_jax.core.measure import measure_ed
from ed_jax.core.paths import PyTree
from ed_jax.data import loading
from ed_jax.data.batches import Unaugmented
from ed_jax.data.sources import Source
from ed_jax.training import sharding
from ed_jax.training.experiment import Experiment
from ed_jax.training.task import Task, Variables

# Every checkpoint of every run on the same data is measured on the same paths.
MEASURE_SEED = 0


@functools.partial(jax.jit, static_argnames="task")
def _totals(task: Task, variables: Variables, batch: loading.Batch) -> dict[str, jax.Array]:
    logits = task.predict(variables, task.embed(variables, task.prepare(batch["inputs"])))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
    return {
        "accuracy": jnp.sum(logits.argmax(axis=1) == batch["labels"], where=batch["mask"]),
        "loss": jnp.sum(losses, where=batch["mask"]),
        "examples": jnp.sum(batch["mask"]),
    }


def evaluate(task: Task, variables: Variables, batches: Iterable[loading.Batch]) -> dict[str, Any]:
    """The `accuracy`, the mean `loss` and the number of `examples`, over masked batches."""
    parts: list[dict[str, jax.Array]] = []
    for batch in batches:
        parts.append(_totals(task, variables, batch))
        jax.block_until_ready(parts[-2:-1])  # Keeps unprocessed batches from piling up.
    totals = jax.tree.map(lambda *x: np.sum(x, dtype=np.float64).item(), *jax.device_get(parts))
    count = totals["examples"]
    return {
        "accuracy": totals["accuracy"] / count,
        "loss": totals["loss"] / count,
        "examples": round(count),
    }


def evaluate_splits(
    experiment: Experiment, variables: Variables, splits: Mapping[str, Source]
) -> dict[str, Any]:
    """Scores under names such as `validation_accuracy`."""
    by_row = sharding.by_row(experiment.plan.mesh)
    scores = {}
    for split, source in splits.items():
        batches = loading.evaluation_batches(
            source, experiment.pipeline, by_row, batch_size=experiment.eval_batch_size
        )
        for name, value in evaluate(experiment.task, variables, batches).items():
            scores[f"{split}_{name}"] = value
    return scores


@dataclasses.dataclass(frozen=True)
class _Predict:
    """Equal for equal tasks, as a bound method is not, so that runs share a compilation."""

    task: Task

    def __call__(self, variables: Variables, points: PyTree) -> jax.Array:
        return self.task.predict(variables, points)


@dataclasses.dataclass(frozen=True)
class _Embed:
    task: Task

    def __call__(self, variables: Variables, inputs: PyTree) -> PyTree:
        return self.task.embed(variables, self.task.prepare(inputs))


def measure(experiment: Experiment, variables: Variables) -> dict[str, float]:
    """ED between unaugmented training inputs, without anchors, with the model in float32."""
    if experiment.measure is None:
        return {}
    task = experiment.task.in_float32()
    estimate = measure_ed(
        _Predict(task),
        jax.tree.map(lambda x: x.addressable_data(0), variables),
        Unaugmented(experiment.dataset.splits["train"], experiment.pipeline),
        jax.random.key(MEASURE_SEED),
        config=experiment.measure,
        embed=_Embed(task),
        chunk_size=experiment.measure_chunk_size,
        progress=False,
    )
    return {
        "ed": float(estimate.mean),
        "ed_stderr": float(estimate.stderr),
        "ed_residual": float(estimate.residual),
    }
