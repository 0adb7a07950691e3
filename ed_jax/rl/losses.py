"""PPO's mathematics: its two losses, advantages, and the scaling of rewards."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

_REWARD_CLIP = 10.0


def policy_loss(ratios: ArrayLike, advantages: ArrayLike, clip: float) -> jax.Array:
    """Returns `−min(ρ·A, clip(ρ, 1 − ε, 1 + ε)·A)`, for the ratio ρ of new to old probability.

    Examples:
      >>> policy_loss(jnp.array([2.0, 2.0]), jnp.array([1.0, -1.0]), 0.5).tolist()
      [-1.5, 2.0]
    """
    ratios = jnp.asarray(ratios)
    return -jnp.minimum(ratios * advantages, jnp.clip(ratios, 1 - clip, 1 + clip) * advantages)


def value_loss(values: ArrayLike, old: ArrayLike, targets: ArrayLike, clip: float) -> jax.Array:
    """Returns half of the larger of two squared errors: the value's, and the clipped value's.

    The clipped value lies within `clip` of the `old` one.

    Examples:
      >>> float(value_loss(2.0, 0.0, 2.5, 0.5))
      2.0
    """
    values = jnp.asarray(values)
    clipped = old + jnp.clip(values - old, -clip, clip)
    return jnp.maximum((values - targets) ** 2, (clipped - targets) ** 2) / 2


def gae(
    rewards: ArrayLike,
    values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: float,
    gae_lambda: float,
) -> jax.Array:
    """Computes generalised advantage estimates (Schulman et al. 2016) for `T` steps.

    After an episode's last step `t`, `values[t + 1]` must be the value of its final observation,
    as it is with envpool. A time limit bootstraps from it, and a termination does not. Step
    `t + 1` is then the reset: nothing flows back from it, and the caller masks its own advantage.

    Args:
      rewards: the reward of each step, `[T, ...]`.
      values: the value before each step, and after the last, `[T + 1, ...]`.
      terminated: whether the step ended its episode, `[T, ...]`.
      truncated: whether the step reached the time limit, `[T, ...]`.
      gamma: the discount.
      gae_lambda: GAE's λ, which is not the penalty's.

    Examples:
      >>> never = jnp.zeros(2, bool)
      >>> gae(jnp.ones(2), jnp.zeros(3), never, never, gamma=0.5, gae_lambda=1.0).tolist()
      [1.5, 1.0]
    """
    rewards = jnp.asarray(rewards, float)
    values = jnp.asarray(values, float)
    terminated = jnp.asarray(terminated, bool)
    truncated = jnp.asarray(truncated, bool)
    chex.assert_equal_shape([rewards, values[1:], terminated, truncated])
    td_errors = rewards + gamma * jnp.where(terminated, 0, values[1:]) - values[:-1]

    def step_back(
        next_advantage: jax.Array, step: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        error, ended = step
        advantage = error + gamma * gae_lambda * jnp.where(ended, 0, next_advantage)
        return advantage, advantage

    steps = (td_errors, terminated | truncated)
    _, advantages = jax.lax.scan(step_back, jnp.zeros_like(td_errors[0]), steps, reverse=True)
    return advantages


class RewardStatistics(NamedTuple):
    """The moments of the discounted sum of past rewards, over all steps so far."""

    number: jax.Array
    mean: jax.Array
    variance: jax.Array


def scale_rewards(
    statistics: RewardStatistics,
    sums: jax.Array,
    rewards: jax.Array,
    ended: jax.Array,
    valid: jax.Array,
    gamma: float,
) -> tuple[jax.Array, RewardStatistics, jax.Array]:
    """Divides rewards `[T, N]` by the deviation of their discounted sum, and clips them to ±10.

    `sums [N]` holds that sum for each environment's running episode. Returns the rewards, with
    the statistics and the sums after them.
    """

    def accumulate(
        sums: jax.Array, step: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        reward, end = step
        sums = gamma * sums + reward
        return jnp.where(end, 0, sums), sums

    sums, step_sums = jax.lax.scan(accumulate, sums, (rewards, ended))

    # Pool the earlier moments with those of the valid steps.
    number = statistics.number + valid.sum()
    divisor = jnp.maximum(number, 1)
    mean = statistics.mean + jnp.sum(step_sums - statistics.mean, where=valid) / divisor
    earlier_squares = statistics.number * (statistics.variance + (statistics.mean - mean) ** 2)
    variance = (earlier_squares + jnp.sum((step_sums - mean) ** 2, where=valid)) / divisor

    scaled = jnp.clip(rewards * jax.lax.rsqrt(variance + 1e-8), -_REWARD_CLIP, _REWARD_CLIP)
    return scaled, RewardStatistics(number, mean, variance), sums
