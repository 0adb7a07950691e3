"""Accumulating a gradient over parts of a batch."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from ed_jax.core.numerics import PyTree
from ed_jax.training import sharding


def split_microbatches(tree: PyTree, count: int, mesh: Mesh, unit: int = 1) -> PyTree:
    """Deals rows, `unit` at a time, into a new leading axis of `count` microbatches.

    Dealing, unlike cutting, leaves each row on its device, and mixup's pairs together.
    """

    def deal_rows(x: jax.Array) -> jax.Array:
        if count == 1:
            return x[None]
        dealt = x.reshape(-1, count, unit, *x.shape[1:]).swapaxes(0, 1)
        return dealt.reshape(count, -1, *x.shape[1:])

    by_row = sharding.by_row(mesh, axis=1)
    return jax.lax.with_sharding_constraint(jax.tree.map(deal_rows, tree), by_row)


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
