"""ED, not retuned, for a ResNet that fits 4,000 CIFAR-10 images: 16 runs, sized for a CPU."""

from ed_jax.config import Config
from ed_jax.studies import presets


def get_config() -> Config:
    overrides = {
        "model.name": "resnet",
        "model.stages": (1, 1, 1),
        "model.width": 16,
        "model.stem": "imagenet",
        "data.train_examples": 4000,
        "train.steps": 2000,
        "train.batch_size": 64,
    }
    return presets.confirmation("cifar10_vit_small", overrides, presets.TUNED_DECAY)
