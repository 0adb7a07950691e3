"""Accuracy against λ, from 0.1 to 30, at the paper's size: ViT-Tiny on CIFAR-10, for GPUs."""

from ed_jax.config import Config
from ed_jax.studies import presets, study_config


def get_config() -> Config:
    return study_config("cifar10_vit_tiny", variants=presets.weights(), curve="ed.weight")
