"""Reads a model's logits at all nodes of a path off a curve through a quarter or a half of them.

Logits are much smoother along a path than their softmax. The nodes are dealt into four quarters.
The first is spread evenly over the path, and the second lies midway between the first's nodes.
Coarser curves, through every second and every fourth known node, tell how accurate the curve is.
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


def _even_nodes(num_nodes: int, uniform: bool) -> np.ndarray:
    """The indices of the half of the nodes that lie nearest to an even grid, with both ends.

    Cosine nodes crowd at the ends of a path, where a model is least likely to change.
    """
    grid = np.linspace(0, 1, 2 * math.ceil(num_nodes / QUARTERS) - 1)
    shares = grid if uniform else np.arcsin(np.sqrt(grid)) * 2 / np.pi
    return np.round(shares * (num_nodes - 1)).astype(np.int32)


@functools.cache
def node_quarters(num_nodes: int, uniform: bool) -> np.ndarray:
    """The nodes' indices as `[4, n]`. The last row is filled up with repeats."""
    even = _even_nodes(num_nodes, uniform)
    others = np.setdiff1d(np.arange(num_nodes, dtype=np.int32), even)
    in_order = np.concatenate([even[::2], even[1::2], others])
    return np.resize(in_order, (QUARTERS, math.ceil(num_nodes / QUARTERS)))


def curves(
    alphas: jax.Array, values: jax.Array, has_half: jax.Array, uniform: bool
) -> tuple[jax.Array, jax.Array]:
    """Passes curves through one path's `values [r, ...]`.

    It reads only the values of the first quarter, or with `has_half` those of the first two.

    Returns:
      The curve at every node, `[r, ...]`. And three readings `[3, n, ...]` at the last quarter that
        is known: its true values, and those of the two coarser curves.
    """
    num_nodes = len(alphas)
    of_quarter, of_half = (_readings(num_nodes, uniform, count) for count in (1, 2))
    nodes, neighbours = (jnp.where(has_half, *x) for x in zip(of_half, of_quarter, strict=True))
    read = _through_neighbours(alphas[nodes], alphas[neighbours], neighbours, values)
    return read[:num_nodes], read[num_nodes:].reshape(3, -1, *values.shape[1:])


def _readings(num_nodes: int, uniform: bool, num_quarters: int) -> tuple[np.ndarray, np.ndarray]:
    """The nodes `[m]` at which `curves` reads, and the six known nodes that each depends on."""
    known = _even_nodes(num_nodes, uniform)[:: 2 // num_quarters]
    tested = node_quarters(num_nodes, uniform)[num_quarters - 1]
    readings = [(np.arange(num_nodes), 1), (tested, 1), (tested, 2), (tested, 4)]
    return (
        np.concatenate([nodes for nodes, _ in readings]),
        np.concatenate([_neighbours(known, nodes, stride) for nodes, stride in readings]),
    )


def _neighbours(known: np.ndarray, nodes: np.ndarray, stride: int) -> np.ndarray:
    """For each node, its nearest among both ends and every `stride`th of the `known` nodes."""
    usable = np.union1d(known[::stride], known[-1])
    before = np.searchsorted(usable, nodes, side="right")
    start = np.clip(before - _NEIGHBOURS // 2, 0, len(usable) - _NEIGHBOURS)
    return usable[start[:, None] + np.arange(_NEIGHBOURS)]


def _through_neighbours(
    alphas: jax.Array, nearest: jax.Array, columns: jax.Array, values: jax.Array
) -> jax.Array:
    """Reads at `alphas [m]` the polynomials through `values[columns]` at `nearest [m, 6]`."""
    # Lagrange's weight of a neighbour is a product over the other neighbours.
    is_itself = np.eye(_NEIGHBOURS, dtype=bool)[None]
    gaps = jnp.where(is_itself, 1, nearest[:, :, None] - nearest[:, None, :])
    factors = jnp.where(is_itself, 1, (alphas[:, None] - nearest)[:, None, :] / gaps)
    weights = jnp.zeros((len(alphas), len(values)), alphas.dtype)
    weights = weights.at[np.arange(len(alphas))[:, None], columns].set(factors.prod(axis=2))

    flat = jnp.maximum(upcast(values), _MASKED).reshape(len(values), -1)
    # Measured from the first value, a constant stays exactly constant.
    curve = flat[:1] + matmul(weights.astype(flat.dtype), flat - flat[:1])
    return curve.reshape(len(alphas), *values.shape[1:])
