"""The penalty's weight over training."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ed_jax.core.errors import check_number


def ramp_schedule(weight: ArrayLike, ramp_steps: int) -> Callable[[ArrayLike], jax.Array]:
    """An optax schedule for λ: `weight · sin(π/2 · min(step / ramp_steps, 1))`.

    Args:
      weight: the final λ. It may be traced.
      ramp_steps: the length of the quarter sine; 0 gives a constant.

    Examples:
      >>> schedule = ramp_schedule(4.0, 300)
      >>> [round(float(schedule(step)), 3) for step in (0, 100, 300, 1000)]
      [0.0, 2.0, 4.0, 4.0]
    """
    check_number("ramp_steps", ramp_steps)

    def schedule(step: ArrayLike) -> jax.Array:
        step = jnp.asarray(step)
        progress = jnp.clip(step / ramp_steps, 0, 1) if ramp_steps else jnp.ones(step.shape)
        return jnp.sin(jnp.pi / 2 * progress) * weight

    return schedule
