"""PPO against PPO with ED on four Procgen games, with a small network: 40 short runs."""

from ed_jax.config import Config
from ed_jax.studies import presets


def get_config() -> Config:
    return presets.procgen("procgen_ppo_small")
