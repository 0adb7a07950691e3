"""`procgen_ppo_small` with and without ED, untuned: 4 runs. `env.name` chooses another game."""

from ed_jax.config import Config
from ed_jax.studies import Variant, study_config


def get_config() -> Config:
    variants = [Variant("PPO", {"ed.weight": 0.0}), Variant("PPO with ED")]
    return study_config(
        "procgen_ppo_small", variants=variants, seeds=(0, 1), metrics=("test_return",)
    )
