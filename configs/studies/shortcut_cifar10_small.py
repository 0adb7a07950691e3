"""Does ED cure shortcut learning? A digit is stacked on each CIFAR-10 image. Sized for a CPU."""

from ed_jax.config import Config
from ed_jax.studies import presets


def get_config() -> Config:
    return presets.shortcut("cifar10_vit_small", {"train.steps": 500, "train.batch_size": 64})
