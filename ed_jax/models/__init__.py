"""Linen classifiers. Each is called as `model.apply(variables, x, train=False)`."""

from ed_jax.models.bert import Bert
from ed_jax.models.clip import ClipClassifier, ClipText
from ed_jax.models.mlp import MLP
from ed_jax.models.resnet import ResNet
from ed_jax.models.transformer import Transformer
from ed_jax.models.vit import ViT

__all__ = ["MLP", "Bert", "ClipClassifier", "ClipText", "ResNet", "Transformer", "ViT"]
