"""Builds the model and the task that a config describes."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from ml_collections import ConfigDict

from ed_jax import models
from ed_jax.core.errors import InputError
from ed_jax.pretrained import Pretrained, open_pretrained
from ed_jax.training.image_task import ImageTask
from ed_jax.training.task import Task
from ed_jax.training.token_task import TokenTask

TOKEN_MODELS = ("bert", "transformer")


def build_task(
    config: ConfigDict, num_classes: int, pretrained: Pretrained | None = None
) -> ImageTask | TokenTask:
    """`pretrained`, if given, stands for `model.pretrained`."""
    if pretrained is None and config.model.pretrained:
        pretrained = open_pretrained(config.model.pretrained)
    model = _build_model(config.model, num_classes, pretrained)
    if isinstance(model, models.Bert | models.Transformer):
        return TokenTask(model, num_classes)
    data, augmentation = config.data, config.augment
    return ImageTask(model, num_classes, data.mean, data.std, augmentation.pad, augmentation.flip)


def for_loops(task: Task) -> Task:
    """The same task, for taking gradients inside `lax.scan`. See `models.convolution`."""
    if isinstance(task, ImageTask) and isinstance(task.model, models.ResNet):
        return dataclasses.replace(task, model=task.model.clone(in_loop=True))
    return task


def _build_model(
    settings: ConfigDict, num_classes: int, pretrained: Pretrained | None
) -> nn.Module:
    def keys(*names: str) -> dict[str, Any]:
        return {name: settings[name] for name in names}

    common = keys("dropout", "remat")
    common.update(num_classes=num_classes, dtype=jnp.dtype(settings.dtype))
    if pretrained:
        return pretrained.model.clone(**common)
    common |= keys("width")
    if settings.name == "mlp":
        return models.MLP(**keys("depth"), **common)
    if settings.name == "resnet":
        momentum = settings.batch_norm_momentum
        return models.ResNet(momentum=momentum, **keys("stages", "stem"), **common)
    common |= keys("depth", "num_heads", "mlp_ratio")
    if settings.name == "vit":
        return models.ViT(**keys("patch_size", "pool", "positions"), **common)
    if settings.name == "transformer":
        return models.Transformer(vocab_size=num_classes, **common)
    raise InputError(
        f"model.name={settings.name} starts from weights; set model.pretrained to a Hugging Face "
        "name or a folder."
    )
