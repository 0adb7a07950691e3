"""The trainer, with its input pipeline and logs, against its bare jitted step."""

import pathlib
import statistics
import tempfile
import time
from collections.abc import Iterator

import jax
import numpy as np

from ed_jax import training
from ed_jax.benchmarks import steps, timing
from ed_jax.runs.log import read_metrics

_CONFIG = "cifar10_vit_small"


def compare(budget: timing.Budget) -> Iterator[timing.Row]:
    """Short runs on random images, by their own logs without the first row, which compiles."""
    config = training.load_config(_CONFIG)
    length, bare = 3 * config.log.every, steps.bare_step(config)
    times: dict[str, list[float]] = {"bare step": [], "trainer": []}
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        settings: dict[str, object] = {"data.path": _write_images(folder), "data.train_examples": 0}
        settings |= {"train.steps": length, "optimizer.warmup_steps": 10, "measure.num_paths": 0}
        for number in range(budget.rounds):
            workdir = folder / f"run_{number}"
            training.train_and_evaluate(
                training.override(config, settings), workdir, progress=False
            )
            speeds = [row.get("examples_per_second") for row in read_metrics(workdir)]
            seconds = [config.train.batch_size / speed for speed in filter(None, speeds)]
            times["trainer"].append(statistics.fmean(seconds[1:]))
            times["bare step"].append(_seconds_for_each(bare, 2 * config.log.every))
    yield from timing.rows(_CONFIG, {"bare step": bare}, times)


def _write_images(folder: pathlib.Path, count: int = 14_000) -> pathlib.Path:
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
    np.savez(folder / "images.npz", images=images, labels=np.arange(count) % 10)
    return folder / "images.npz"


def _seconds_for_each(step: timing.Contender, count: int) -> float:
    jax.block_until_ready(step.run())
    start = time.perf_counter()
    for _ in range(count):
        result = step.run()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / count
