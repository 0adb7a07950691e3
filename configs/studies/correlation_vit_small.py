"""Does ED predict the gap? 27 small ViTs with and without mixup, on 2,000 CIFAR-10 images."""

from ed_jax.config import Config
from ed_jax.studies import presets


def get_config() -> Config:
    grid = presets.optimizer_grid((1e-3, 2e-3, 4e-3), (0.01, 0.1, 1.0), (32, 64, 128))
    pools = {"ViT": {}, "ViT with mixup": {"mixup.alpha": 1.0}}
    return presets.correlation("cifar10_vit_small", grid, pools, presets.SMALL_POOL)
