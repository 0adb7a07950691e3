"""A small transformer for short sequences of symbols, as in grokking (Power et al. 2022)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ed_jax.core.errors import InputError
from ed_jax.models.layers import EncoderBlock


class Transformer(nn.Module):
    """Classifies token ids `[n, length]` by the last position's state.

    Its two halves are the methods `embed` and `classify`.
    """

    num_classes: int
    vocab_size: int
    width: int = 128
    depth: int = 2
    num_heads: int = 4
    mlp_ratio: float = 4.0
    dropout: float = 0.0
    remat: bool = False
    dtype: DTypeLike = jnp.float32
    attention: str = "xla"

    def __call__(self, ids: jax.Array, train: bool = False) -> jax.Array:
        return self.classify(self.embed(ids), train)

    @nn.compact
    def embed(self, ids: jax.Array) -> jax.Array:
        """From token ids to where paths are drawn."""
        if ids.ndim != 2 or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise InputError(
                f"model.name=transformer takes token ids [n, length], not {ids.dtype}"
                f"{list(ids.shape[1:])}; use data.name=modular_division, or another model."
            )
        # As a kernel, the table is subject to weight decay.
        table = nn.Dense(self.width, use_bias=False, name="token_embedding")
        return table(jax.nn.one_hot(ids, self.vocab_size))

    @nn.compact
    def classify(self, x: jax.Array, train: bool = False) -> jax.Array:
        """The logits."""
        if self.width % self.num_heads:
            raise InputError(
                f"model.width={self.width} must be a multiple of model.num_heads={self.num_heads}."
            )
        init = nn.initializers.normal(self.width**-0.5)
        x = (x + self.param("position_embedding", init, (1, *x.shape[1:]))).astype(self.dtype)
        block = nn.remat(EncoderBlock) if self.remat else EncoderBlock
        mlp_dim = round(self.mlp_ratio * self.width)
        for i in range(self.depth):
            fields = self.num_heads, mlp_dim, self.dropout, train, self.dtype
            x = block(*fields, causal=True, attention=self.attention, name=f"block_{i}")(x)
        x = nn.LayerNorm(dtype=jnp.float32, name="final_norm")(x[:, -1])
        return nn.Dense(self.num_classes, name="head")(x)
