"""Where on a path the model is evaluated."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ed_jax.core.errors import check_integer, check_returned, find_part
from ed_jax.core.numerics import upcast

Nodes = str | Callable[[jax.Array, int], ArrayLike]


def _cosine(num_nodes: int, offsets: ArrayLike) -> jax.Array:
    """`(1 − cos θ) / 2`, for a θ at these offsets within `r` equal strata of [0, π]."""
    thetas = (jnp.arange(num_nodes, dtype=float) + offsets) * (jnp.pi / num_nodes)
    return jnp.sin(thetas / 2) ** 2  # This form has no cancellation near 0.


NODES: dict[str, Callable[[jax.Array, int], jax.Array]] = {
    "random_cosine": lambda key, r: _cosine(r, jax.random.uniform(key, (r,))),
    "chebyshev": lambda key, r: _cosine(r, 0.5),
    "uniform": lambda key, r: jnp.linspace(0.0, 1.0, r),
}


def sample_nodes(
    key: jax.Array, num_nodes: int, *, nodes: Nodes = "random_cosine", anchored: bool = False
) -> jax.Array:
    """Draws the `r` ascending positions α in [0, 1] of one path.

    `random_cosine` is `α_i = (1 − cos θ_i) / 2` with `θ_i ~ U[(i−1)π/r, iπ/r]`.
    `chebyshev` takes the middle of each of those strata, and `uniform` spaces α evenly.

    Args:
      key: a PRNG key, which of the three only `random_cosine` uses.
      num_nodes: `r`.
      nodes: one of those names, or a function `(key, r) -> alphas [r]`, whose result is sorted.
      anchored: whether to move the first node to 0 and the last to 1.

    Returns:
      An array `[r]`.

    Examples:
      >>> sample_nodes(jax.random.key(0), 3, nodes="uniform").tolist()
      [0.0, 0.5, 1.0]
    """
    check_integer("num_nodes", num_nodes, 2)
    alphas = upcast(find_part("nodes", nodes, NODES)(key, num_nodes))
    check_returned("nodes", alphas, (num_nodes,))
    alphas = jnp.sort(alphas) if callable(nodes) else alphas
    if not anchored:
        return alphas
    place = jnp.arange(num_nodes)
    return jnp.where(place == 0, 0, jnp.where(place == num_nodes - 1, 1, alphas))
