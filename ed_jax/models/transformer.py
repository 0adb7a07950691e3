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

    Attributes:
      equation: read `(a, b)` as the four tokens `a ∘ b =`, with embeddings of unit variance times
        √width, and with dropout on them and on the attention's weights too. Without weight
        decay, the dropout on the attention's weights is what makes it grok.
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
    equation: bool = False

    def __call__(self, ids: jax.Array, train: bool = False) -> jax.Array:
        return self.classify(self.embed(ids), train)

    @nn.compact
    def embed(self, ids: jax.Array) -> jax.Array:
        """Maps token ids to the space where paths are drawn."""
        if ids.ndim != 2 or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise InputError(
                f"model.name=transformer takes token ids [n, length], not {ids.dtype}"
                f"{list(ids.shape[1:])}; use data.name=modular_division, or another model."
            )
        # As a kernel, the table is subject to weight decay.
        init = nn.initializers.normal(1) if self.equation else nn.linear.default_kernel_init
        table = nn.Dense(self.width, use_bias=False, kernel_init=init, name="token_embedding")
        return table(jax.nn.one_hot(ids, self.vocab_size))

    @nn.compact
    def classify(self, x: jax.Array, train: bool = False) -> jax.Array:
        """Returns the logits of embedded tokens."""
        if self.width % self.num_heads:
            raise InputError(
                f"model.width={self.width} must be a multiple of model.num_heads={self.num_heads}."
            )
        init = nn.initializers.normal(1 if self.equation else self.width**-0.5)
        if self.equation:  # A learnt symbol follows each token: "∘" after a, and "=" after b.
            signs = jnp.broadcast_to(self.param("signs", init, x.shape[1:]), x.shape)
            interleaved = jnp.stack([x, signs], axis=2).reshape(len(x), -1, self.width)
            x = self.width**0.5 * interleaved
        positions = self.param("position_embedding", init, (1, *x.shape[1:]))
        x = (x + positions).astype(self.dtype)
        if self.equation:
            x = nn.Dropout(self.dropout, deterministic=not train)(x)
        block = nn.remat(EncoderBlock) if self.remat else EncoderBlock
        mlp_dim = round(self.mlp_ratio * self.width)
        for i in range(self.depth):
            x = block(
                num_heads=self.num_heads,
                mlp_dim=mlp_dim,
                dropout=self.dropout,
                train=train,
                dtype=self.dtype,
                causal=True,
                attention=self.attention,
                # The plain form keeps every position, as its stored runs' dropout depends on that.
                only_last=self.equation and i == self.depth - 1,
                attention_dropout=self.dropout if self.equation else 0.0,
                name=f"block_{i}",
            )(x)
        x = nn.LayerNorm(dtype=jnp.float32, name="final_norm")(x[:, -1])
        return nn.Dense(self.num_classes, name="head")(x)
