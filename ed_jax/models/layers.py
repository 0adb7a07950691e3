"""What the transformers share."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from jax.typing import DTypeLike

from ed_jax.models.attention import attend

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(nn.gelu, approximate=False),
    "gelu_tanh": nn.gelu,
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "relu": nn.relu,
}


def patches(images: jax.Array, size: int) -> jax.Array:
    """Cuts `[n, height, width, channels]` into rows `[n · patches, size · size · channels]`."""
    batch, rows, columns = len(images), images.shape[1] // size, images.shape[2] // size
    grid = images.reshape(batch, rows, size, columns, -1).swapaxes(2, 3)
    return grid.reshape(batch * rows * columns, -1)


class EncoderBlock(nn.Module):
    """Self-attention and an MLP, each after a LayerNorm and around a residual.

    With `only_last`, it computes and returns the last position alone.
    """

    num_heads: int
    mlp_dim: int
    dropout: float
    train: bool
    dtype: DTypeLike
    activation: str = "gelu_tanh"
    epsilon: float = 1e-6
    causal: bool = False
    attention: str = "xla"
    only_last: bool = False
    attention_dropout: float = 0.0

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch, length, width = x.shape
        dense = functools.partial(
            nn.Dense, dtype=self.dtype, kernel_init=nn.initializers.xavier_uniform()
        )
        norm = functools.partial(nn.LayerNorm, self.epsilon, self.dtype)
        dropout = nn.Dropout(self.dropout, deterministic=not self.train)
        # Dense layers see tokens as rows of one matrix, which XLA's CPU backend runs faster.
        x = x.reshape(-1, width)

        y = norm(name="attention_norm")(x)
        x, asking = (x[length - 1 :: length], y[length - 1 :: length]) if self.only_last else (x, y)
        query, key, value = (
            dense(width, name=name)(z).reshape(batch, -1, self.num_heads, width // self.num_heads)
            for name, z in (("query", asking), ("key", y), ("value", y))
        )
        causal = self.causal and not self.only_last  # The last position sees all.
        if self.train and self.attention_dropout:
            mask = nn.make_causal_mask(key[..., 0, 0]) if causal else None
            options: Any = {"dropout_rate": self.attention_dropout, "broadcast_dropout": False}
            y = nn.dot_product_attention(
                query, key, value, mask=mask, dropout_rng=self.make_rng("dropout"), **options
            )
        else:
            y = attend(query, key, value, self.attention, is_causal=causal)
        y = y.reshape(x.shape)
        x = x + dropout(dense(width, name="attention_out")(y))

        y = norm(name="mlp_norm")(x)
        y = dropout(ACTIVATIONS[self.activation](dense(self.mlp_dim, name="mlp_in")(y)))
        x = x + dropout(dense(width, name="mlp_out")(y))
        return x.reshape(batch, -1, width)
