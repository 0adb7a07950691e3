"""PPO against PPO with ED on four Procgen games, with a small network: 40 short runs."""

from ml_collections import ConfigDict

from ed_jax.studies import presets


def get_config() -> ConfigDict:
    return presets.procgen("procgen_ppo_small")
