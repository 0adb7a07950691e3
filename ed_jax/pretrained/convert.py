"""Renames and transposes PyTorch's weights into the variables of the Linen models."""

from typing import Any

import numpy as np

from ed_jax import models
from ed_jax.pretrained import layouts
from ed_jax.pretrained.files import Weights

Tree = dict[str, Any]


def resnet(weights: Weights, model: models.ResNet) -> Tree:
    """From timm's names and layouts."""
    return layouts.to_ours(weights, layouts.resnet(model))


def vit(weights: Weights, model: models.ViT) -> Tree:
    """From transformers' names and layouts."""
    return layouts.to_ours(weights, layouts.vit(model))


def bert(weights: Weights, model: models.Bert) -> Tree:
    """From transformers' names and layouts, old or new."""
    variables = layouts.to_ours(weights, layouts.bert(model))
    if "pooler" not in variables["params"]:  # Then `classifier` labels tokens and not texts.
        variables["params"].pop("head", None)
    return variables


def clip_image(weights: Weights, model: models.ClipClassifier) -> Tree:
    """The image tower, from transformers' names and layouts."""
    return layouts.to_ours(weights, layouts.clip_image(model))


def clip_text(weights: Weights, model: models.ClipText) -> Tree:
    """The text tower, likewise."""
    params = layouts.to_ours(weights, layouts.clip_text(model))["params"]
    return {"params": params, "logit_scale": np.reshape(weights["logit_scale"], ())}
