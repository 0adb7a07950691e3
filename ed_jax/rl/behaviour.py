"""What a PPO run's code computes on fixed inputs. See `runs.behaviour`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax.rl import update
from ed_jax.runs import behaviour
from ed_jax.runs.behaviour import FIXED_STEPS, Behaviour, run_exactly, sketch
from ed_jax.training import sharding
from ed_jax.training.penalties import Hyperparameters

_ROWS = 8


def run_behaviour(
    plan: update.UpdatePlan, initial_params: Any, example: np.ndarray, numbers: Hyperparameters
) -> Behaviour:
    """The numbers for the initial weights, one minibatch's gradient, and the optimiser."""
    small = dataclasses.replace(
        plan,
        optimizer=dataclasses.replace(plan.optimizer, steps=FIXED_STEPS),
        mesh=sharding.data_mesh(jax.local_devices()[:1]),
        microbatches=1,
        ed=plan.ed and dataclasses.replace(plan.ed, num_paths=None),
        ramp_steps=0,
    )
    params = behaviour.fixed_weights(initial_params)
    ramp = jnp.linspace(-1, 1, _ROWS)
    batch = update.Transitions(
        observations=jnp.asarray(behaviour.fixed_inputs(example, _ROWS)),
        actions=jnp.arange(_ROWS) % 2,
        log_probabilities=ramp - 1.5,
        values=ramp,
        advantages=ramp**3,
        targets=-ramp,
        weights=jnp.ones_like(ramp),
    )
    metrics, gradient = run_exactly(_gradient, small, params, batch, numbers.ed_weight)
    optimizer = behaviour.optimizer_rows(
        small.optimizer, numbers.learning_rate, numbers.weight_decay, params, [0, FIXED_STEPS // 2]
    )
    return {
        "the initial weights": [sketch(initial_params)],
        "the training loss": [[float(metrics[name]) for name in ("loss", "value_loss", "entropy")]],
        behaviour.GRADIENT: [sketch(gradient)],
        "the optimizer": optimizer,
    }


def _gradient(plan: update.UpdatePlan, params: Any, batch: update.Transitions, weight: Any) -> Any:
    key = jax.random.key(0, impl="threefry2x32")  # Its numbers are the same on every device.
    return update.minibatch_gradient(plan, params, batch, weight, key)
