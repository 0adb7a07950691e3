"""Linen models. A classifier is called as `model.apply(variables, x, train=False)`."""

from ed_jax.models.bert import Bert
from ed_jax.models.clip import ClipClassifier, ClipText
from ed_jax.models.cnn import CNN
from ed_jax.models.impala import ActorCriticMLP, Impala
from ed_jax.models.mlp import MLP
from ed_jax.models.resnet import ResNet
from ed_jax.models.transformer import Transformer
from ed_jax.models.vit import ViT

__all__ = [
    "CNN",
    "MLP",
    "ActorCriticMLP",
    "Bert",
    "ClipClassifier",
    "ClipText",
    "Impala",
    "ResNet",
    "Transformer",
    "ViT",
]
# These models have the field `attention`, and so can use cuDNN's fused kernel.
FUSABLE = (Bert, ClipClassifier, Transformer, ViT)
