"""Builds the model and the task that a config describes."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp

from ed_jax import models
from ed_jax.config._settings import Settings
from ed_jax.core.errors import InputError
from ed_jax.data._targets import Scaling
from ed_jax.pretrained import Pretrained, open_pretrained
from ed_jax.tasks._inputs import Images
from ed_jax.tasks._multilabel import ImageMultilabel, TokenMultilabel
from ed_jax.tasks._regression import ImageRegression, TokenRegression
from ed_jax.tasks.classification import ImageTask, TokenTask

# For each value of the key `task`: that for images or features, and that for tokens.
_TASKS: dict[str, tuple[Any, Any]] = {
    "classification": (ImageTask, TokenTask),
    "regression": (ImageRegression, TokenRegression),
    "multilabel": (ImageMultilabel, TokenMultilabel),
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
    """`pretrained` stands for `model.pretrained`, and a user's adapted `model` for `model.*`.

    `encoding` is the data set's, which holds the units of regression's targets.
    """
    if pretrained is None and model is None and config.model.pretrained:
        pretrained = open_pretrained(config.model.pretrained)
    model = model or _build_model(config.model, num_classes, pretrained)
    tokens = isinstance(model, models.Bert | models.Transformer) or getattr(model, "tokens", False)
    task = task or _TASKS[getattr(config, "task", "classification")][tokens]
    data = config.data
    augmentation = config.augment
    scaling = Scaling.stored(encoding or {}, "targets")
    units = {"scale": scaling.scale} if scaling else {}
    if issubclass(task, Images):
        images = data.mean, data.std, augmentation.pad, augmentation.flip
        return task(model, num_classes, *images, **units)
    if augmentation.pad or augmentation.flip:
        raise InputError(f"{task.__name__} does not apply augment.pad or augment.flip; unset them.")
    return task(model, num_classes, **units)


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
        return models.ViT(**keys("patch_size", "pool", "positions", "pre_logits"), **common)
    if settings.name == "transformer":
        return models.Transformer(vocab_size=num_classes, **common)
    raise InputError(
        f"model.name={settings.name} starts from weights; set model.pretrained to a Hugging Face "
        "name or a folder."
    )
