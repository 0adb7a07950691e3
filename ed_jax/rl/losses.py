"""PPO's clipped losses (Schulman et al. 2017), for each transition."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def policy_loss(ratios: ArrayLike, advantages: ArrayLike, clip: float) -> jax.Array:
    """`−min(ρ·A, clip(ρ, 1 − ε, 1 + ε)·A)`, for the ratio ρ of new to old probability.

    Examples:
      >>> policy_loss(jnp.array([2.0, 2.0]), jnp.array([1.0, -1.0]), 0.5).tolist()
      [-1.5, 2.0]
    """
    ratios = jnp.asarray(ratios)
    return -jnp.minimum(ratios * advantages, jnp.clip(ratios, 1 - clip, 1 + clip) * advantages)


def value_loss(values: ArrayLike, old: ArrayLike, targets: ArrayLike, clip: float) -> jax.Array:
    """Half the squared error, of the value or of its move clipped to ±ε, whichever is larger.

    Examples:
      >>> float(value_loss(2.0, 0.0, 2.5, 0.5))
      2.0
    """
    values = jnp.asarray(values)
    clipped = old + jnp.clip(values - old, -clip, clip)
    return jnp.maximum((values - targets) ** 2, (clipped - targets) ** 2) / 2
