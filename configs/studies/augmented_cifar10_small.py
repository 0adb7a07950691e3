"""Baseline, mixup and ED on `cifar10_vit_small` with flips and shifts: at most 19 longer runs."""

import dataclasses

from ed_jax.config import Config
from ed_jax.studies import presets, study_config


def get_config() -> Config:
    overrides = {"augment.flip": True, "augment.pad": 2, "train.steps": 10_000, "eval.every": 2000}
    # Over this many steps, the base run's rate and decay would keep the model from overfitting.
    optimizer = {"optimizer.learning_rate": 3e-3, "optimizer.weight_decay": 0.125}
    variants = presets.comparison("baseline", "mixup", "ED", ed_weights=(1.5, 3.0, 6.0))
    variants.append(dataclasses.replace(presets.TUNED_DECAY, name="weight decay"))
    return study_config("cifar10_vit_small", variants=variants, overrides=overrides | optimizer)
