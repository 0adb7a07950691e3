"""The likeliest cheap forms of the penalty on `cifar10_vit_small`. About two hours of one core."""

from ed_jax.config import Config
from ed_jax.studies import presets, study_config


def get_config() -> Config:
    names = ("task on half the batch", "fewer paths", "one node")
    variants = presets.cheaper_forms(*names, ed_weights=(0.75, 1.5, 3.0))
    return study_config("cifar10_vit_small", variants=variants, overrides={"eval.every": 0})
