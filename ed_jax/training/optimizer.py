"""Optimisers and learning-rate schedules."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import jax
import optax
import optax.contrib
from jax.typing import ArrayLike

from ed_jax.core.numerics import PyTree

# Matrices that are no kernels, by the words in their own name or in their layer's.
_OTHER_NAMES = re.compile(r"bias|scale|embed|token|(^|_)(cls|pos|positions?|positional|wpe)(_|$)")
_OTHER_LAYERS = re.compile(r"embed|norm|^w[pt]e$")


@dataclasses.dataclass(frozen=True)
class OptimizerPlan:
    """The settings that shape an optimiser. Its rate and its decay may be traced.

    Attributes:
      given: a user's own, in place of all else.
      decay_matrices: for a user's model, whose kernels may have any name: decay each matrix that
        is no bias, embedding, token or table of positions.
      decay: `kernels`, or `all` parameters.
    """

    steps: int
    name: str = "adamw"
    schedule: str = "cosine"
    warmup_steps: int = 0
    clip_norm: float = 0.0
    b1: float = 0.9
    b2: float = 0.999
    epsilon: float = 1e-8
    given: optax.GradientTransformation | None = None
    decay_matrices: bool = False
    decay: str = "kernels"

    def learning_rate(self, peak: ArrayLike) -> optax.Schedule:
        """A linear warm-up, then a constant or a cosine that reaches 0 at the last step."""
        shape = optax.warmup_cosine_decay_schedule(
            init_value=1 / (self.warmup_steps + 1),
            peak_value=1.0,
            warmup_steps=self.warmup_steps,
            decay_steps=max(self.steps, self.warmup_steps + 1),
            end_value=0.0 if self.schedule == "cosine" else 1.0,
        )
        return lambda step: peak * shape(step)

    def build(self, peak: ArrayLike, weight_decay: ArrayLike) -> optax.GradientTransformation:
        """AdamW, or SGD with Nesterov momentum `b1`."""
        if self.given is not None:
            return self.given
        rate = self.learning_rate(peak)
        clip = optax.clip_by_global_norm(self.clip_norm) if self.clip_norm else optax.identity()
        if self.name == "adamw":
            adamw = optax.adamw(
                rate, self.b1, self.b2, self.epsilon, weight_decay=weight_decay, mask=self._decays
            )
            return optax.chain(clip, adamw)
        decay = optax.add_decayed_weights(weight_decay, self._decays)
        return optax.chain(clip, decay, optax.sgd(rate, self.b1, nesterov=True))

    def _decays(self, params: PyTree) -> PyTree:
        def decays(path: Any, x: jax.Array) -> bool:
            layer, name = ["", *(str(part.key).lower() for part in path)][-2:]
            if self.decay == "all" or name == "kernel":
                return True
            # A token, or a table of positions, often has a leading axis for the batch.
            added_to_batch = x.ndim > 2 and x.shape[0] == 1 and name != "weight"
            other = added_to_batch or _OTHER_NAMES.search(name) or _OTHER_LAYERS.search(layer)
            return self.decay_matrices and x.ndim > 1 and not other

        return jax.tree.map_with_path(decays, params)


def training_weights(params: PyTree, opt_state: PyTree) -> PyTree:
    """Where the gradient is taken. Only for a schedule-free optimiser is that not at `params`.

    Such an optimiser steps at `y = b1·x + (1 − b1)·z`, and its result is the average `x`. A run
    holds `x`, so that its scores, its checkpoints and its measured ED all use it.
    """
    return _map_schedule_free(lambda x, z, b1: b1 * x + (1 - b1) * z, params, opt_state)


def evaluation_weights(params: PyTree, opt_state: PyTree) -> PyTree:
    """Undoes `training_weights`."""
    return _map_schedule_free(lambda y, z, b1: (y - (1 - b1) * z) / b1, params, opt_state)


def _map_schedule_free(f: Callable[..., jax.Array], params: PyTree, opt_state: PyTree) -> PyTree:
    """Applies `f(weights, z, b1)` to each parameter that a schedule-free optimiser updates."""

    def is_schedule_free(node: Any) -> bool:
        return isinstance(node, optax.contrib.ScheduleFreeState)

    for state in filter(is_schedule_free, jax.tree.leaves(opt_state, is_leaf=is_schedule_free)):

        def convert(weights: jax.Array, z: Any, b1: Any = state.b1) -> jax.Array:
            masked_out = isinstance(z, optax.MaskedNode)
            return weights if masked_out else f(weights, z, b1).astype(weights.dtype)

        params = jax.tree.map(convert, params, state.z)
    return params
