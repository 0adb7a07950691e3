"""Baseline, mixup and ED on `cifar10_vit_small` with flips and shifts: 15 longer runs."""

from ml_collections import ConfigDict

from ed_jax.studies import presets, study_config


def get_config() -> ConfigDict:
    overrides = {"augment.flip": True, "augment.pad": 2, "train.steps": 10_000, "eval.every": 2000}
    variants = presets.comparison("baseline", "mixup", "ED", ed_weights=(0.5, 1.5, 3.0))
    return study_config("cifar10_vit_small", variants=variants, overrides=overrides)
