"""Chooses the settings of `cifar10_vit_small` on validation data, and the baseline's too.

The first row is the best that the model does without ED, and the second is the config with
`ed.weight=0`. Over an hour of one CPU core.
"""

from ed_jax.config import Config
from ed_jax.studies import Variant, presets, study_config


def get_config() -> Config:
    optimizer = {"optimizer.learning_rate": (6e-3, 3e-3), "optimizer.weight_decay": (0.5, 1.0, 2.0)}
    variants = [
        Variant("tuned baseline", presets.NO_REGULARIZER, optimizer),
        Variant("ed.weight=0", presets.NO_REGULARIZER),
        presets.tuned("ED", "ed.weight", (3.0, 1.5, 6.0)),
    ]
    return study_config("cifar10_vit_small", variants=variants, overrides={"eval.every": 0})
