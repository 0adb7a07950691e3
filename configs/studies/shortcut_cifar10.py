"""Does ED cure shortcut learning? At the paper's size: ViT-Tiny on CIFAR-10, for GPUs."""

from ed_jax.config import Config
from ed_jax.studies import presets


def get_config() -> Config:
    # Flips and RandAugment would hide the digit.
    return presets.shortcut(
        "cifar10_vit_tiny", {"augment.flip": False, "augment.randaugment_ops": 0}
    )
