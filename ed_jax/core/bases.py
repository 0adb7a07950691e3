"""Orthogonal polynomials on a path, and the weight of each degree."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from ed_jax.core.errors import MAX_DESIGN, InputError, check_integer, check_returned, find_part
from ed_jax.core.numerics import upcast

Basis = str | Callable[[jax.Array, int], ArrayLike]
Weights = str | Callable[[jax.Array], ArrayLike]


class Design(NamedTuple):
    """The basis and the weights of the degrees, evaluated for one path's nodes."""

    matrix: jax.Array  # [r, K + 1]: T.
    weights: jax.Array  # [K + 1]: w.


@functools.partial(jax.jit, static_argnums=(0, 2))
def _recurrence(following: Callable[..., jax.Array], alphas: jax.Array, degree: int) -> jax.Array:
    """From `P_0 = 1` and `P_1 = t = 2α − 1`, by `P_{k+1} = following(t, k, P_k, P_{k−1})`."""
    t = 2 * alphas - 1

    def recur(pair: tuple[jax.Array, jax.Array], k: jax.Array) -> tuple[Any, jax.Array]:
        before, now = pair
        return (now, following(t, k, now, before)), before

    degrees = jnp.arange(1, degree + 2, dtype=t.dtype)
    _, columns = jax.lax.scan(recur, (jnp.ones_like(t), t), degrees, unroll=degree < 8)
    return columns.T


BASES: dict[str, Callable[[jax.Array, int], jax.Array]] = {
    "chebyshev": functools.partial(_recurrence, lambda t, k, now, before: 2 * t * now - before),
    "legendre": functools.partial(
        _recurrence, lambda t, k, now, before: ((2 * k + 1) * t * now - k * before) / (k + 1)
    ),
}
WEIGHTS: dict[str, Callable[[jax.Array], jax.Array]] = {"linear": lambda k: k}


def basis_matrix(alphas: ArrayLike, degree: int, *, basis: Basis = "chebyshev") -> jax.Array:
    """Evaluates `T[i, k] = T_k(2·α_i − 1)` for `k = 0..degree`.

    Args:
      alphas: positions `[r]` in [0, 1].
      degree: `K`, the highest degree.
      basis: `chebyshev` (of the first kind), `legendre`, or a function `(alphas, K) -> T`.

    Returns:
      An array `[r, K + 1]`.

    Examples:
      >>> basis_matrix(jnp.array([0.75]), 2).tolist()
      [[1.0, 0.5, -0.5]]
    """
    check_integer("degree", degree, 1)
    alphas = upcast(alphas)
    chex.assert_rank(alphas, 1)
    design = jnp.asarray(find_part("basis", basis, BASES)(alphas, int(degree)), alphas.dtype)
    check_returned("basis", design, (len(alphas), degree + 1))
    return design


def degree_weights(degree: int, weights: Weights, dtype: DTypeLike) -> jax.Array:
    """`w_k` for `k = 0..degree`. The function gets `k` as floats."""
    values = find_part("weights", weights, WEIGHTS)(jnp.arange(degree + 1, dtype=dtype))
    check_returned("weights", values, (degree + 1,))
    return jnp.asarray(values, dtype)


def path_design(alphas: jax.Array, degree: int, basis: Basis, weights: Weights) -> Design:
    """Evaluates the basis and the weights for one path's nodes `[r]`."""
    matrix = basis_matrix(alphas, degree, basis=basis)
    return Design(matrix, degree_weights(degree, weights, matrix.dtype))


def check_enough_nodes(num_nodes: int, degree: int) -> None:
    """Requires more nodes than the degree, and a fit that is small enough to compute."""
    check_integer("degree", degree, 1)
    if num_nodes <= degree:
        raise InputError(
            f"num_nodes={num_nodes} cannot determine a polynomial of degree={degree}; "
            f"use at least {degree + 1} nodes, or a lower degree."
        )
    check_integer("num_nodes × degree", num_nodes * degree, 1, MAX_DESIGN)
