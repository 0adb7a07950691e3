"""Linen classifiers. Each is called as `model.apply(variables, x, train=False)`."""

from ed_jax.models.mlp import MLP
from ed_jax.models.resnet import ResNet
from ed_jax.models.vit import ViT

__all__ = ["MLP", "ResNet", "ViT"]
