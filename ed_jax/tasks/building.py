"""Builds the model and the task that a config describes."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp

from ed_jax import models
from ed_jax.config._settings import Settings
from ed_jax.core.errors import InputError
from ed_jax.pretrained import Pretrained, open_pretrained
from ed_jax.tasks.image_task import ImageTask
from ed_jax.tasks.token_task import TokenTask


def build_task(
    config: Settings,
    num_classes: int,
    pretrained: Pretrained | None = None,
    *,
    model: Any = None,
    task: Any = None,
) -> Any:
    """`pretrained` stands for `model.pretrained`, and a user's adapted `model` for `model.*`."""
    if pretrained is None and config.model.pretrained:
        pretrained = open_pretrained(config.model.pretrained)
    model = model or _build_model(config.model, num_classes, pretrained)
    tokens = isinstance(model, models.Bert | models.Transformer) or getattr(model, "tokens", False)
    task, data, augmentation = (
        task or (TokenTask if tokens else ImageTask),
        config.data,
        config.augment,
    )
    if issubclass(task, ImageTask):
        return task(model, num_classes, data.mean, data.std, augmentation.pad, augmentation.flip)
    if augmentation.pad or augmentation.flip:
        raise InputError(f"{task.__name__} does not apply augment.pad or augment.flip; unset them.")
    return task(model, num_classes)


def _build_model(settings: Any, num_classes: int, pretrained: Pretrained | None) -> nn.Module:
    def keys(*names: str) -> dict[str, Any]:
        return {name: getattr(settings, name) for name in names}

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
