"""Chooses the settings of `digits_vit` on validation data, and the baseline's too.

The first row is the best that the model does without ED, and the second is the config with
`ed.weight=0`. The first and the last have eight trials each. About half an hour of one CPU core.
"""

from ed_jax.config import Config
from ed_jax.studies import Variant, presets, study_config


def get_config() -> Config:
    optimizer = {
        "optimizer.learning_rate": (1e-2, 3e-3),
        "optimizer.weight_decay": (0.5, 1.0, 2.0, 4.0),
    }
    penalty = {"ed.weight": (3.0, 10.0, 30.0, 100.0), "optimizer.weight_decay": (0.5, 0.1)}
    variants = [
        Variant("tuned baseline", presets.NO_REGULARIZER, optimizer),
        Variant("ed.weight=0", presets.NO_REGULARIZER),
        Variant("ED", presets.NO_REGULARIZER, penalty),
    ]
    overrides = {"eval.every": 0}
    return study_config(
        "digits_vit", variants=variants, overrides=overrides, tuning_seeds=(0, 1, 2)
    )
