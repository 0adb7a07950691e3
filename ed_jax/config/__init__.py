"""Configs. A `Config` is loaded and overridden, and then resolved into frozen, typed settings."""

from ed_jax.config._overrides import Config, default_config, flatten, load_config, override
from ed_jax.config._settings import FAST_ED, HALF_BATCH_ED

__all__ = [
    "FAST_ED",
    "HALF_BATCH_ED",
    "Config",
    "default_config",
    "flatten",
    "load_config",
    "override",
]
