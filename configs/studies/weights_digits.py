"""Accuracy against λ, from 0.1 to 30, on `digits_vit`."""

from ed_jax.config import Config
from ed_jax.studies import presets, study_config


def get_config() -> Config:
    variants, overrides = presets.weights(), {"eval.every": 0}
    return study_config("digits_vit", variants=variants, overrides=overrides, curve="ed.weight")
