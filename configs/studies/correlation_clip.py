"""Does ED predict the gap? 27 fine-tunes of CLIP on ImageNet, with and without mixup."""

from ed_jax.config import Config
from ed_jax.studies import presets


def get_config() -> Config:
    grid = {
        "optimizer.learning_rate": (3e-6, 1e-5, 3e-5),
        "optimizer.weight_decay": (0.01, 0.1, 1.0),
        "train.label_smoothing": (0.0, 0.1, 0.2),
    }
    overrides = {"eval.interpolation_steps": 0, "eval.train_examples": 50_000}
    pools = {"CLIP": {}, "CLIP with mixup": {"mixup.alpha": 0.5}}
    return presets.correlation("clip_imagenet", grid, pools, overrides)
