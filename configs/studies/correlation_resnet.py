"""Does ED predict the gap? 27 ResNet-18s with and without mixup on CIFAR-10."""

from ed_jax.config import Config
from ed_jax.studies import presets


def get_config() -> Config:
    grid = presets.optimizer_grid((0.03, 0.1, 0.3), (1e-5, 1e-4, 5e-4), (128, 256, 512))
    pools = {"ResNet": {}, "ResNet with mixup": {"mixup.alpha": 1.0}}
    radii = {
        "measure.sharpness_radii": (5e-4, 1e-3, 2e-3, 4e-3),
        "measure.adaptive_radii": (5e-4, 1e-3, 2e-3, 4e-3, 8e-3),
    }
    return presets.correlation("cifar10_resnet18", grid, pools, radii)
