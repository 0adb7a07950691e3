"""Times a whole training step with each method, against the baseline and against ED's floor.

The floor is a plain step on as many examples as a step with ED puts through the model.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from ed_jax import training
from ed_jax.config.load import Config, resolve
from ed_jax.config.parts import count_paths
from ed_jax.studies.presets import NO_REGULARIZER
from ed_jax.tasks.build import build_task
from ed_jax.training import sharding
from ed_jax.training.step import build_hyperparameters, build_plan, init_state, train_step

from . import timing
from .sizes import BATCH_SIZES, BUILT_IN_DATA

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
RESNET_18: dict[str, Any] = {
    "model.name": "resnet",
    "model.stem": "imagenet",
    "model.width": 64,
    "model.stages": (2, 2, 2, 2),
    "data.name": "synthetic",
    "data.image_size": 64,
    "data.num_classes": 10,
    "augment.pad": 0,
}


def sized(name: str) -> Config:
    """Loads a shipped config without its regularisers, at a size that suits the devices."""
    on_cpu = jax.default_backend() == "cpu"
    per_device = BATCH_SIZES[name].cpu if on_cpu else BATCH_SIZES[name].accelerator
    overrides: dict[str, Any] = {
        **NO_REGULARIZER,
        "train.batch_size": per_device * jax.device_count(),
        "train.steps": 100_000,
    }
    if on_cpu:
        overrides["model.dtype"] = "float32"
    return training.override(training.load_config(name), overrides)


def bare_step(config: Config) -> timing.Contender:
    """Compiles the training step, to run on random images that are already on the devices."""
    mesh = sharding.data_mesh()
    image_shape, num_classes = _image_shape_and_classes(config)
    settings = resolve(config)
    plan = build_plan(settings, build_task(settings, num_classes), mesh)

    rng = np.random.default_rng(0)
    batch_size = config.train.batch_size
    images = rng.integers(256, size=(batch_size, *image_shape), dtype=np.uint8)
    labels = rng.integers(num_classes, size=batch_size, dtype=np.int32)
    state = init_state(plan, jax.random.key(0), images[:1])
    batch = jax.device_put({"inputs": images, "labels": labels}, sharding.by_row(mesh))
    hyperparameters = jax.device_put(build_hyperparameters(settings), sharding.replicated(mesh))
    key = jax.device_put(jax.random.key(0), sharding.replicated(mesh))
    compilation = timing.compile_timed(train_step, plan, state, batch, hyperparameters, key)

    def run() -> Any:
        nonlocal state
        state, metrics = compilation.program(state, batch, hyperparameters, key)
        return state, metrics

    return timing.Contender(run, compilation.seconds, compilation.buffers_mib)


def _image_shape_and_classes(config: Config) -> tuple[tuple[int, int, int], int]:
    if config.data.name in BUILT_IN_DATA:
        return BUILT_IN_DATA[config.data.name]
    side = config.data.image_size
    return (side, side, 3), config.data.num_classes


def floor(config: Config) -> Config:
    """Returns the config with a batch as large as all that an anchored ED step evaluates."""
    interior_points = count_paths(resolve(config)) * (config.ed.num_nodes - 2)
    examples = config.train.batch_size // config.ed.task_stride
    return training.override(config, {"train.batch_size": examples + interior_points})


def compare(length: timing.RaceLength, names: Iterable[str]) -> Iterator[timing.TimingRow]:
    """Yields a row for each of the named configs and each method."""
    # A short step's time varies by a fifth between rounds, and 5% takes many rounds to resolve.
    length = dataclasses.replace(length, seconds=15 * length.seconds)
    for name in names:
        config = sized(name)
        contenders = {
            method: bare_step(training.override(config, overrides))
            for method, overrides in METHODS.items()
        }
        contenders["floor"] = bare_step(floor(config))
        times = timing.race(contenders, length)
        case = f"{name}, batch {config.train.batch_size}"
        yield from timing.rows(case, contenders, times)

        _, ed_row = timing.rows(case, contenders, {"floor": times["floor"], "ED": times["ED"]})
        ed_row["contender"] = "ED against its floor"
        yield ed_row


def compare_fine_tuning(length: timing.RaceLength) -> Iterator[timing.TimingRow]:
    """Yields rows for training a part of a ViT, and for a ResNet-18 on small and larger images."""
    vit = training.override(sized("cifar10_vit_tiny"), METHODS["ED"])
    parts: dict[str, dict[str, Any]] = {
        "all": {},
        "frozen backbone": {"model.freeze": "backbone"},
        "LoRA of rank 8": {"model.lora_rank": 8},
    }
    sizes = {f"{side} pixels": {"data.image_size": side} for side in (128, 64)}
    resnet = training.override(vit, RESNET_18)
    for case, config, variants in (("ViT-Tiny", vit, parts), ("ResNet-18", resnet, sizes)):
        contenders = {
            name: bare_step(training.override(config, keys)) for name, keys in variants.items()
        }
        yield from timing.rows(f"{case} with ED", contenders, timing.race(contenders, length))
