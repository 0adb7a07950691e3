"""Builds the model and the task that a config describes."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp

from ed_jax import models
from ed_jax.config.keys import Model, Settings
from ed_jax.core.errors import InputError
from ed_jax.data.targets import Scaling
from ed_jax.pretrained import Pretrained, open_pretrained
from ed_jax.tasks.classification import Classification
from ed_jax.tasks.multilabel import Multilabel
from ed_jax.tasks.regression import Regression
from ed_jax.tasks.task import Pixels, Task

# The class for each value of the key `task`.
KINDS: dict[str, type[Task]] = {
    "classification": Classification,
    "regression": Regression,
    "multilabel": Multilabel,
}


def build_task(
    config: Settings,
    num_classes: int,
    pretrained: Pretrained | None = None,
    *,
    model: Any = None,
    task: Any = None,
    encoding: Mapping[str, Any] | None = None,
) -> Any:
    """Builds the task that a config describes, with its model.

    Args:
      config: the run's settings.
      num_classes: the number of the model's outputs.
      pretrained: the checkpoint that `model.pretrained` names, if it is already open.
      model: a user's adapted model, in place of the `model.*` keys.
      task: a user's subclass of `Task`, in place of the key `task`.
      encoding: the data set's encoding, which holds the units of regression's targets.
    """
    if pretrained is None and model is None and config.model.pretrained:
        pretrained = open_pretrained(config.model.pretrained)
    if pretrained:
        pretrained = pretrained.at_image_size(config.data.image_size)
    model = model or _build_model(config.model, num_classes, pretrained)
    task_class = task or KINDS[config.task]
    built = task_class(model, num_classes)
    _set_up_inputs(built, model, config, is_built_in=task is None)
    encoding = encoding or {}
    # `Regression` and `Classification` read these two, and a user's task may.
    if scaling := Scaling.stored(encoding, "targets"):
        built.scale = scaling.scale  # type: ignore[union-attr]
    if "f1_class" in encoding:
        built.f1_class = encoding["f1_class"]  # type: ignore[union-attr]
    return built


def _set_up_inputs(task: Task, model: Any, config: Settings, is_built_in: bool) -> None:
    """Tells a built-in task whether it takes pixels or tokens. A user's task decides for itself."""
    takes_tokens = isinstance(model, models.Bert | models.Transformer) or getattr(
        model, "tokens", False
    )
    pad, flip = config.augment.pad, config.augment.flip
    if is_built_in and not takes_tokens:
        usual = Pixels()
        task.pixels = Pixels(
            config.data.mean or usual.mean, config.data.std or usual.std, pad, flip
        )
    elif pad or flip:
        name = "A model of tokens" if is_built_in else type(task).__name__
        raise InputError(f"{name} does not apply augment.pad or augment.flip; unset them.")
    elif is_built_in:
        task.tokens = True
        task.method = "classify"


# For each built-in architecture, the `model.*` keys that are its fields under the same names.
_FIELDS = {
    "mlp": ("width", "depth"),
    "cnn": ("width", "depth"),
    "resnet": ("width", "stages", "stem"),
    "vit": (
        "width",
        "depth",
        "num_heads",
        "mlp_ratio",
        "patch_size",
        "pool",
        "positions",
        "pre_logits",
    ),
    "transformer": ("width", "depth", "num_heads", "mlp_ratio", "equation"),
}


def _build_model(settings: Model, num_classes: int, pretrained: Pretrained | None) -> nn.Module:
    fields: dict[str, Any] = {
        "num_classes": num_classes,
        "dropout": settings.dropout,
        "remat": settings.remat,
        "dtype": jnp.dtype(settings.dtype),
    }
    if pretrained:
        return pretrained.model.clone(**fields)
    fields |= {name: getattr(settings, name) for name in _FIELDS.get(settings.name, ())}
    if settings.name == "mlp":
        return models.MLP(**fields)
    if settings.name == "cnn":
        return models.CNN(**fields)
    if settings.name == "resnet":
        return models.ResNet(momentum=settings.batch_norm_momentum, **fields)
    if settings.name == "vit":
        return models.ViT(**fields)
    if settings.name == "transformer":
        return models.Transformer(vocab_size=num_classes, **fields)
    raise InputError(
        f"model.name={settings.name} starts from weights; set model.pretrained to a Hugging Face "
        "name or a folder."
    )
