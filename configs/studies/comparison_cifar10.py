"""ED against its rivals at the paper's size: 45 runs of ViT-Tiny on CIFAR-10, for GPUs."""

from ml_collections import ConfigDict

from ed_jax.studies import presets, study_config


def get_config() -> ConfigDict:
    return study_config("cifar10_vit_tiny", variants=presets.comparison())
