"""Refuses a run that cannot fit in memory. Every figure is a lower bound on what it needs."""

import functools
import math
from typing import Any, NamedTuple

import jax

from ed_jax import storage
from ed_jax.config.keys import Settings
from ed_jax.config.parts import count_paths
from ed_jax.core.errors import InputError
from ed_jax.models.adapters import Adapter
from ed_jax.tasks.task import Task, Variables

_LARGE_BATCH = 2**16  # A batch so large that its activations outweigh any weights.


def device_bytes() -> float:
    """Returns the memory of one accelerator, or the machine's if JAX reports no limit."""
    stats = jax.local_devices()[0].memory_stats() or {}
    return stats.get("bytes_limit") or 4 * storage.max_data_bytes()


class _ModelBytes(NamedTuple):
    weights: int
    per_example: float  # The largest array that one example gives rise to.


@functools.cache
def _model_bytes(task: Task, example_shape: tuple[int, ...], dtype: Any) -> _ModelBytes:
    def predict(variables: Variables, inputs: jax.Array) -> jax.Array:
        return task.predict(variables, task.points(variables, inputs))

    inputs = jax.ShapeDtypeStruct((_LARGE_BATCH, *example_shape), dtype)
    variables = task.shapes(jax.ShapeDtypeStruct((1, *example_shape), dtype))
    arrays = [inputs]
    # A user's model may combine examples, and then its arrays do not grow in step with the batch.
    if not isinstance(task.model, Adapter):
        program = jax.make_jaxpr(predict)(variables, inputs)
        arrays += [output.aval for equation in program.eqns for output in equation.outvars]
    return _ModelBytes(
        weights=sum(_nbytes(x) for x in jax.tree.leaves(variables["params"])),
        per_example=max(_nbytes(x) for x in arrays) / _LARGE_BATCH,
    )


def _nbytes(array: Any) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def check_sizes(config: Settings, task: Task, example: Any, devices: int) -> None:
    """Refuses a supervised run that is too large for a device. `example` is a batch of one."""
    weight_bytes, example_bytes = _model_bytes(task, example.shape[1:], example.dtype)
    batch_size = config.train.batch_size
    num_shards = devices * config.train.microbatches
    measure = config.measure

    model_bytes = 3 * weight_bytes  # The weights, their gradient and its momentum.
    batch_bytes = max(
        example_bytes * batch_size / num_shards, batch_size * example.nbytes / devices
    )
    path_points = count_paths(config) * max(config.ed.num_nodes - 2, 1) if config.ed.weight else 0
    chunk_points = min(measure.chunk_size, measure.num_paths * measure.num_nodes)
    path_output_bytes = 4 * measure.num_nodes * task.num_outputs if measure.num_paths else 0

    model_keys = "model.width, model.depth, model.mlp_ratio, data.image_size or data.num_classes"
    needs = {
        model_keys: model_bytes,
        "train.batch_size or data.image_size, or raise train.microbatches": batch_bytes,
        "ed.num_paths, ed.path_fraction or ed.num_nodes": example_bytes * path_points / num_shards,
        "eval.batch_size": example_bytes * (config.eval.batch_size or 0) / devices,
        "measure.chunk_size": example_bytes * chunk_points,
        "measure.num_nodes": path_output_bytes,
    }
    check_needs(needs)


def check_needs(needs: dict[str, float]) -> None:
    """Refuses any need for more bytes than a device has. Its name says which keys lower it."""
    for keys, size in needs.items():
        if size > device_bytes():
            raise InputError(
                f"The run needs at least {size / 2**30:,.0f} GiB on a device, which has "
                f"{device_bytes() / 2**30:,.0f}. Lower {keys}."
            )
