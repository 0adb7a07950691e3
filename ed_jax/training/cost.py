"""The arithmetic in a training step, which unlike its time is the same on every run."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from ed_jax.training import sharding
from ed_jax.training.experiment import Experiment
from ed_jax.training.step import StepPlan, init_state, train_step


def step_flops(experiment: Experiment) -> float:
    """XLA's count of an average step's floating-point operations, or NaN if it gives none."""
    plan = experiment.plan
    if plan.timetable is None:
        return _flops(experiment, plan)
    share = len(plan.timetable) / experiment.steps
    on = dataclasses.replace(plan, timetable=None)
    off = dataclasses.replace(on, objective=dataclasses.replace(plan.objective, ed=None))
    return share * _flops(experiment, on) + (1 - share) * _flops(experiment, off)


def _flops(experiment: Experiment, plan: StepPlan) -> float:
    # XLA counts a loop's body once, and one device's share only.
    mesh = sharding.data_mesh(jax.local_devices()[:1])
    plan = dataclasses.replace(plan, microbatches=1, mesh=mesh)
    example, size, key = experiment.example, experiment.batch_size, jax.random.key(0)
    batch = {
        "inputs": jax.ShapeDtypeStruct((size, *example.shape[1:]), example.dtype),
        "labels": jax.ShapeDtypeStruct((size,), jnp.int32),
    }
    state = jax.eval_shape(lambda: init_state(plan, key, example))
    return count_flops(train_step.lower(plan, state, batch, experiment.strengths, key))


def count_flops(lowered: jax.stages.Lowered) -> float:
    analysis = lowered.cost_analysis() or lowered.compile().cost_analysis() or {}
    return float(analysis.get("flops", math.nan))
