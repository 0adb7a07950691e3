"""PPO against PPO with ED on four Procgen games, at the paper's size: 40 runs."""

from ed_jax.config import Config
from ed_jax.studies import presets


def get_config() -> Config:
    return presets.procgen("procgen_ppo")
