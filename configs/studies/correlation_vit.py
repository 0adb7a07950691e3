"""Does ED predict the gap? 27 ViT-Tinys with and without mixup on CIFAR-10."""

from ed_jax.config import Config
from ed_jax.studies import presets


def get_config() -> Config:
    grid = presets.optimizer_grid((3e-4, 1e-3, 2e-3), (0.005, 0.05, 0.5), (128, 256, 512))
    pools = {"ViT": {}, "ViT with mixup": {"mixup.alpha": 1.0}}
    radii = {
        "measure.sharpness_radii": (1e-5, 2e-5, 4e-5, 8e-5),
        "measure.adaptive_radii": (5e-4, 1e-3, 2e-3, 4e-3, 8e-3),
    }
    return presets.correlation("cifar10_vit_tiny", grid, pools, radii)
