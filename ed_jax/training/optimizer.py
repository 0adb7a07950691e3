"""Optimisers and learning-rate schedules."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
import optax.contrib
from jax.typing import ArrayLike

from ed_jax import models
from ed_jax.core.errors import InputError
from ed_jax.core.numerics import PyTree

# These words, in a matrix's own name or in its layer's, show that it is not a kernel.
_NON_KERNEL_NAMES = re.compile(
    r"bias|scale|embed|token|(^|_)(cls|pos|positions?|positional|wpe)(_|$)"
)
_NON_KERNEL_LAYERS = re.compile(r"embed|norm|^w[pt]e$")
# The built-in models' layers above their blocks. Any other layer outside a block lies below them.
_TOP_LAYERS = ("head", "pooler", "pre_logits", "projection", "final_norm")
# Muon is for hidden layers, and not for the first or the last.
_OUTER_LAYERS = ("head", "patch_embedding", "stem_conv")
_ADAM_UPDATE_SIZE = 0.2  # Muon's updates get this root mean square, so that Adam's rates suit it.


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
      blocks: the names of the model's blocks, from its input on, for `layer_decay`.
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
    layer_decay: float = 1.0
    blocks: tuple[str, ...] = ()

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
        """Returns the user's optimiser, or else the one that the fields describe."""
        if self.given is not None:
            return self.given
        clip = optax.clip_by_global_norm(self.clip_norm) if self.clip_norm else optax.identity()
        update = self._update_rule(self.learning_rate(peak), weight_decay)
        if self.layer_decay == 1:
            return optax.chain(clip, *update)
        return optax.chain(clip, *update, optax.stateless(self._slow_lower_layers))

    def _update_rule(
        self, rate: optax.Schedule, weight_decay: ArrayLike
    ) -> list[optax.GradientTransformation]:
        mask = self._decay_mask
        if self.name == "adamw":
            b1, b2 = self.b1, self.b2
            return [optax.adamw(rate, b1, b2, self.epsilon, weight_decay=weight_decay, mask=mask)]
        if self.name == "sgd":
            decay = optax.add_decayed_weights(weight_decay, mask)
            return [decay, optax.sgd(rate, self.b1, nesterov=True)]
        # Muon's own weight decay has no mask for the parameters that it leaves to Adam. So it gives
        # the direction only, which already points downhill, and the decay and the rate follow.
        muon = optax.contrib.muon(
            learning_rate=1.0,
            adam_b1=self.b1,
            adam_b2=self.b2,
            muon_weight_dimension_numbers=self._muon_axes,
            consistent_rms=_ADAM_UPDATE_SIZE,
        )
        decay = optax.add_decayed_weights(jnp.negative(weight_decay), mask)
        return [muon, decay, optax.scale_by_schedule(rate)]

    def _is_kernel(self, path: Any, x: jax.Array) -> bool:
        keys = [str(entry.key).lower() for entry in path]
        name = keys[-1]
        layer = keys[-2] if len(keys) > 1 else ""
        if name == "kernel":
            return True
        return self.decay_matrices and _looks_like_kernel(layer, name, x.shape)

    def _decay_mask(self, params: PyTree) -> PyTree:
        def decays(path: Any, x: jax.Array) -> bool:
            return self.decay == "all" or self._is_kernel(path, x)

        return jax.tree.map_with_path(decays, params)

    def _muon_axes(self, params: PyTree) -> PyTree:
        """Says how Muon reads each hidden kernel as a matrix. Other parameters get None."""

        def axes(path: Any, x: jax.Array) -> optax.contrib.MuonDimensionNumbers | None:
            if not self._is_kernel(path, x) or path[0].key in _OUTER_LAYERS or x.ndim < 2:
                return None
            output_axis = 0 if path[-1].key == "weight" else x.ndim - 1  # Equinox's is the first.
            input_axes = tuple(axis for axis in range(x.ndim) if axis != output_axis)
            return optax.contrib.MuonDimensionNumbers(input_axes, output_axis)

        return jax.tree.map_with_path(axes, params)

    def _slow_lower_layers(self, updates: PyTree, params: PyTree) -> PyTree:
        """Multiplies each layer's update by `layer_decay`, once for each step below the head."""
        steps_down = dict.fromkeys(_TOP_LAYERS, 0)
        steps_down |= {name: count for count, name in enumerate(reversed(self.blocks), 1)}
        bottom = len(self.blocks) + 1
        return {
            name: optax.tree.scale(self.layer_decay ** steps_down.get(name, bottom), update)
            for name, update in updates.items()
        }


def block_names(model: Any) -> tuple[str, ...]:
    """Names a model's blocks from its input on, for `optimizer.layer_decay`."""
    if isinstance(model, models.FUSABLE):
        return tuple(f"block_{i}" for i in range(model.depth))
    if isinstance(model, models.ResNet):
        stages = enumerate(model.stages)
        return tuple(f"stage_{stage}_block_{i}" for stage, count in stages for i in range(count))
    raise InputError(
        "optimizer.layer_decay needs a built-in transformer or ResNet. Leave it at 1, or pass an "
        "optimizer= that has a learning rate for each layer."
    )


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
