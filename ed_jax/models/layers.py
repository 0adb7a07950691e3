"""The layers that the transformers share: activations, patches and the encoder block."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ed_jax.models.attention import attend

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(nn.gelu, approximate=False),
    "gelu_tanh": nn.gelu,
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "relu": nn.relu,
}


def unit_length(x: jax.Array) -> jax.Array:
    """Divides each row by its Euclidean norm."""
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def patches(images: jax.Array, size: int) -> jax.Array:
    """Cuts `[n, height, width, channels]` into rows `[n · patches, size · size · channels]`."""
    batch = len(images)
    rows = images.shape[1] // size
    columns = images.shape[2] // size
    grid = images.reshape(batch, rows, size, columns, -1).swapaxes(2, 3)
    return grid.reshape(batch * rows * columns, -1)


class EncoderBlock(nn.Module):
    """Applies self-attention and an MLP. Each follows a LayerNorm, inside a residual branch.

    With `only_last`, it computes and returns the last position alone. With `layer_scale`, each
    branch is multiplied by a learned vector, as in DINOv2.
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
    layer_scale: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch, length, width = x.shape
        dense = functools.partial(
            nn.Dense, dtype=self.dtype, kernel_init=nn.initializers.xavier_uniform()
        )
        norm = functools.partial(nn.LayerNorm, self.epsilon, self.dtype)
        dropout = nn.Dropout(self.dropout, deterministic=not self.train)

        def project_to_heads(rows: jax.Array, name: str) -> jax.Array:
            projected = dense(width, name=name)(rows)
            return projected.reshape(batch, -1, self.num_heads, width // self.num_heads)

        # Dense layers see tokens as rows of one matrix, which XLA's CPU backend runs faster.
        x = x.reshape(-1, width)

        normalized = norm(name="attention_norm")(x)
        query_rows = normalized
        if self.only_last:
            last_positions = slice(length - 1, None, length)
            x = x[last_positions]
            query_rows = normalized[last_positions]
        query = project_to_heads(query_rows, "query")
        key = project_to_heads(normalized, "key")
        value = project_to_heads(normalized, "value")
        y = self._attend(query, key, value).reshape(x.shape)
        y = dense(width, name="attention_out")(y)
        x = x + dropout(self._scaled(y, "attention_scale"))

        y = norm(name="mlp_norm")(x)
        y = dense(self.mlp_dim, name="mlp_in")(y)
        y = dropout(ACTIVATIONS[self.activation](y))
        y = dense(width, name="mlp_out")(y)
        x = x + dropout(self._scaled(y, "mlp_scale"))
        return x.reshape(batch, -1, width)

    @nn.nowrap
    def _scaled(self, branch: jax.Array, name: str) -> jax.Array:
        if not self.layer_scale:
            return branch
        scale = self.param(name, nn.initializers.ones, branch.shape[-1:])
        return branch * jnp.broadcast_to(scale.astype(branch.dtype), branch.shape)

    @nn.nowrap
    def _attend(self, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        causal = self.causal and not self.only_last  # The last position sees all.
        if self.train and self.attention_dropout:
            return nn.dot_product_attention(
                query,
                key,
                value,
                mask=nn.make_causal_mask(key[..., 0, 0]) if causal else None,
                dropout_rng=self.make_rng("dropout"),
                dropout_rate=self.attention_dropout,
                broadcast_dropout=False,
            )
        return attend(query, key, value, self.attention, is_causal=causal)
