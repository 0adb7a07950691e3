"""Reads a model's logits at all nodes of a path off a curve through a quarter of them.

Logits are much smoother along a path than their softmax. The nodes are dealt into four quarters,
of which the first is spread evenly over the path. Every second node of that quarter then serves to
test the curve through the others.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax.core.numerics import matmul, upcast

QUARTERS = 4
# Between two known nodes, the curve is the polynomial through this many of the nearest. It is as
# accurate as a cubic spline, and needs no solver.
_NEIGHBOURS = 6
_MASKED = -1e9  # It stands for a logit of −inf, through which no curve passes.


@functools.cache
def node_quarters(num_nodes: int, uniform: bool) -> np.ndarray:
    """The nodes' indices as `[4, n]`. The first row ascends, and includes both ends.

    Cosine nodes crowd at the ends of a path, where a model is least likely to change. So the first
    row takes those nearest to an even grid. The last row is filled up with repeats.
    """
    length = math.ceil(num_nodes / QUARTERS)
    grid = np.linspace(0, 1, length)
    shares = grid if uniform else np.arcsin(np.sqrt(grid)) * 2 / np.pi
    first = np.round(shares * (num_nodes - 1)).astype(np.int32)
    others = np.setdiff1d(np.arange(num_nodes, dtype=np.int32), first)
    return np.concatenate([first[None], np.resize(others, (QUARTERS - 1, length))])


def curve_through(known: jax.Array, values: jax.Array, alphas: jax.Array) -> jax.Array:
    """The curve through `values [n, ...]` at the ascending nodes `known [n]`, read at `alphas`."""
    before = (known[None] <= alphas[:, None]).sum(axis=1)
    start = jnp.clip(before - _NEIGHBOURS // 2, 0, len(known) - _NEIGHBOURS)
    columns = start[:, None] + np.arange(_NEIGHBOURS)[None]
    nearest = known[columns]  # [r, 6]

    # Lagrange's weight of a neighbour is a product over the other neighbours.
    is_itself = np.eye(_NEIGHBOURS, dtype=bool)[None]
    gaps = jnp.where(is_itself, 1, nearest[:, :, None] - nearest[:, None, :])
    factors = jnp.where(is_itself, 1, (alphas[:, None] - nearest)[:, None, :] / gaps)
    weights = jnp.zeros((len(alphas), len(known)), alphas.dtype)
    weights = weights.at[np.arange(len(alphas))[:, None], columns].set(factors.prod(axis=2))

    flat = jnp.maximum(upcast(values), _MASKED).reshape(len(known), -1)
    # Measured from the first value, a constant stays exactly constant.
    curve = flat[:1] + matmul(weights.astype(flat.dtype), flat - flat[:1])
    return curve.reshape(len(alphas), *values.shape[1:])


def curve_without_every_second(known: jax.Array, values: jax.Array) -> jax.Array:
    """The curve through both ends and every second node, read at all of the `known` nodes."""
    kept = np.union1d(np.arange(0, len(known), 2), len(known) - 1)
    return curve_through(known[kept], values[kept], known)
