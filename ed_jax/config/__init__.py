"""Configs. A `Config` is loaded and overridden, and then resolved into frozen, typed settings."""

from ed_jax.config.keys import FAST_ED, HALF_BATCH_ED
from ed_jax.config.load import Config, default_config, flatten, load_config, override

__all__ = [
    "FAST_ED",
    "HALF_BATCH_ED",
    "Config",
    "default_config",
    "flatten",
    "load_config",
    "override",
]
