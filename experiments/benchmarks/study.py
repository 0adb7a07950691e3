"""Times a study's small run, from its config to its folder, against the bare scan of its steps."""

import itertools
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ed_jax import storage, training
from ed_jax.studies.runner import Job, Runner
from ed_jax.training.own import Parts
from ed_jax.training.step import train_step

from . import timing


def compare(length: timing.RaceLength) -> Iterator[timing.TimingRow]:
    """Times the `tabular` config on 500 rows of 20 features, one run at a time."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(500, 20))
    labels = features[:, 0] * features[:, 1] > 0
    config = training.load_config("tabular")
    runner = Runner(Parts(data=(features, labels)))
    run = runner.prepare(Job(config))

    source = run.problem.dataset.splits["train"]
    data = jax.device_put({"inputs": source.inputs, "labels": source.labels})
    rows = rng.integers(len(source), size=(config.train.steps, config.train.batch_size))

    def scan(state: Any, data: Any, rows: jax.Array, hyperparameters: Any, key: jax.Array) -> Any:
        def step(state: Any, batch_rows: jax.Array) -> Any:
            batch = jax.tree.map(lambda array: array[batch_rows], data)
            return train_step(run.plan, state, batch, hyperparameters, key)

        return jax.lax.scan(step, state, rows)

    bare_scan = timing.jitted(
        scan, run.first_state(), data, jax.device_put(rows), run.numbers, jax.random.key(0)
    )
    seeds = itertools.count()
    with tempfile.TemporaryDirectory() as folder:

        def train_new_run(trial: bool) -> Any:
            # With an earlier seed, the runner would find the run finished.
            reseeded = training.override(run.config, {"seed": next(seeds)})
            return runner.finish([Job(reseeded, storage.as_path(folder), trial=trial)])

        contenders = {
            "bare scan": bare_scan,
            "a trial": timing.Contender(lambda: train_new_run(trial=True)),
            "a reported run": timing.Contender(lambda: train_new_run(trial=False)),
        }
        times = timing.race(contenders, length)
    yield from timing.rows("tabular", contenders, times)
