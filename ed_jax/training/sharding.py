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
    """One axis over all devices of all hosts. It is Auto, so models need no annotations."""
    return Mesh(np.array(devices or jax.devices()), ("data",))


def replicated(mesh: Mesh) -> NamedSharding:
    """A whole copy on each device."""
    return NamedSharding(mesh, PartitionSpec())


def by_row(mesh: Mesh, axis: int = 0) -> NamedSharding:
    """Split along one axis."""
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, "data"))


def replicate(tree: PyTree, mesh: Mesh) -> PyTree:
    """Puts host values, which must be the same on all hosts, on every device."""
    return jax.make_array_from_process_local_data(replicated(mesh), jax.tree.map(np.asarray, tree))


def deal(tree: PyTree, count: int, mesh: Mesh, unit: int = 1) -> PyTree:
    """Deals rows, `unit` at a time, into a new leading axis of `count` microbatches.

    Dealing, unlike cutting, leaves each row on its device, and mixup's pairs together.
    """

    def deal_rows(x: jax.Array) -> jax.Array:
        if count == 1:
            return x[None]
        dealt = x.reshape(-1, count, unit, *x.shape[1:]).swapaxes(0, 1)
        return dealt.reshape(count, -1, *x.shape[1:])

    return jax.lax.with_sharding_constraint(jax.tree.map(deal_rows, tree), by_row(mesh, axis=1))


def mean_over(f: Callable[[PyTree], PyTree], parts: PyTree) -> PyTree:
    """The mean of `f` over the leading axis of `parts`, one part at a time."""
    count = len(jax.tree.leaves(parts)[0])
    first = jax.tree.map(lambda x: x[0], parts)
    if count == 1:
        return f(first)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(f, first))
    total, _ = jax.lax.scan(
        lambda total, part: (optax.tree.add(total, f(part)), None), zeros, parts
    )
    return optax.tree.scale(1 / count, total)


def count_flops(lowered: jax.stages.Lowered) -> float:
    """XLA's count of a program's floating-point operations, or NaN if it gives none."""
    analysis = lowered.cost_analysis() or lowered.compile().cost_analysis() or {}
    return float(analysis.get("flops", math.nan))


def counting_mesh() -> Mesh:
    """One CPU if JAX may use one, as for a GPU it would have to compile a program to count."""
    allowed = "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    return data_mesh(jax.local_devices(backend="cpu" if allowed else None)[:1])
