"""Accuracy against λ, from 0.1 to 30, on `digits_vit`."""

from ed_jax.config import Config
from ed_jax.studies import presets, study_config


def get_config() -> Config:
    return study_config(
        "digits_vit", variants=presets.weights(), overrides={"eval.every": 0}, curve="ed.weight"
    )
