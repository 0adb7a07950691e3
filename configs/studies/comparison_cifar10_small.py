"""ED against its rivals on `cifar10_vit_small`: 45 runs, sized for a CPU."""

from ed_jax.config import Config
from ed_jax.studies import presets, study_config


def get_config() -> Config:
    variants = presets.comparison(ed_weights=(1.5, 3.0, 6.0), baseline=presets.TUNED_DECAY)
    return study_config("cifar10_vit_small", variants=variants, overrides={"eval.every": 0})
