"""PPO against PPO with ED on four Procgen games, at the paper's size: 40 runs."""

from ml_collections import ConfigDict

from ed_jax.studies import presets


def get_config() -> ConfigDict:
    return presets.procgen("procgen_ppo")
