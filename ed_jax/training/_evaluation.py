"""The scores of a model on data."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax.data.extra_tests import Groups
from ed_jax.data.transforms.loading import Batch
from ed_jax.runs import signals
from ed_jax.tasks.task import Embed, Task, Variables


@functools.partial(jax.jit, static_argnames=("task", "groups"))
def _totals(task: Task, variables: Variables, batch: Batch, groups: Groups) -> tuple[Any, Any]:
    outputs, mask = task.predict(variables, Embed(task)(variables, batch["inputs"])), batch["mask"]
    outputs = outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))
    if groups:
        widest = max(map(len, groups))
        outputs = outputs[:, np.array([np.resize(group, widest) for group in groups])].max(axis=2)
    metrics = task.metrics(outputs, batch["labels"])
    return jax.tree.map(
        lambda x: x.sum(0, where=mask.reshape(-1, *[1] * (x.ndim - 1))), metrics
    ), mask.sum()


def evaluate(
    task: Task,
    variables: Variables,
    batches: Iterable[Batch],
    *,
    scores: Sequence[str] = ("accuracy", "loss"),
    groups: Groups = (),
) -> dict[str, Any]:
    """The `scores` and the number of `examples`, over masked batches.

    `groups` maps the logits to a test set's classes, as `ExtraTest` describes.
    """
    parts = []
    for batch in batches:
        parts.append(_totals(task, variables, batch, groups))
        jax.block_until_ready(parts[-2:-1])  # Keeps unprocessed batches from piling up.
        signals.poll()
    totals, count = jax.tree.map(lambda *x: np.sum(x, 0, np.float64), *jax.device_get(parts))
    found = task.scores(totals, round(count))
    return {**{name: found[name] for name in scores}, "examples": round(count)}
