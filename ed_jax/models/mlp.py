"""A multilayer perceptron."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


class MLP(nn.Module):
    """`depth` hidden ReLU layers on the flattened input, and a float32 head."""

    num_classes: int
    width: int = 256
    depth: int = 2
    dropout: float = 0.0
    remat: bool = False
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        dense = nn.remat(nn.Dense) if self.remat else nn.Dense
        x = x.reshape(len(x), -1)
        for i in range(self.depth):
            x = nn.relu(dense(self.width, dtype=self.dtype, name=f"hidden_{i}")(x))
            x = nn.Dropout(self.dropout, deterministic=not train)(x)
        return nn.Dense(self.num_classes, dtype=jnp.float32, name="head")(x)
