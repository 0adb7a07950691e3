"""Orthogonal polynomials on a path."""

import functools

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ed_jax.core.errors import check_choice, check_integer
from ed_jax.core.numerics import upcast

BASES = ("chebyshev", "legendre")


def basis_matrix(alphas: ArrayLike, degree: int, *, basis: str = "chebyshev") -> jax.Array:
    """Evaluates `T[i, k] = T_k(2·α_i − 1)` for `k = 0..degree`.

    Args:
      alphas: positions `[r]` in [0, 1].
      degree: `K`, the highest degree.
      basis: `chebyshev` (of the first kind) or `legendre`.

    Returns:
      An array `[r, K + 1]`.

    Examples:
      >>> basis_matrix(jnp.array([0.75]), 2).tolist()
      [[1.0, 0.5, -0.5]]
    """
    check_choice("basis", basis, BASES)
    check_integer("degree", degree, 1)
    t = 2 * upcast(alphas) - 1
    chex.assert_rank(t, 1)
    return _recurrence(t, int(degree), basis)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _recurrence(t: jax.Array, degree: int, basis: str) -> jax.Array:
    def recur(
        pair: tuple[jax.Array, jax.Array], k: jax.Array
    ) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        lower, upper = pair  # Degrees k − 1 and k.
        if basis == "chebyshev":
            return (upper, 2 * t * upper - lower), lower
        return (upper, ((2 * k + 1) * t * upper - k * lower) / (k + 1)), lower

    degrees = jnp.arange(1, degree + 2, dtype=t.dtype)
    _, columns = jax.lax.scan(recur, (jnp.ones_like(t), t), degrees, unroll=degree < 8)
    return columns.T
