"""Which BatchNorm statistics should path points use? A small ResNet on 10,000 CIFAR-10 images."""

from ed_jax.config import Config
from ed_jax.studies import Variant, presets, study_config


def get_config() -> Config:
    overrides = {
        "model.name": "resnet",
        "model.stages": (1, 1),
        "model.width": 16,
        "model.stem": "imagenet",
        "train.steps": 1500,
        "train.batch_size": 64,
        "optimizer.weight_decay": 0.05,
        "eval.every": 0,
        "measure.num_paths": 64,
    }
    variants = [presets.BASELINE] + [
        Variant(f"ED, {kind} statistics", {"ed.weight": 1.0, "ed.statistics": kind})
        for kind in ("batch", "stored")
    ]
    return study_config("cifar10_vit_small", variants=variants, overrides=overrides)
