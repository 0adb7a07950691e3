"""Optimisers and learning-rate schedules."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import optax
import optax.contrib
from jax.typing import ArrayLike

from ed_jax.core.numerics import PyTree

# These words, in a matrix's own name or in its layer's, show that it is not a kernel.
_NON_KERNEL_NAMES = re.compile(
    r"bias|scale|embed|token|(^|_)(cls|pos|positions?|positional|wpe)(_|$)"
)
_NON_KERNEL_LAYERS = re.compile(r"embed|norm|^w[pt]e$")


@dataclasses.dataclass(frozen=True)
class OptimizerPlan:
    """The settings that shape an optimiser. Its rate and its weight decay may be traced.

    Most fields are the config's `optimizer.*` keys.

    Attributes:
      steps: the number of updates in the whole run.
      given: a user's own optimiser, which takes the place of all the other fields.
      decay_matrices: whether to decay each matrix that is not a bias, an embedding, a token or a
        table of positions. It is for a user's model, whose kernels may have any name.
      decay: whether weight decay applies to `kernels` only, or to `all` parameters.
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
        """Returns a linear warm-up, then a constant or a cosine that is 0 at the last step."""
        shape = optax.warmup_cosine_decay_schedule(
            init_value=1 / (self.warmup_steps + 1),
            peak_value=1.0,
            warmup_steps=self.warmup_steps,
            decay_steps=max(self.steps, self.warmup_steps + 1),
            end_value=0.0 if self.schedule == "cosine" else 1.0,
        )
        return lambda step: peak * shape(step)

    def build(self, peak: ArrayLike, weight_decay: ArrayLike) -> optax.GradientTransformation:
        """Returns the user's optimiser, or else AdamW, or SGD with Nesterov momentum `b1`."""
        if self.given is not None:
            return self.given
        rate = self.learning_rate(peak)
        clip = optax.clip_by_global_norm(self.clip_norm) if self.clip_norm else optax.identity()
        if self.name == "adamw":
            adamw = optax.adamw(
                rate,
                self.b1,
                self.b2,
                self.epsilon,
                weight_decay=weight_decay,
                mask=self._decay_mask,
            )
            return optax.chain(clip, adamw)
        decay = optax.add_decayed_weights(weight_decay, self._decay_mask)
        return optax.chain(clip, decay, optax.sgd(rate, self.b1, nesterov=True))

    def _decay_mask(self, params: PyTree) -> PyTree:
        def decays(path: Any, x: jax.Array) -> bool:
            keys = [str(entry.key).lower() for entry in path]
            name = keys[-1]
            layer = keys[-2] if len(keys) > 1 else ""
            if self.decay == "all" or name == "kernel":
                return True
            return self.decay_matrices and _looks_like_kernel(layer, name, x.shape)

        return jax.tree.map_with_path(decays, params)


def _looks_like_kernel(layer: str, name: str, shape: tuple[int, ...]) -> bool:
    if len(shape) < 2 or _NON_KERNEL_NAMES.search(name) or _NON_KERNEL_LAYERS.search(layer):
        return False
    # A token, or a table of positions, often has a leading axis for the batch.
    has_batch_axis = len(shape) > 2 and shape[0] == 1 and name != "weight"
    return not has_batch_axis


def training_weights(params: PyTree, opt_state: PyTree) -> PyTree:
    """Returns the weights at which the gradient is taken, which are usually `params` themselves.

    A schedule-free optimiser takes it at `y = b1·x + (1 − b1)·z`, and its result is the average
    `x`. A run holds `x`, so that its scores, its checkpoints and its measured ED all use it.
    """
    return _map_schedule_free(lambda x, z, b1: b1 * x + (1 - b1) * z, params, opt_state)


def evaluation_weights(params: PyTree, opt_state: PyTree) -> PyTree:
    """Returns the weights that a run holds. It is the inverse of `training_weights`."""
    return _map_schedule_free(lambda y, z, b1: (y - (1 - b1) * z) / b1, params, opt_state)


def _map_schedule_free(f: Callable[..., jax.Array], params: PyTree, opt_state: PyTree) -> PyTree:
    """Applies `f(weights, z, b1)` to each parameter that a schedule-free optimiser updates."""

    def is_schedule_free(node: Any) -> bool:
        return isinstance(node, optax.contrib.ScheduleFreeState)

    def convert(b1: jax.Array, weights: jax.Array, z: Any) -> jax.Array:
        if isinstance(z, optax.MaskedNode):  # The optimiser leaves this parameter to another.
            return weights
        return f(weights, z, b1).astype(weights.dtype)

    for state in jax.tree.leaves(opt_state, is_leaf=is_schedule_free):
        if is_schedule_free(state):
            params = jax.tree.map(functools.partial(convert, state.b1), params, state.z)
    return params
