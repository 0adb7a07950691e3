"""Many steps in one call, for runs so small that the host's share of a step would matter."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ed_jax.config.keys import Settings
from ed_jax.data import loader
from ed_jax.runs.checkpoints import TrainState
from ed_jax.runs.loop import Steps
from ed_jax.tasks.problem import Problem
from ed_jax.tasks.task import Task

MAX_PARAMETERS = 2**21
MAX_STEPS, _MAX_BYTES = 500, 2**25  # Of the batches of one call.
_FIRST_STEPS, _SECONDS = 10, 1.0  # A request to stop waits for a call.


def is_small(problem: Problem) -> bool:
    """Whether a study gives a run one device, and not all."""
    shape, dtype = problem.example.shape, problem.example.dtype
    resident = loader.is_resident(problem.dataset.splits["train"], problem.pipeline)
    return resident and _traits(problem.task, shape, dtype)[0] <= MAX_PARAMETERS


def suits_a_loop(problem: Problem) -> bool:
    """On a CPU, a convolution's gradient is ten times slower in one. See `models.convolution`."""
    convolves = _traits(problem.task, problem.example.shape, problem.example.dtype)[1]
    return not (convolves and jax.default_backend() == "cpu")


@functools.cache
def _traits(task: Task, shape: tuple[int, ...], dtype: Any) -> tuple[int, bool]:
    variables = task.shapes(inputs := jax.ShapeDtypeStruct((2, *shape[1:]), dtype))
    program = jax.make_jaxpr(lambda v, x: task.predict(v, task.points(v, x)))(variables, inputs)
    count = sum(math.prod(x.shape) for x in jax.tree.leaves(variables["params"]))
    return count, "conv_general_dilated" in str(program)


def take_steps(
    steps: Callable[..., Any], config: Settings, problem: Problem, state: TrainState, start: int
) -> Steps:
    """Yields the state after each call of `steps(state, batches, count)`, and rows of metrics.

    A call ends wherever the run logs, evaluates or saves.
    """
    source = problem.dataset.splits["train"]
    size, end = config.train.batch_size, config.train.steps or 0
    gather = loader.resident(source, state.step.sharding)  # type: ignore[arg-type]
    most = min(max(_MAX_BYTES // (size * problem.example.nbytes), 1), MAX_STEPS)
    periods = [*filter(None, (config.log.every, config.eval.every, config.checkpoint.every, end))]

    def rows(start: int, count: int) -> np.ndarray:
        positions = np.arange(start * size, min(start + count, end) * size)
        return loader.shuffled_indices(config.seed, positions, len(source))

    pace, coming = _FIRST_STEPS, None
    while start < end:
        count = min(pace, most, *(period - start % period for period in periods))
        indices, clock = rows(start, count) if coming is None else coming, time.perf_counter()
        state, metrics = steps(state, gather(np.resize(indices, (most, size))), np.int32(count))
        start += count
        coming = rows(start, most) if start < end else None  # While the device works.
        metrics = {name: values[:count] for name, values in jax.device_get(metrics).items()}
        pace = math.ceil(count * _SECONDS / (time.perf_counter() - clock))
        yield state, metrics
