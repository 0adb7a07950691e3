"""The values of config keys that a run's arguments, its task, its checkpoint or its data decide.

Each function returns dotted keys, and changes nothing. `Problems.resolve` applies them in turn.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ed_jax.config.data_keys import USUAL_PREPROCESSING
from ed_jax.config.keys import ARCHITECTURE_KEYS, CUSTOM, Settings
from ed_jax.config.load import flatten, override
from ed_jax.data.datasets import Dataset
from ed_jax.pretrained import Pretrained
from ed_jax.tasks.task import Task


def by_arguments(model: Any, data: Any, task_name: str) -> dict[str, Any]:
    """Returns the keys whose place `model=`, `data=` and `task=` take, where they are passed."""
    values: dict[str, Any] = {}
    if model is not None:
        values["model.name"] = model if isinstance(model, str) else CUSTOM
    if data is not None:
        values["data.name"] = CUSTOM
        values["data.path"] = ""
    if task_name:
        values["task"] = task_name
    return values


def by_task(config: Settings, task_class: type[Task]) -> dict[str, Any]:
    """Returns what ED fits of the task's outputs, for the sections that leave it at `auto`."""
    values = {}
    if config.ed.output == "auto":
        values["ed.output"] = task_class.output
    if config.measure.output == "auto":
        values["measure.output"] = task_class.output
    return values


def by_checkpoint(pretrained: Pretrained) -> dict[str, Any]:
    """Returns the architecture of pretrained weights."""
    values: dict[str, Any] = {"model.name": pretrained.kind}
    for name, value in vars(pretrained.model).items():
        if f"model.{name}" in ARCHITECTURE_KEYS:
            values[f"model.{name}"] = value
    return values


def preprocessing(config: Any, pretrained: Pretrained | None) -> dict[str, Any]:
    """Returns the keys on preparing images that the user left open, as a checkpoint asks for them.

    Without a checkpoint for images, they get their usual values.
    """
    values: dict[str, Any] = dict(USUAL_PREPROCESSING)
    if pretrained and pretrained.images:
        values = {f"data.{name}": value for name, value in pretrained.images._asdict().items()}
        if pretrained.kind == "resnet" and config.data.image_size:
            values["data.central_fraction"] = 1.0  # timm's crop is tuned for its own size only.
    given = flatten(config)
    defaults = flatten(Settings())
    return {key: value for key, value in values.items() if given[key] == defaults[key]}


def by_data(
    config: Settings, dataset: Dataset, example: np.ndarray, passed_in_python: bool
) -> dict[str, Any]:
    """Returns the steps that `train.epochs` comes to, and no normalisation for a user's floats."""
    values: dict[str, Any] = {}
    if config.train.steps is None:
        num_examples = (config.train.epochs or 0) * len(dataset.splits["train"])
        values["train.steps"] = max(round(num_examples / config.train.batch_size), 1)
    if passed_in_python and example.dtype != np.uint8:  # They are no raw pixels.
        values["data.mean"] = 0.0
        values["data.std"] = 1.0
    return values


def notes_on_replaced(config: Settings, values: Mapping[str, Any], reason: str) -> list[str]:
    """Returns a note for the user if `values` replace keys that were set, and else none.

    A config does not record which keys were set, so those away from their defaults count. They
    cannot be refused, as a config that was written for one model may serve to fine-tune another.
    """
    defaults = flatten(Settings()) | USUAL_PREPROCESSING
    before = flatten(config)
    after = flatten(override(config, values))
    replaced = [
        f"{key}={after[key]} in place of {before[key]}"
        for key in values
        if before[key] not in (defaults[key], after[key])
    ]
    return [f"{reason}, the run uses {', '.join(replaced)}."] if replaced else []
