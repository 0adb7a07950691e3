"""Optimisers and learning-rate schedules."""

import dataclasses
from typing import Any

import jax
import optax
from jax.typing import ArrayLike

from ed_jax.core.numerics import PyTree


@dataclasses.dataclass(frozen=True)
class OptimizerPlan:
    """The settings that shape an optimiser. Its rate and its decay may be traced.

    Attributes:
      given: a user's own, in place of all else.
      decay_matrices: for a model whose names are unknown: decay all but vectors and embeddings.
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
            matrix = x.ndim > 1 and "embed" not in jax.tree_util.keystr(path[-2:]).lower()
            kernel = path[-1].key == "kernel" or (self.decay_matrices and matrix)
            return kernel or self.decay == "all"

        return jax.tree.map_with_path(decays, params)
