"""The arithmetic in PPO's gradient on one minibatch."""

import dataclasses

import jax
import jax.numpy as jnp

from ed_jax.rl import update
from ed_jax.rl.experiment import Experiment
from ed_jax.training import cost, sharding


def step_flops(experiment: Experiment) -> float:
    """As `training.cost.step_flops`, without the cost of playing."""
    mesh = sharding.data_mesh(jax.local_devices()[:1])
    plan = dataclasses.replace(experiment.plan, microbatches=1, mesh=mesh)
    size = experiment.num_envs * experiment.rollout_length // plan.minibatches
    example, key = experiment.example, jax.random.key(0)
    observations = jax.ShapeDtypeStruct((size, *example.shape[1:]), example.dtype)
    actions, numbers = (jax.ShapeDtypeStruct((size,), kind) for kind in (jnp.int32, jnp.float32))
    params = jax.eval_shape(lambda: update.init_state(plan, key, example)).variables["params"]
    batch = update.Transitions._make([observations, actions, *[numbers] * 5])
    gradient = jax.jit(update.minibatch_gradient, static_argnums=0)
    return cost.count_flops(gradient.lower(plan, params, batch, 1.0, key))
