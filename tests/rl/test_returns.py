"""GAE, the clipped losses and reward scaling, against calculations by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ed_jax import rl
from ed_jax.rl import losses

# The steps, out of four, at which an episode ends.
NEVER = [0, 0, 0, 0]
SECOND = [0, 1, 0, 0]


# With γ = λ = ½, the errors are 1 + 2 − 2, 2 + 4 − 4, 0 + 3 − 8 and 3 + 5 − 6: 1, 2, −5 and 2.
# Each advantage is its error and a quarter of the next advantage. Step 2 is the reset, if any.
@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [
        (NEVER, NEVER, [1.21875, 0.875, -4.5, 2]),
        (SECOND, NEVER, [0.5, -2, -4.5, 2]),  # The second error is 2 − 4.
        (NEVER, SECOND, [1.5, 2, -4.5, 2]),  # It keeps the final observation's value.
        (SECOND, SECOND, [0.5, -2, -4.5, 2]),
    ],
)
def test_gae_by_hand(terminated, truncated, expected):
    rewards, values = [1, 2, 0, 3], [2, 4, 8, 6, 10]
    advantages = rl.gae(rewards, values, terminated, truncated, gamma=0.5, gae_lambda=0.5)
    assert advantages.tolist() == expected


@pytest.mark.parametrize("seed", range(3))
def test_gae_at_lambda_one_is_the_discounted_return_less_the_value(seed):
    rng = np.random.default_rng(seed)
    rewards, values = rng.normal(size=(12, 3)), rng.normal(size=(13, 3))
    terminated, truncated = rng.random((2, 12, 3)) < 0.15
    advantages = rl.gae(rewards, values, terminated, truncated, gamma=0.9, gae_lambda=1.0)
    for t, n in np.ndindex(rewards.shape):
        end = next((s for s in range(t, 12) if terminated[s, n] or truncated[s, n]), 11)
        future = [*rewards[t : end + 1, n], 0 if terminated[end, n] else values[end + 1, n]]
        expected = np.polyval(future[::-1], 0.9) - values[t, n]
        assert advantages[t, n] == pytest.approx(expected, abs=1e-5)


def test_the_policy_loss_by_hand():
    ratios, advantages = jnp.array([1.5, 1.5, 0.5, 0.5, 1.1]), jnp.array([2.0, -2, 2, -2, 1])
    loss = rl.policy_loss(ratios, advantages, 0.2)
    np.testing.assert_allclose(loss, [-2.4, 3, -1, 1.6, -1.1], rtol=1e-6)
    slopes = jax.grad(lambda r: rl.policy_loss(r, advantages, 0.2).sum())(ratios)
    assert slopes.tolist() == [0, 2, -2, 0, -1]


def test_the_value_loss_by_hand():
    values, targets = jnp.array([1.0, 1.0, 0.1]), jnp.array([2.0, -1.0, 1.1])
    loss = rl.value_loss(values, jnp.zeros(3), targets, 0.2)
    np.testing.assert_allclose(loss, [1.8**2 / 2, 2**2 / 2, 1 / 2], rtol=1e-6)


def test_reward_statistics_pool_all_valid_steps_of_all_rollouts():
    rng = np.random.default_rng(0)
    rewards = rng.normal(1, 2, (20, 3))
    ended = rng.random((20, 3)) < 0.2
    valid = ~np.concatenate([np.zeros((1, 3), bool), ended[:-1]])
    rewards *= valid
    seen = []
    running = np.zeros(3)
    for t in range(20):
        running = 0.9 * running + rewards[t]
        seen += list(running[valid[t]])
        running[ended[t]] = 0
    statistics = losses.RewardStatistics(*jnp.zeros(3))
    sums = jnp.zeros(3)
    for part in (slice(10), slice(10, 20)):
        arrays = (jnp.asarray(x[part]) for x in (rewards, ended, valid))
        scaled, statistics, sums = losses.scale_rewards(statistics, sums, *arrays, 0.9)
    np.testing.assert_allclose(statistics, [len(seen), np.mean(seen), np.var(seen)], rtol=1e-5)
    np.testing.assert_allclose(scaled, rewards[10:] / np.std(seen), rtol=1e-5)
