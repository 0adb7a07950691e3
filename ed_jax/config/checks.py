"""Refuses impossible settings before any data is read."""

from collections.abc import Mapping
from typing import Any

from ed_jax.config.data_keys import USUAL_PREPROCESSING
from ed_jax.config.keys import CUSTOM, MODELS, TOKEN_MODELS, Settings, declared
from ed_jax.config.load import flatten, schema_of
from ed_jax.config.parts import count_paths, method_config, pairing_rule
from ed_jax.config.ppo import PPOSettings
from ed_jax.core.errors import InputError


def check_values(settings: Mapping[str, Any]) -> None:
    """Checks each dotted key by itself."""
    keys = declared(PPOSettings) | declared(schema_of(settings))
    for name, value in settings.items():
        if name in keys:
            keys[name].check(name, value)
    if settings.get("measure.num_paths") == 1:
        raise InputError("measure.num_paths must be 0, or at least 2.")


def check_config(config: Settings, *, labels: bool = True) -> None:
    """Checks a supervised run's keys together, and imports no code that they name.

    `labels` says whether its targets are classes.
    """
    check_values(flatten(config))
    _check_model_and_data(config)
    _check_weights(config)
    if config.ed.weight:
        _check_penalty(config, labels and config.task == "classification")
    _check_measurements(config)
    has_classes = labels and config.task == "classification"
    if config.model.linear_probe and not (has_classes and config.model.name in MODELS):
        raise InputError("model.linear_probe needs a built-in model and classes; unset it.")
    if config.model.name in TOKEN_MODELS:
        _check_tokens(config)


def _check_model_and_data(config: Settings) -> None:
    name = config.model.name
    if name not in (*MODELS, CUSTOM) and ":" not in name:
        raise InputError(
            f"model.name is {name!r}; choose one of: {', '.join(MODELS)}, or name your own "
            "factory as package.module:function."
        )
    if config.train.steps is None and config.train.epochs is None:
        raise InputError("The run has no length; set train.steps or train.epochs.")
    mean, std = config.data.mean, config.data.std
    if mean == () or std == () or min(std or [1]) <= 0:
        raise InputError("data.mean and data.std need a value each, and data.std must be above 0.")
    if len(config.model.stages) > 16 or sum(config.model.stages) > 10_000:
        raise InputError("model.stages can have at most 16 stages, and 10,000 blocks in all.")
    if config.data.train_examples == 1:
        raise InputError("data.train_examples must be 0, or at least 2.")
    if config.data.folds == 1 or config.data.fold >= max(config.data.folds, 1):
        raise InputError("data.folds must be 0 or at least 2, and data.fold below it.")


def _check_weights(config: Settings) -> None:
    """Refuses a weight that would have nothing to weigh."""
    if config.penalty.weight != 1 and not config.penalty.name:
        raise InputError("penalty.weight is that of one of your penalties=; set penalty.name.")
    if config.mixup.kind != "regmixup" and config.mixup.alpha and config.mixup.weight != 1:
        raise InputError("mixup.weight is RegMixup's; set mixup.kind=regmixup, or leave it at 1.")


def _check_measurements(config: Settings) -> None:
    if config.measure.num_paths:
        # Building these checks them.
        method_config(config, "measure", imports=False)
        pairing_rule(config, "measure", imports=False)
    elif config.measure.predictors != "off":
        raise InputError("measure.predictors includes ED; set measure.num_paths to at least 2.")
    if config.eval.interpolation_steps and not config.model.pretrained:
        raise InputError("eval.interpolation_steps starts at model.pretrained; set that too.")


def _check_tokens(config: Settings) -> None:
    """Refuses the keys for images, in a run whose model takes tokens."""
    defaults = flatten(Settings())
    for_images = ("augment.", "data.image_size", "data.central_", "data.shortcut", "ed.ends")
    for key, value in flatten(config).items():
        if key.startswith(for_images) and value not in (
            defaults[key],
            USUAL_PREPROCESSING.get(key),
        ):
            raise InputError(
                f"{key}={value} is for images, and a {config.model.name} takes tokens; set it to "
                f"{defaults[key]}, or start from --config=glue_bert."
            )


def _check_penalty(config: Settings, labels: bool) -> None:
    method = method_config(config, "ed", imports=False)
    pairing_rule(config, "ed", imports=False)
    if config.train.batch_size < 2:
        raise InputError("ED joins two examples of a batch; set train.batch_size to at least 2.")
    if config.ed.anchors == "outputs":
        if config.ed.ends == "noise" or method.num_nodes < 3:
            raise InputError(
                "ed.anchors=outputs needs ed.ends=data, and ed.num_nodes of at least 3."
            )
    elif config.ed.anchored:
        if labels and method.output == "raw":
            raise InputError("Labels cannot anchor ed.output=raw; set ed.anchored=false.")
        if config.ed.ends == "noise":
            raise InputError("ed.ends=noise has no labels to anchor to; set ed.anchored=false.")
        if method.num_nodes < 3:
            raise InputError("Anchors take up both of 2 nodes; set ed.num_nodes to at least 3.")


def check_divisible(config: Settings, num_devices: int) -> None:
    """Requires that the batch and its paths split evenly over devices and microbatches."""
    batch_size = config.train.batch_size
    num_parts = num_devices * config.train.microbatches
    parts_text = f"{num_devices} device(s) × {config.train.microbatches} microbatch(es)"

    parts_hold_pairs = num_parts > 1 and bool(config.ed.weight or config.mixup.alpha)
    multiple = 2 * num_parts if parts_hold_pairs else num_parts
    if batch_size % multiple:
        reason = " × 2, as ED and mixup work on pairs" if parts_hold_pairs else ""
        raise InputError(
            f"train.batch_size={batch_size} must be a multiple of {multiple}: {parts_text}{reason}."
        )
    if not config.ed.weight:
        return

    stride = config.ed.task_stride
    task_needs_pairs = config.mixup.alpha or config.ed.anchors == "outputs"
    multiple = num_parts * stride * (2 if task_needs_pairs else 1)
    if stride > 1 and batch_size % multiple:
        raise InputError(
            f"With ed.task_stride={stride}, train.batch_size={batch_size} must be a "
            f"multiple of {multiple}; change either."
        )
    num_paths = count_paths(config)
    if num_paths % num_parts:
        raise InputError(
            f"ed.num_paths={num_paths} must be a multiple of {num_parts}: {parts_text}."
        )
