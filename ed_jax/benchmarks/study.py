"""A study's small run, from its config to its folder, against the bare scan of its steps."""

import itertools
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ed_jax import storage, training
from ed_jax.benchmarks import timing
from ed_jax.studies.runner import Job, Runner
from ed_jax.training.own import Parts
from ed_jax.training.step import train_step


def compare(budget: timing.Budget) -> Iterator[timing.Row]:
    """`tabular` on 500 rows of 20 features, one run at a time."""
    rng, config = np.random.default_rng(0), training.load_config("tabular")
    x = rng.normal(size=(500, 20))
    runner, seeds = Runner(Parts(data=(x, x[:, 0] * x[:, 1] > 0))), itertools.count()
    run = runner.prepare(Job(config))
    source = run.problem.dataset.splits["train"]
    rows = rng.integers(len(source), size=(config.train.steps, config.train.batch_size))
    data, rows = jax.device_put(({"inputs": source.inputs, "labels": source.labels}, rows))

    def scan(state: Any, data: Any, rows: Any, numbers: Any, key: jax.Array) -> Any:
        def step(state: Any, own: jax.Array) -> Any:
            return train_step(run.plan, state, jax.tree.map(lambda x: x[own], data), numbers, key)

        return jax.lax.scan(step, state, rows)

    with tempfile.TemporaryDirectory() as folder:

        def fresh(trial: bool) -> Any:
            own = training.override(run.config, {"seed": next(seeds)})
            return runner.finish([Job(own, storage.as_path(folder), trial=trial)])

        arguments = run.first_state(), data, rows, run.numbers, jax.random.key(0)
        contenders = {
            "bare scan": timing.jitted(scan, *arguments),
            "a trial": timing.Contender(lambda: fresh(True)),
            "a reported run": timing.Contender(lambda: fresh(False)),
        }
        times = timing.race(contenders, budget)
    yield from timing.rows("tabular", contenders, times)
