"""PPO's update on made-up rollouts, which need no game."""

import jax
import numpy as np
import pytest
from helpers import assert_same
from jax.sharding import Mesh

from ed_jax import EDConfig, models
from ed_jax.rl import update
from ed_jax.training.optimizer import OptimizerPlan
from ed_jax.training.penalties import Hyperparameters

KEY = jax.random.key(0)


def make_plan(devices=1, microbatches=1):
    return update.UpdatePlan(
        model=models.ActorCriticMLP(3, 8),
        optimizer=OptimizerPlan(100, name="sgd", schedule="constant"),
        mesh=Mesh(jax.devices()[:devices], ("data",)),
        epochs=2,
        minibatches=2,
        gamma=0.9,
        gae_lambda=0.8,
        clip=0.2,
        entropy_weight=0.01,
        value_weight=0.5,
        normalize_rewards=True,
        microbatches=microbatches,
        ed=EDConfig(),
    )


def make_rollout():
    rng = np.random.default_rng(0)
    terminated, truncated = rng.random((2, 8, 4)) < 0.12
    valid = ~np.concatenate([np.zeros((1, 4), bool), (terminated | truncated)[:-1]])
    return update.Rollout(
        observations=rng.normal(size=(8, 4, 5)),
        actions=rng.integers(3, size=(8, 4)),
        log_probabilities=np.full((8, 4), -1.1),
        values=rng.normal(size=(9, 4)),
        rewards=rng.normal(size=(8, 4)) * valid,
        terminated=terminated,
        truncated=truncated,
        valid=valid,
    )


def trained(plan, rollout):
    state = update.init_state(plan, KEY, rollout.observations[0])
    numbers = Hyperparameters(0.05, 0.0, ed_weight=0.1)
    return update.update(plan, state, rollout, np.zeros(4), numbers, KEY)[0].variables


@pytest.mark.thorough
def test_the_update_is_the_same_on_four_devices_in_two_parts():
    assert_same(
        trained(make_plan(), make_rollout()), trained(make_plan(4, 2), make_rollout()), 1e-4
    )


def test_a_reset_step_teaches_nothing():
    plan = make_plan()
    rollout = make_rollout()
    assert not rollout.valid.all()

    def with_other_actions(where):
        return trained(plan, rollout._replace(actions=(rollout.actions + where) % 3))

    assert_same(trained(plan, rollout), with_other_actions(~rollout.valid))
    with pytest.raises(AssertionError):
        assert_same(trained(plan, rollout), with_other_actions(rollout.valid), 1e-4)


def test_ed_moves_the_actor_and_not_the_value_head():
    plan = make_plan()
    rng = np.random.default_rng(0)
    observations = rng.normal(size=(16, 5))
    float_columns = rng.normal(size=(4, 16))
    batch = update.Transitions(observations, rng.integers(3, size=16), *float_columns, np.ones(16))
    params = update.init_state(plan, KEY, observations).variables["params"]
    gradient = jax.jit(
        lambda batch, weight: update.minibatch_gradient(plan, params, batch, weight, KEY)
    )
    without, with_ed = gradient(batch, 0.0)[1], gradient(batch, 1.0)[1]
    assert_same(without["value_head"], with_ed["value_head"])
    change = without["policy_head"]["kernel"] - with_ed["policy_head"]["kernel"]
    assert np.abs(change).max() > 1e-3
