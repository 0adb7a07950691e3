"""Checks PPO's settings together, and builds its network."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp

from ed_jax import models
from ed_jax.config._checks import check_values
from ed_jax.config._overrides import flatten, override
from ed_jax.config._ppo import PPOSettings
from ed_jax.core.errors import InputError


def build_model(settings: Any, num_actions: int, in_loop: bool = False) -> nn.Module:
    """The network that the `model` section describes."""
    dtype = jnp.dtype(settings.dtype)
    if settings.name == "mlp":
        return models.ActorCriticMLP(num_actions, settings.width, dtype)
    sizes = {
        name: getattr(settings, name) for name in ("channels", "blocks", "width", "patch_size")
    }
    return models.Impala(num_actions, dtype=dtype, in_loop=in_loop, **sizes)


def checked(config: PPOSettings, num_devices: int) -> PPOSettings:
    """Refuses impossible settings, and resolves `ppo.minibatches` from `train.batch_size`."""
    check_values(values := flatten(config))
    size = config.env.num_envs * config.ppo.rollout_length
    key = "train.batch_size" if config.train.batch_size else "ppo.minibatches"
    if size % values[key]:
        raise InputError(
            f"{key}={values[key]} must divide env.num_envs × ppo.rollout_length = {size}."
        )
    if config.train.batch_size:
        count = size // config.train.batch_size
        config = override(config, {"ppo.minibatches": count, "train.batch_size": None})
    parts = num_devices * config.train.microbatches
    unit = parts * (2 if config.ed.weight else 1)
    if size // config.ppo.minibatches % unit:
        raise InputError(
            f"A minibatch has {size // config.ppo.minibatches} steps, which must be a multiple of "
            f"{unit} (devices × train.microbatches, and × 2 with ED); change env.num_envs."
        )
    if config.ed.weight and (config.ed.num_paths or 0) % parts:
        raise InputError(f"ed.num_paths must be a multiple of devices × microbatches = {parts}.")
    return config
