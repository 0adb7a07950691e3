"""The paper's main table at a laptop's size: the baseline, mixup and ED on all of CIFAR-10.

    ed-jax sweep --config=cifar10_laptop [--config.data.path=DIR]

Each method tries two strengths with seed 0, and keeps the one with the best validation accuracy.
That setting is then scored on the test set with two seeds. The 9 runs take about 3 core-hours.
The model and its optimiser were chosen by the baseline's validation and training accuracy alone.
"""

from ed_jax.config import Config
from ed_jax.studies import presets, study_config


def get_config() -> Config:
    variants = [
        presets.tuned("baseline", "optimizer.weight_decay", (0.1, 0.3)),
        presets.tuned_rival("mixup", (0.1, 0.3)),
        presets.tuned("ED", "ed.weight", (0.3, 1.0)),
    ]
    return study_config("cifar10_vit_laptop", variants=variants, seeds=(0, 1))
