"""ED, not retuned, on 4,000 CIFAR-10 images with flips and shifts: 16 runs, sized for a CPU."""

from ed_jax.config import Config
from ed_jax.studies import presets


def get_config() -> Config:
    overrides = {
        "data.train_examples": 4000,
        "train.steps": 3000,
        "augment.flip": True,
        "augment.pad": 2,
    }
    return presets.confirmation("cifar10_vit_small", overrides, presets.TUNED_DECAY)
