"""Data parallelism: parameters on every device, and batches split by row and by microbatch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ed_jax.core.numerics import PyTree


def data_mesh(devices: Sequence[Any] | None = None) -> Mesh:
    """Returns a mesh with one axis, by default over all devices of all hosts.

    The axis has JAX's type Auto, so models need no sharding annotations.
    """
    return Mesh(np.array(devices or jax.devices()), ("data",))


def replicated(mesh: Mesh) -> NamedSharding:
    """Returns the sharding that puts a whole copy of an array on each device."""
    return NamedSharding(mesh, PartitionSpec())


def by_row(mesh: Mesh, axis: int = 0) -> NamedSharding:
    """Returns the sharding that splits one axis of an array over the devices."""
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, "data"))


def replicate(tree: PyTree, mesh: Mesh) -> PyTree:
    """Puts host values, which must be the same on all hosts, on every device."""
    return jax.make_array_from_process_local_data(replicated(mesh), jax.tree.map(np.asarray, tree))


def split_into_microbatches(tree: PyTree, count: int, mesh: Mesh, group_size: int = 1) -> PyTree:
    """Splits the rows of each array along a new leading axis of `count` microbatches.

    The microbatches take turns to get `group_size` neighbouring rows. Unlike cutting the batch into
    blocks, that leaves each row on its device. Groups of two keep mixup's pairs together.
    """

    def split(x: jax.Array) -> jax.Array:
        if count == 1:
            return x[None]
        groups = x.reshape(-1, count, group_size, *x.shape[1:]).swapaxes(0, 1)
        return groups.reshape(count, -1, *x.shape[1:])

    return jax.lax.with_sharding_constraint(jax.tree.map(split, tree), by_row(mesh, axis=1))


def mean_over(f: Callable[[PyTree], PyTree], microbatches: PyTree) -> PyTree:
    """Averages `f` over the leading axis of `microbatches`, evaluating one at a time."""
    count = len(jax.tree.leaves(microbatches)[0])
    first = jax.tree.map(lambda x: x[0], microbatches)
    if count == 1:
        return f(first)

    def accumulate(total: PyTree, microbatch: PyTree) -> tuple[PyTree, None]:
        return optax.tree.add(total, f(microbatch)), None

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(f, first))
    total, _ = jax.lax.scan(accumulate, zeros, microbatches)
    return optax.tree.scale(1 / count, total)


def count_flops(lowered: jax.stages.Lowered) -> float:
    """Returns XLA's count of a program's floating-point operations, or NaN if it gives none."""
    analysis = lowered.cost_analysis() or lowered.compile().cost_analysis() or {}
    return float(analysis.get("flops", math.nan))


def counting_mesh() -> Mesh:
    """Returns a mesh of one device, on which to lower a program for `count_flops`.

    It is a CPU if JAX may use one, since for a GPU XLA would have to compile the program to count.
    """
    cpu_allowed = "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    return data_mesh(jax.local_devices(backend="cpu" if cpu_allowed else None)[:1])
