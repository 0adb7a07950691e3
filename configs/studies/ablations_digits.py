"""One change to the penalty at a time, on `digits_vit` with 8 paths and shorter runs."""

from ed_jax.config import Config
from ed_jax.studies import presets, study_config


def get_config() -> Config:
    overrides = {"train.steps": 600, "ed.num_paths": 8, "eval.every": 0}
    return study_config("digits_vit", variants=presets.ablations(), overrides=overrides)
