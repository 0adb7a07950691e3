"""Refuses a run that cannot fit in memory. Every figure is a lower bound on what it needs."""

import functools
import math
from typing import Any

import jax

from ed_jax import storage
from ed_jax.config.keys import Settings
from ed_jax.config.parts import count_paths
from ed_jax.core.errors import InputError
from ed_jax.models.adapters import Adapter
from ed_jax.tasks.task import Task

_MANY = 2**16  # A batch so large that its activations outweigh any weights.


def device_bytes() -> float:
    """One accelerator's memory, or the machine's."""
    stats = jax.local_devices()[0].memory_stats() or {}
    return stats.get("bytes_limit") or 4 * storage.memory_share()


@functools.cache
def _bytes(task: Task, shape: tuple[int, ...], dtype: Any) -> tuple[int, float]:
    """Of the weights, and of the largest array that one example gives rise to."""
    inputs = jax.ShapeDtypeStruct((_MANY, *shape), dtype)
    variables = task.shapes(jax.ShapeDtypeStruct((1, *shape), dtype))
    arrays = [inputs]
    if not isinstance(task.model, Adapter):  # In a user's model, examples may meet.
        program = jax.make_jaxpr(lambda v, x: task.predict(v, task.points(v, x)))(variables, inputs)
        arrays += [out.aval for step in program.eqns for out in step.outvars]

    def size(x: Any) -> int:
        return math.prod(x.shape) * x.dtype.itemsize

    return sum(map(size, jax.tree.leaves(variables["params"]))), max(map(size, arrays)) / _MANY


def check_sizes(config: Settings, task: Task, example: Any, devices: int) -> None:
    """`example` is a batch of one input."""
    weights, each = _bytes(task, example.shape[1:], example.dtype)
    parts, measure = devices * config.train.microbatches, config.measure
    points = count_paths(config) * max(config.ed.num_nodes - 2, 1) if config.ed.weight else 0
    whole_batch = config.train.batch_size * example.nbytes / devices
    needs = {
        "model.width, model.depth, model.mlp_ratio, data.image_size or data.num_classes": 3
        * weights,  # Gradient and momentum too.
        "train.batch_size or data.image_size, or raise train.microbatches": max(
            each * config.train.batch_size / parts, whole_batch
        ),
        "ed.num_paths, ed.path_fraction or ed.num_nodes": each * points / parts,
        "eval.batch_size": each * (config.eval.batch_size or 0) / devices,
        "measure.chunk_size": each * min(measure.chunk_size, measure.num_paths * measure.num_nodes),
        "measure.num_nodes": 4 * bool(measure.num_paths) * measure.num_nodes * task.num_outputs,
    }
    check_needs(needs)


def check_needs(needs: dict[str, float]) -> None:
    """Each of some bytes, under the keys that would lower them."""
    for keys, size in needs.items():
        if size > device_bytes():
            raise InputError(
                f"The run needs at least {size / 2**30:,.0f} GiB on a device, which has "
                f"{device_bytes() / 2**30:,.0f}. Lower {keys}."
            )
