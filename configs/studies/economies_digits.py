"""Cheaper forms of the penalty on `digits_vit`, with 5 seeds. About 40 minutes of one CPU core."""

from ed_jax.config import Config
from ed_jax.studies import presets, study_config


def get_config() -> Config:
    variants = presets.cheaper_forms(ed_weights=(1.0, 3.0, 10.0))
    return study_config(
        "digits_vit", variants=variants, overrides={"eval.every": 0}, seeds=range(5)
    )
