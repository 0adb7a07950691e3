"""Takes many steps in one call, for runs so small that the host's share of a step matters."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from ed_jax.config.keys import Settings
from ed_jax.data import loader
from ed_jax.runs.checkpoints import TrainState
from ed_jax.runs.loop import Steps
from ed_jax.tasks.problem import Problem
from ed_jax.tasks.task import Task, Variables

MAX_PARAMETERS = 2**21  # A model with more is not small.
# The most steps that one call takes, and the most bytes that its batches hold.
MAX_STEPS = 500
_MAX_BYTES = 2**25
# A request to stop waits for the call in progress, so calls are sized to take about a second.
_SECONDS_PER_CALL = 1.0
_STEPS_OF_FIRST_CALL = 10


def is_small(problem: Problem) -> bool:
    """Returns whether a run is so small that a study gives it one device, and not all."""
    if not loader.is_resident(problem.dataset.splits["train"], problem.pipeline):
        return False
    traits = _model_traits(problem.task, problem.example.shape, problem.example.dtype)
    return traits.num_parameters <= MAX_PARAMETERS


def suits_a_loop(problem: Problem) -> bool:
    """Returns whether the step stays fast inside a compiled loop.

    On a CPU, a convolution's gradient is ten times slower in one. See `models.convolution`.
    """
    traits = _model_traits(problem.task, problem.example.shape, problem.example.dtype)
    return not (traits.has_convolution and jax.default_backend() == "cpu")


class _ModelTraits(NamedTuple):
    num_parameters: int
    has_convolution: bool


@functools.cache
def _model_traits(task: Task, batch_shape: tuple[int, ...], dtype: Any) -> _ModelTraits:
    def predict(variables: Variables, inputs: jax.Array) -> jax.Array:
        return task.predict(variables, task.points(variables, inputs))

    inputs = jax.ShapeDtypeStruct((2, *batch_shape[1:]), dtype)
    variables = task.shapes(inputs)
    program = jax.make_jaxpr(predict)(variables, inputs)
    return _ModelTraits(
        num_parameters=sum(math.prod(x.shape) for x in jax.tree.leaves(variables["params"])),
        has_convolution=_has_convolution(program.jaxpr),
    )


def _has_convolution(jaxpr: Jaxpr) -> bool:
    """Returns whether a program convolves at any depth, as inside a jitted call or a scan."""
    for equation in jaxpr.eqns:
        if equation.primitive is jax.lax.conv_general_dilated_p:
            return True
        if any(_has_convolution(inner) for inner in jaxprs_in_params(equation.params)):
            return True
    return False


def take_steps(
    steps: Callable[..., Any], config: Settings, problem: Problem, state: TrainState, start: int
) -> Steps:
    """Trains from step `start` by calls of `steps(state, batches, count)`.

    After each call it yields the state, and the metrics with a row for each step taken. A call ends
    wherever the run logs, evaluates or saves.
    """
    source = problem.dataset.splits["train"]
    batch_size = config.train.batch_size
    end = config.train.steps or 0
    gather = loader.resident(source, state.step.sharding)  # type: ignore[arg-type]
    batches_that_fit = _MAX_BYTES // (batch_size * problem.example.nbytes)
    max_steps = min(max(batches_that_fit, 1), MAX_STEPS)
    periods = [config.log.every, config.eval.every, config.checkpoint.every, end]

    def example_indices(first_step: int, count: int) -> np.ndarray:
        positions = np.arange(first_step * batch_size, min(first_step + count, end) * batch_size)
        return loader.shuffled_indices(config.seed, positions, len(source))

    step = start
    steps_per_call = _STEPS_OF_FIRST_CALL
    indices = None
    while step < end:
        steps_to_next_pause = min(period - step % period for period in periods if period)
        count = min(steps_per_call, max_steps, steps_to_next_pause)
        if indices is None:
            indices = example_indices(step, count)

        started = time.perf_counter()
        # Every call gets `max_steps` batches, whatever its `count`, so that one program serves all.
        batches = gather(np.resize(indices, (max_steps, batch_size)))
        state, metrics = steps(state, batches, np.int32(count))
        step += count
        if step < end:  # The host shuffles for the next call while the device works.
            indices = example_indices(step, max_steps)
        metrics = {name: values[:count] for name, values in jax.device_get(metrics).items()}
        steps_per_call = math.ceil(count * _SECONDS_PER_CALL / (time.perf_counter() - started))
        yield state, metrics
