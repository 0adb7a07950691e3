"""A whole training step with each method, against the baseline and against ED's floor."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from ed_jax import training
from ed_jax.benchmarks import timing
from ed_jax.benchmarks.sizes import BATCHES, BUILT_IN_DATA
from ed_jax.config.load import Config, resolve
from ed_jax.config.parts import count_paths
from ed_jax.studies.presets import NO_REGULARIZER
from ed_jax.tasks.build import build_task
from ed_jax.training import sharding
from ed_jax.training.step import build_hyperparameters, build_plan, init_state, train_step

METHODS: dict[str, dict[str, Any]] = {
    "baseline": {},
    "ED": {"ed.weight": 1.0},
    "half-batch ED": {"ed.weight": 1.0, **training.HALF_BATCH_ED},
    "fast ED": {"ed.weight": 1.0, **training.FAST_ED},
    "mixup": {"mixup.alpha": 1.0},
    "SAM": {"sam.rho": 0.05},
    "ASAM": {"sam.rho": 0.5, "sam.adaptive": True},
    "Jacobian": {"jacobian.weight": 0.01},
}


def sized(name: str) -> Config:
    """A shipped config without regularisers, at a size that suits the devices."""
    on_cpu = jax.default_backend() == "cpu"
    batch_size = BATCHES[name][not on_cpu] * jax.device_count()
    settings: dict[str, Any] = {"train.batch_size": batch_size, "train.steps": 100_000}
    settings |= {"model.dtype": "float32"} if on_cpu else {}
    return training.override(training.load_config(name), NO_REGULARIZER | settings)


def bare_step(config: Config) -> timing.Contender:
    """The jitted step, on random images that are already on the devices."""
    mesh, rng = sharding.data_mesh(), np.random.default_rng(0)
    size, side = config.train.batch_size, config.data.image_size
    shape, classes = BUILT_IN_DATA.get(config.data.name, ((side, side, 3), config.data.num_classes))
    settings = resolve(config)
    plan = build_plan(settings, build_task(settings, classes), mesh)
    batch = {
        "inputs": rng.integers(256, size=(size, *shape), dtype=np.uint8),
        "labels": rng.integers(classes, size=size, dtype=np.int32),
    }
    state = init_state(plan, jax.random.key(0), batch["inputs"][:1])
    rest = (
        jax.device_put(batch, sharding.by_row(mesh)),
        *jax.device_put(
            (build_hyperparameters(settings), jax.random.key(0)), sharding.replicated(mesh)
        ),
    )
    program, *cost = timing.compile_timed(train_step, plan, state, *rest)

    def run() -> Any:
        nonlocal state
        state, metrics = program(state, *rest)
        return state, metrics

    return timing.Contender(run, *cost)


def floor(config: Config) -> Config:
    """The baseline on as many examples as an anchored ED step puts through the model."""
    points = count_paths(resolve(config)) * (config.ed.num_nodes - 2)
    examples = config.train.batch_size // config.ed.task_stride
    return training.override(config, {"train.batch_size": examples + points})


def compare(budget: timing.Budget, names: Iterable[str]) -> Iterator[timing.Row]:
    """A row for each of the named configs and each method."""
    # A short step's time varies by a fifth between rounds, and 5% takes many rounds to resolve.
    budget = dataclasses.replace(budget, seconds=15 * budget.seconds)
    for name in names:
        config = sized(name)
        configs = {method: training.override(config, keys) for method, keys in METHODS.items()}
        configs["floor"] = floor(config)
        contenders = {method: bare_step(each) for method, each in configs.items()}
        times = timing.race(contenders, budget)
        case = f"{name}, batch {config.train.batch_size}"
        yield from timing.rows(case, contenders, times)
        pair = {method: times[method] for method in ("floor", "ED")}
        yield timing.rows(case, contenders, pair)[-1] | {"contender": "ED against its floor"}
