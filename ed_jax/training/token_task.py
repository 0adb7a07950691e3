"""Classification of token ids, with paths drawn between their embeddings."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from ed_jax.core.paths import PyTree
from ed_jax.training.task import Variables


@dataclasses.dataclass(frozen=True)
class TokenTask:
    """A `Task` for a model with the methods `embed` and `classify`."""

    model: nn.Module
    num_classes: int

    def init(self, key: jax.Array, inputs: jax.Array) -> Variables:
        return {"batch_stats": {}, **self.model.init(key, inputs)}

    def prepare(self, inputs: jax.Array, key: jax.Array | None = None) -> jax.Array:
        return inputs

    def embed(self, variables: Variables, inputs: jax.Array) -> Any:
        return self.model.apply(variables, inputs, method="embed")

    def predict(self, variables: Variables, points: PyTree) -> jax.Array:
        return jnp.asarray(self.model.apply(variables, points, method="classify"))

    def predict_training(
        self, variables: Variables, points: PyTree, key: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        logits = self.model.apply(variables, points, True, method="classify", rngs={"dropout": key})
        return jnp.asarray(logits), {}

    def in_float32(self) -> "TokenTask":
        return dataclasses.replace(self, model=self.model.clone(dtype=jnp.dtype("float32")))
