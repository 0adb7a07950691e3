"""A small convolutional network, for sequences and for images."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


class CNN(nn.Module):
    """`depth` ReLU convolutions with stride 2, of size 5 and then 3, and a float32 head.

    It takes rows `[n, length]`, sequences `[n, length, channels]`, or images. Each convolution is
    a dense layer on windows, as XLA's own is slow inside a loop on a CPU.
    """

    num_classes: int
    width: int = 24
    depth: int = 3
    dropout: float = 0.0
    remat: bool = False
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        dense = nn.remat(nn.Dense) if self.remat else nn.Dense
        x = x[..., None] if x.ndim == 2 else x
        for i in range(self.depth):
            layer = dense(self.width, dtype=self.dtype, name=f"convolution_{i}")
            x = nn.relu(layer(windows(x, 3 if i else 5)))
        x = nn.Dropout(self.dropout, deterministic=not train)(x.reshape(len(x), -1))
        return nn.Dense(self.num_classes, dtype=jnp.float32, name="head")(x)


def windows(x: jax.Array, size: int) -> jax.Array:
    """The zero-padded window around every second position, laid along the channels."""
    sides = x.shape[1:-1]
    x = jnp.pad(x, [(0, 0), *[(size // 2, size // 2)] * len(sides), (0, 0)])
    shifts = ([slice(start, start + side, 2) for start in range(size)] for side in sides)
    return jnp.concatenate([x[:, *shift] for shift in itertools.product(*shifts)], axis=-1)
