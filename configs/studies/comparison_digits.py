"""ED against its rivals on `digits_vit`, with 5 seeds. About half an hour of one CPU core."""

from ed_jax.config import Config
from ed_jax.studies import presets, study_config


def get_config() -> Config:
    variants, overrides = presets.comparison(ed_weights=(3.0, 10.0, 30.0)), {"eval.every": 0}
    return study_config("digits_vit", variants=variants, overrides=overrides, seeds=range(5))
