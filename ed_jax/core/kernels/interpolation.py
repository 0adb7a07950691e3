"""Reads a model's logits at all nodes of a path off a curve through a quarter of them.

Logits are much smoother along a path than their softmax. The nodes are dealt into four quarters,
of which the first is spread evenly over the path. Coarser curves, through every second and every
fourth node of that quarter, tell how accurate the curve through all of its nodes is.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax.core.numerics import matmul, upcast

QUARTERS = 4
_STRIDES = (2, 4)  # Of the coarser curves.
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


def curves(alphas: jax.Array, known: np.ndarray, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Passes curves through the `values [n, ...]` at the nodes `alphas[known]`, which ascend.

    Returns:
      The curve through all of them, read at every node `[r, ...]`. And the two coarser curves,
        read at the known nodes `[2, n, ...]`.
    """
    num_nodes = len(alphas)
    readings = [(np.arange(num_nodes), 1), *((known, stride) for stride in _STRIDES)]
    nodes = np.concatenate([nodes for nodes, _ in readings])
    columns = np.concatenate([_neighbours(known, nodes, stride) for nodes, stride in readings])
    read = _through_neighbours(alphas[nodes], alphas[known[columns]], columns, values)
    return read[:num_nodes], read[num_nodes:].reshape(len(_STRIDES), *values.shape)


def _neighbours(known: np.ndarray, nodes: np.ndarray, stride: int) -> np.ndarray:
    """For each node, the places in `known` of its nearest: among both ends and every `stride`th."""
    usable = np.union1d(np.arange(0, len(known), stride), len(known) - 1)
    before = np.searchsorted(known[usable], nodes, side="right")
    start = np.clip(before - _NEIGHBOURS // 2, 0, len(usable) - _NEIGHBOURS)
    return usable[start[:, None] + np.arange(_NEIGHBOURS)]


def _through_neighbours(
    alphas: jax.Array, nearest: jax.Array, columns: np.ndarray, values: jax.Array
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
