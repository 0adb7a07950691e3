"""Refuses impossible settings before any data is read."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from ed_jax.core.config import EDConfig
from ed_jax.core.errors import InputError, check_choice, check_integer, check_number
from ed_jax.training.config import default_config, flatten
from ed_jax.training.tasks import TOKEN_MODELS
from ed_jax.training.timetable import Timetable

_AT_LEAST_ONE = (
    "model.width", "model.depth", "model.patch_size", "model.num_heads", "train.steps",
    "train.batch_size", "train.microbatches", "measure.chunk_size", "eval.batch_size", "log.every",
    "measure.examples", "measure.batch_size", "env.num_envs", "ppo.rollout_length", "ppo.epochs",
    "ppo.minibatches", "ed.every", "ed.task_stride",
)  # fmt: skip
_BELOW_ONE = (
    "data.validation_fraction", "data.test_fraction", "model.dropout", "model.batch_norm_momentum",
    "train.label_smoothing", "optimizer.b1", "optimizer.b2",
)  # fmt: skip
_AT_MOST = {
    "seed": 2**31 - 1, "train.steps": 2**31 - 1, "data.central_fraction": 1, "augment.min_area": 1,
    "augment.randaugment_magnitude": 30, "ed.ramp_fraction": 1, "ppo.gamma": 1,
    "ppo.gae_lambda": 1, "env.num_envs": 4096, "ed.start_fraction": 1, "ed.stop_fraction": 1,
    "ed.path_fraction": 16, "ed.every": 2**31 - 1,
}  # fmt: skip
_POSITIVE = (
    "data.central_fraction", "model.mlp_ratio", "train.epochs", "optimizer.learning_rate",
    "optimizer.epsilon", "ppo.clip", "ed.path_fraction",
)  # fmt: skip
_CHOICES = {
    "model.name": ("mlp", "vit", "resnet", "transformer", "bert", "clip"),
    "data.interpolation": ("bilinear", "bicubic"),
    "measure.predictors": ("off", "final", "always"),
    "model.dtype": ("float32", "bfloat16"),
    "optimizer.name": ("adamw", "sgd"),
    "optimizer.schedule": ("cosine", "constant"),
    "ed.ends": ("data", "noise"),
    "ed.statistics": ("batch", "stored"),
}


def check_values(settings: Mapping[str, Any]) -> None:
    """Checks each dotted key by itself."""
    for key, value in settings.items():
        if key in _CHOICES:
            check_choice(key, value, _CHOICES[key])
        elif isinstance(value, int | float) and not isinstance(value, bool):
            if isinstance(value, int):
                check_integer(key, value, 1 if key in _AT_LEAST_ONE else 0)
            check_number(key, value, below=1 if key in _BELOW_ONE else float("inf"))
            if value > _AT_MOST.get(key, value):
                raise InputError(f"{key} can be at most {_AT_MOST[key]}, not {value}.")
            if key in _POSITIVE and not value:
                raise InputError(f"{key} must be above 0.")


def check_config(config: ConfigDict) -> None:
    check_values(flatten(config))
    if config.train.steps is None and config.train.epochs is None:
        raise InputError("The run has no length; set train.steps or train.epochs.")
    if not config.data.mean or not config.data.std or min(config.data.std) <= 0:
        raise InputError("data.mean and data.std need a value each, and data.std must be above 0.")
    if config.data.train_examples == 1 or config.measure.num_paths == 1:
        raise InputError("data.train_examples and measure.num_paths must be 0, or at least 2.")
    for blocks in config.model.stages or (0,):
        check_integer("Each of model.stages", blocks, 1)
    if config.ed.weight:
        _check_penalty(config)
    if config.measure.num_paths:
        method_config(config, "measure")
    elif config.measure.predictors != "off":
        raise InputError("measure.predictors includes ED; set measure.num_paths to at least 2.")
    for radius in (*config.measure.sharpness_radii, *config.measure.adaptive_radii):
        check_number("Each radius of sharpness", radius, minimum=1e-12)
    if config.eval.interpolation_steps and not config.model.pretrained:
        raise InputError("eval.interpolation_steps starts at model.pretrained; set that too.")
    if config.model.name in TOKEN_MODELS:
        _check_tokens(config)


def _check_tokens(config: ConfigDict) -> None:
    settings, defaults = flatten(config), flatten(default_config())
    for_images = (
        "augment.",
        "data.image_size",
        "data.central_fraction",
        "data.shortcut",
        "ed.ends",
    )
    for key, value in settings.items():
        if key.startswith(for_images) and value != defaults[key]:
            raise InputError(
                f"{key}={value} is for images, and a {config.model.name} takes tokens; set it to "
                f"{defaults[key]}, or start from --config=glue_bert."
            )


def method_config(config: ConfigDict, section: str) -> EDConfig:
    """The `EDConfig` that the section `ed` or `measure` describes."""
    names = (field.name for field in dataclasses.fields(EDConfig))
    values = {name: config[section][name] for name in names if name in config[section]}
    try:
        return EDConfig(**values)
    except InputError as error:
        raise InputError(f"{section}.{error}") from None


def count_paths(config: ConfigDict) -> int:
    """The paths in a step: `ed.num_paths`, or else `ed.path_fraction` of the batch."""
    share = int(round(config.ed.path_fraction * config.train.batch_size, 6))
    return config.ed.num_paths or max(share, 1)


def timetable(config: ConfigDict) -> Timetable:
    """The steps that have the penalty. `train.steps` must be set."""
    ed, steps = config.ed, config.train.steps
    result = Timetable(round(ed.start_fraction * steps), round(ed.stop_fraction * steps), ed.every)
    if not result:
        raise InputError(
            f"None of the {steps} steps lies between ed.start_fraction={ed.start_fraction} and "
            f"ed.stop_fraction={ed.stop_fraction}; widen that range, or set ed.weight=0."
        )
    return result


def _check_hidden_paths(config: ConfigDict) -> None:
    if config.model.name != "vit" or config.ed.first_block >= config.model.depth:
        raise InputError(
            "ed.first_block needs model.name=vit, and must be below model.depth; or set it to 0."
        )
    in_parts = config.train.microbatches > 1 or config.ed.task_stride > 1
    if config.mixup.alpha or config.ed.ends == "noise" or in_parts:
        raise InputError(
            "ed.first_block joins the hidden states of the whole, unmixed batch; set it to 0, or "
            "use mixup.alpha=0, ed.ends=data, ed.task_stride=1 and train.microbatches=1."
        )


def _check_penalty(config: ConfigDict) -> None:
    method = method_config(config, "ed")
    if config.train.batch_size < 2:
        raise InputError("ED joins two examples of a batch; set train.batch_size to at least 2.")
    if config.ed.first_block:
        _check_hidden_paths(config)
    if config.ed.anchored:
        if method.output == "raw":
            raise InputError("Labels cannot anchor ed.output=raw; set ed.anchored=false.")
        if config.ed.ends == "noise":
            raise InputError("ed.ends=noise has no labels to anchor to; set ed.anchored=false.")
        if method.num_nodes < 3:
            raise InputError("Anchors take up both of 2 nodes; set ed.num_nodes to at least 3.")


def check_divisible(config: ConfigDict, num_devices: int) -> None:
    """Requires that the batch and its paths split evenly over devices and microbatches."""
    size, microbatches = config.train.batch_size, config.train.microbatches
    parts = num_devices * microbatches
    paired = parts > 1 and bool(config.ed.weight or config.mixup.alpha)
    if size % (parts * (2 if paired else 1)):
        raise InputError(
            f"train.batch_size={size} must be a multiple of {parts * (2 if paired else 1)}: "
            f"{num_devices} device(s) × {microbatches} microbatch(es)"
            f"{' × 2, as ED and mixup work on pairs' if paired else ''}."
        )
    unit = parts * config.ed.task_stride * (2 if config.mixup.alpha else 1)
    if config.ed.weight and config.ed.task_stride > 1 and size % unit:
        raise InputError(
            f"With ed.task_stride={config.ed.task_stride}, train.batch_size={size} must be a "
            f"multiple of {unit}; change either."
        )
    if config.ed.weight and count_paths(config) % parts:
        raise InputError(
            f"ed.num_paths={count_paths(config)} must be a multiple of {parts}: "
            f"{num_devices} device(s) × {microbatches} microbatch(es)."
        )
