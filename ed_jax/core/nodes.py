"""Where on a path the model is evaluated."""

import jax
import jax.numpy as jnp

from ed_jax.core.errors import check_choice, check_integer

NODE_SAMPLERS = ("random_cosine", "chebyshev", "uniform")


def sample_nodes(
    key: jax.Array, num_nodes: int, *, nodes: str = "random_cosine", anchored: bool = False
) -> jax.Array:
    """Draws the `r` ascending positions α in [0, 1] of one path.

    `random_cosine` is `α_i = (1 − cos θ_i) / 2` with `θ_i ~ U[(i−1)π/r, iπ/r]`.
    `chebyshev` takes the middle of each of those strata, and `uniform` spaces α evenly.

    Args:
      key: a PRNG key, which only `random_cosine` uses.
      num_nodes: `r`.
      nodes: the sampler's name.
      anchored: whether to move the first node to 0 and the last to 1.

    Returns:
      An array `[r]`.

    Examples:
      >>> sample_nodes(jax.random.key(0), 3, nodes="uniform").tolist()
      [0.0, 0.5, 1.0]
    """
    check_choice("nodes", nodes, NODE_SAMPLERS)
    check_integer("num_nodes", num_nodes, 2)
    if nodes == "uniform":
        return jnp.linspace(0.0, 1.0, num_nodes)
    offsets = jax.random.uniform(key, (num_nodes,)) if nodes == "random_cosine" else 0.5
    thetas = (jnp.arange(num_nodes, dtype=float) + offsets) * (jnp.pi / num_nodes)
    alphas = jnp.sin(thetas / 2) ** 2  # (1 − cos θ) / 2, without its cancellation near 0.
    return alphas.at[0].set(0.0).at[-1].set(1.0) if anchored else alphas
