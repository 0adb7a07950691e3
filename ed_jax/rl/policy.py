"""Builds an actor-critic network, and runs it as a policy."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from ed_jax import models
from ed_jax.core.numerics import PyTree


def preprocess(observations: jax.Array) -> jax.Array:
    """Maps observations into the space where paths are drawn: pixels to [0, 1]."""
    observations = jnp.asarray(observations)
    return observations / 255 if observations.dtype == jnp.uint8 else observations


@dataclasses.dataclass(frozen=True)
class Actor:
    """A function `actor(params, points)` that gives the logits of the actions.

    Actors of equal models are equal, so they share compiled programs.
    """

    model: nn.Module

    def __call__(self, params: PyTree, points: jax.Array) -> jax.Array:
        return forward(self.model, params, points)[0]


def forward(model: nn.Module, params: PyTree, points: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the logits of the actions, and the values."""
    logits, values = model.apply({"params": params}, points)
    return jnp.asarray(logits), jnp.asarray(values)


def log_probabilities(logits: jax.Array, actions: jax.Array) -> jax.Array:
    """Returns the log-probability of each row's action under that row's logits."""
    return jnp.take_along_axis(jax.nn.log_softmax(logits), actions[:, None], axis=1)[:, 0]


@functools.partial(jax.jit, static_argnames="model")
def act(
    model: nn.Module, params: PyTree, observations: jax.Array, key: jax.Array, time: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Samples actions, and returns them with their log-probabilities and the values."""
    logits, values = forward(model, params, preprocess(observations))
    actions = jax.random.categorical(jax.random.fold_in(key, time), logits).astype(jnp.int32)
    return actions, log_probabilities(logits, actions), values


def build_model(settings: Any, num_actions: int, in_loop: bool = False) -> nn.Module:
    """Builds the network that a config's `model` section describes.

    `in_loop` chooses convolutions whose gradient stays fast inside a compiled loop.
    """
    dtype = jnp.dtype(settings.dtype)
    if settings.name == "mlp":
        return models.ActorCriticMLP(num_actions, settings.width, dtype)
    return models.Impala(
        num_actions,
        channels=settings.channels,
        blocks=settings.blocks,
        width=settings.width,
        patch_size=settings.patch_size,
        dtype=dtype,
        in_loop=in_loop,
    )
