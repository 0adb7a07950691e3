"""Times the trainer, with its input pipeline and logs, against its bare jitted step."""

import pathlib
import statistics
import tempfile
import time
from collections.abc import Iterator

import jax
import numpy as np

from ed_jax import training
from ed_jax.runs.log import read_metrics

from . import steps, timing

_CONFIG = "cifar10_vit_small"


def compare(length: timing.RaceLength) -> Iterator[timing.TimingRow]:
    """Times short runs on random images, in turn with the bare step."""
    config = training.load_config(_CONFIG)
    bare_step = steps.bare_step(config)
    times: dict[str, list[float]] = {"bare step": [], "trainer": []}
    with tempfile.TemporaryDirectory() as folder:
        overrides = {
            "data.path": _write_images(pathlib.Path(folder)),
            "data.train_examples": 0,
            "train.steps": 3 * config.log.every,
            "optimizer.warmup_steps": 10,
            "measure.num_paths": 0,
        }
        for number in range(length.rounds):
            workdir = pathlib.Path(folder, f"run_{number}")
            short_run = training.override(config, overrides)
            training.train_and_evaluate(short_run, workdir, progress=False)
            times["trainer"].append(_logged_seconds_per_step(workdir, config.train.batch_size))
            times["bare step"].append(_seconds_per_step(bare_step, 2 * config.log.every))
    yield from timing.rows(_CONFIG, {"bare step": bare_step}, times)


def _logged_seconds_per_step(workdir: pathlib.Path, batch_size: int) -> float:
    speeds = [row.get("examples_per_second") for row in read_metrics(workdir)]
    seconds = [batch_size / speed for speed in speeds if speed]
    return statistics.fmean(seconds[1:])  # The first row includes the compilation.


def _write_images(folder: pathlib.Path, count: int = 14_000) -> pathlib.Path:
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
    np.savez(folder / "images.npz", images=images, labels=np.arange(count) % 10)
    return folder / "images.npz"


def _seconds_per_step(step: timing.Contender, count: int) -> float:
    jax.block_until_ready(step.run())
    start = time.perf_counter()
    for _ in range(count):
        result = step.run()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / count
