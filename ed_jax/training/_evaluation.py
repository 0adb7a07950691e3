"""The scores of a model on data."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax.data import sources
from ed_jax.data.extra_tests import Groups
from ed_jax.data.transforms.images import ImagePipeline
from ed_jax.data.transforms.loading import Batch, evaluation_batches
from ed_jax.runs import signals
from ed_jax.tasks.task import Embed, Task, Variables
from ed_jax.training import sharding

JACKKNIFE_FILE = "jackknife.json"
_JACKKNIFE_GROUPS = 50


@functools.partial(jax.jit, static_argnames=("task", "groups", "mesh"))
def _metrics(task: Task, variables: Variables, batch: Batch, groups: Groups, mesh: Any) -> Any:
    outputs = task.predict(variables, Embed(task)(variables, batch["inputs"]))
    outputs = outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))
    if groups:
        widest = max(map(len, groups))
        outputs = outputs[:, np.array([np.resize(group, widest) for group in groups])].max(axis=2)
    found = task.metrics(outputs, batch["labels"]), batch["mask"]
    return jax.lax.with_sharding_constraint(found, sharding.replicated(mesh)) if mesh else found


def example_metrics(
    task: Task, variables: Variables, batches: Iterable[Any], groups: Groups = ()
) -> dict[str, np.ndarray]:
    """`Task.metrics` of every example in masked batches, on every host.

    `groups` maps the logits to a test set's classes, as `ExtraTest` describes.
    """
    parts = []
    for batch in batches:
        local = getattr(batch["mask"], "is_fully_addressable", True)
        mesh = None if local else batch["mask"].sharding.mesh
        parts.append(_metrics(task, variables, batch, groups, mesh))
        jax.block_until_ready(parts[-2:-1])  # Keeps unprocessed batches from piling up.
        signals.poll()
    metrics, mask = jax.tree.map(lambda *x: np.concatenate(x), *jax.device_get(parts))
    return {name: values[mask.astype(bool)] for name, values in metrics.items()}


def source_metrics(
    task: Task,
    variables: Variables,
    source: sources.Source,
    pipeline: ImagePipeline,
    rows_per_device: int,
) -> dict[str, np.ndarray]:
    """The same for a source, on this host's devices."""
    mesh = sharding.data_mesh(jax.local_devices())
    size = rows_per_device * mesh.size
    batches = evaluation_batches(source, pipeline, sharding.by_row(mesh), batch_size=size)
    return example_metrics(task, jax.device_put(variables, sharding.replicated(mesh)), batches)


def summarize(task: Task, metrics: Mapping[str, Any], scores: Sequence[str]) -> dict[str, Any]:
    """The `scores`, and the number of `examples`."""
    found = task.scores(metrics)
    return {**{name: found[name] for name in scores}, "examples": len(metrics["loss"])}


def jackknife(
    task: Task, metrics: Mapping[str, np.ndarray], scores: Sequence[str]
) -> dict[str, list[float]]:
    """Each score without each of 50 groups of examples, which are the same for every run.

    Their spread tells how much a score, or a difference between runs, owes to the sample.
    """
    count = len(metrics["loss"])
    groups = sources.fixed_order(count) % _JACKKNIFE_GROUPS
    found = [
        task.scores({name: values[groups != group] for name, values in metrics.items()})
        for group in (np.unique(groups) if count > 1 else ())
    ]
    return {name: [own[name] for own in found] for name in scores}
