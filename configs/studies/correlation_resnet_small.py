"""Does ED predict the gap? 27 small ResNets on 2,000 CIFAR-10 images."""

from ed_jax.config import Config
from ed_jax.studies import presets


def get_config() -> Config:
    grid = presets.optimizer_grid((2e-3, 6e-3, 2e-2), (0.01, 0.1, 1.0), (32, 64, 128))
    overrides = presets.SMALL_POOL | {
        "model.name": "resnet",
        "model.stages": (1, 1, 1),
        "model.width": 12,
        "model.stem": "imagenet",
        "train.epochs": 25.0,
    }
    return presets.correlation("cifar10_vit_small", grid, {"ResNet": {}}, overrides)
