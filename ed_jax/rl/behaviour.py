"""What a PPO run's code computes on fixed inputs.

A run's folder stores these numbers, so that it can refuse other code. See `runs.behaviour`.
"""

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

_BATCH_SIZE = 8


def run_behaviour(
    plan: update.UpdatePlan, initial_params: Any, example: np.ndarray, numbers: Hyperparameters
) -> Behaviour:
    """Computes the numbers for the initial weights, a minibatch's gradient and the optimiser."""
    small_plan = dataclasses.replace(
        plan,
        optimizer=dataclasses.replace(plan.optimizer, steps=FIXED_STEPS),
        mesh=sharding.data_mesh(jax.local_devices()[:1]),
        microbatches=1,
        ed=dataclasses.replace(plan.ed, num_paths=None) if plan.ed else None,
        ramp_steps=0,
    )
    params = behaviour.fixed_weights(initial_params)
    ramp = jnp.linspace(-1, 1, _BATCH_SIZE)
    batch = update.Transitions(
        observations=jnp.asarray(behaviour.fixed_inputs(example, _BATCH_SIZE)),
        actions=jnp.arange(_BATCH_SIZE) % 2,
        log_probabilities=ramp - 1.5,
        values=ramp,
        advantages=ramp**3,
        targets=-ramp,
        weights=jnp.ones_like(ramp),
    )
    metrics, gradient = run_exactly(_gradient, small_plan, params, batch, numbers.ed_weight)
    optimizer_rows = behaviour.optimizer_rows(
        small_plan.optimizer,
        numbers.learning_rate,
        numbers.weight_decay,
        params,
        [0, FIXED_STEPS // 2],
    )
    return {
        "the initial weights": [sketch(initial_params)],
        "the training loss": [[float(metrics[name]) for name in ("loss", "value_loss", "entropy")]],
        behaviour.GRADIENT: [sketch(gradient)],
        "the optimizer": optimizer_rows,
    }


def _gradient(
    plan: update.UpdatePlan, params: Any, batch: update.Transitions, ed_weight: Any
) -> Any:
    key = jax.random.key(0, impl="threefry2x32")  # Its numbers are the same on every device.
    return update.minibatch_gradient(plan, params, batch, ed_weight, key)
