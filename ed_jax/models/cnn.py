"""A small convolutional network, for sequences and for images."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


class CNN(nn.Module):
    """Has `depth` ReLU convolutions of stride 2. The first kernel has size 5, and the others 3.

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
        if x.ndim == 2:  # A row is a sequence with one channel.
            x = x[..., None]
        for i in range(self.depth):
            layer = dense(self.width, dtype=self.dtype, name=f"convolution_{i}")
            window_size = 5 if i == 0 else 3
            x = nn.relu(layer(windows(x, window_size)))
        x = nn.Dropout(self.dropout, deterministic=not train)(x.reshape(len(x), -1))
        return nn.Dense(self.num_classes, dtype=jnp.float32, name="head")(x)


def windows(x: jax.Array, size: int) -> jax.Array:
    """Lays the zero-padded window around every second position along the channels."""
    sides = x.shape[1:-1]
    spatial_padding = [(size // 2, size // 2)] * len(sides)
    padded = jnp.pad(x, [(0, 0), *spatial_padding, (0, 0)])
    # Each slice picks, along one axis, the same place in every window.
    slices_by_axis = [[slice(start, start + side, 2) for start in range(size)] for side in sides]
    shifted = [padded[:, *slices] for slices in itertools.product(*slices_by_axis)]
    return jnp.concatenate(shifted, axis=-1)
