"""CLIP with and without ED, on ImageNet and its shifts: 10 runs."""

from ed_jax.config import Config
from ed_jax.data.extra_tests import SHIFTS
from ed_jax.studies import presets, study_config


def get_config() -> Config:
    variants = presets.comparison("baseline", "ED", ed_weights=(0.3, 1.0, 3.0))
    metrics = [f"test_{name}_accuracy" for name in ("extra_mean", *SHIFTS)]
    return study_config("clip_imagenet", variants=variants, metrics=("test_accuracy", *metrics))
