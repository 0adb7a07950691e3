"""BERT (Devlin et al. 2019) and its relatives, with an attention mask that can be interpolated."""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ed_jax.models.attention import attend, fuses
from ed_jax.models.layers import ACTIVATIONS, unit_length

_INIT = nn.initializers.normal(0.02)
_POOLER_ACTIVATIONS = {"tanh": jnp.tanh, "relu": nn.relu}


class Embedded(NamedTuple):
    """Sentences in the space where paths are drawn.

    A position draws attention in proportion to its weight. So between two sentences the longer
    one's tail fades out continuously, and what is padding in both has no effect.
    """

    vectors: jax.Array  # [n, length, width]: word, segment and position, before LayerNorm.
    weights: jax.Array  # [n, length]: 1 for a token and 0 for padding.


def _log_weights(points: Embedded) -> jax.Array:
    """Returns 0 for a token, and for padding a number so low that it loses any comparison."""
    weights = jax.lax.stop_gradient(points.weights)
    return jnp.maximum(jnp.log(weights), -1e9)  # Far below that, cuDNN gives NaN.


class BertBlock(nn.Module):
    """Applies self-attention and an MLP. Each is added to its input, and then normalised.

    With `first_only`, it computes and returns the first position alone.
    """

    num_heads: int
    mlp_dim: int
    dropout: float
    train: bool
    dtype: DTypeLike
    activation: str
    epsilon: float
    first_only: bool
    attention: str = "xla"

    @nn.compact
    def __call__(self, x: jax.Array, bias: jax.Array) -> jax.Array:
        batch, _, width = x.shape
        dense = functools.partial(nn.Dense, dtype=self.dtype, kernel_init=_INIT)
        norm = functools.partial(nn.LayerNorm, self.epsilon, self.dtype)
        dropout = nn.Dropout(self.dropout, deterministic=not self.train)

        def project_to_heads(rows: jax.Array, name: str) -> jax.Array:
            projected = dense(width, name=name)(rows)
            return projected.reshape(batch, -1, self.num_heads, width // self.num_heads)

        all_tokens = x.reshape(-1, width)
        x = x[:, 0] if self.first_only else all_tokens
        query = project_to_heads(x, "query")
        key = project_to_heads(all_tokens, "key")
        value = project_to_heads(all_tokens, "value")
        y = self._attend(query, key, value, bias, dropout).reshape(x.shape)
        x = norm(name="attention_norm")(x + dropout(dense(width, name="attention_out")(y)))

        y = ACTIVATIONS[self.activation](dense(self.mlp_dim, name="mlp_in")(x))
        x = norm(name="mlp_norm")(x + dropout(dense(width, name="mlp_out")(y)))
        return x.reshape(batch, -1, width)

    @nn.nowrap
    def _attend(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        bias: jax.Array,
        dropout: nn.Dropout,
    ) -> jax.Array:
        """Computes attention, with `bias` added to the scores and dropout on the weights."""
        batch, length, _, head_width = query.shape
        drops_weights = self.train and self.dropout
        # The fused kernel drops no weights out, and takes a bias only at an even length.
        if fuses(self.attention, query) and not drops_weights and length % 2 == 0:
            square_bias = jnp.broadcast_to(bias, (batch, 1, length, length)).astype(query.dtype)
            return attend(query, key, value, self.attention, bias=square_bias)
        scores = jnp.einsum("bqhd,bkhd->bhqk", query * head_width**-0.5, key)
        weights = nn.softmax(scores.astype(jnp.float32) + bias)
        weights = dropout(weights).astype(value.dtype)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, value)


class Bert(nn.Module):
    """Classifies texts. The defaults are BERT-base.

    Its input is `[n, 3, length]`, with rows of token ids, segments and the mask.
    Its two halves are the methods `embed` and `classify`.

    Attributes:
      max_length: the number of rows in the table of positions.
      num_segments: the number of rows in the table of segments. DistilBERT has none.
      pad_token: the id that stands at the masked positions.
      positions_follow_padding: count positions from `pad_token + 1`, as RoBERTa does.
      pooling: how the tokens become one vector. `tanh` and `relu` pass the first token through a
        dense layer, the pooler, and that activation. `first`, `mean` and `max` have no weights.
      pooler_in_head: whether the pooler is a part of the classifier, and not of the backbone.
      normalize: scale the pooled vector to unit length.
    """

    num_classes: int
    vocab_size: int = 30_522
    max_length: int = 512
    num_segments: int = 2
    width: int = 768
    depth: int = 12
    num_heads: int = 12
    mlp_dim: int = 3072
    activation: str = "gelu"
    epsilon: float = 1e-12
    dropout: float = 0.0
    remat: bool = False
    dtype: DTypeLike = jnp.float32
    attention: str = "xla"
    pad_token: int = 0
    positions_follow_padding: bool = False
    pooling: str = "tanh"
    pooler_in_head: bool = False
    normalize: bool = False

    @property
    def longest_text(self) -> int:
        """The most tokens that it takes."""
        first_position = self.pad_token + 1 if self.positions_follow_padding else 0
        return self.max_length - first_position

    def __call__(self, tokens: jax.Array, train: bool = False) -> jax.Array:
        return self.classify(self.embed(tokens), train)

    @nn.compact
    def embed(self, tokens: jax.Array) -> Embedded:
        """Maps ids, segments and a mask, `[n, 3, length]`, to the space where paths are drawn."""
        ids, segments, mask = tokens[:, 0], tokens[:, 1], tokens[:, 2]
        table = functools.partial(nn.Embed, features=self.width, embedding_init=_INIT)
        positions = jnp.arange(ids.shape[1])[None]
        if self.positions_follow_padding:
            ids = jnp.where(mask, ids, self.pad_token)
            is_word = ids != self.pad_token
            positions = self.pad_token + is_word * jnp.cumsum(is_word, axis=1)
        vectors = table(self.vocab_size, name="word_embedding")(ids)
        if self.num_segments:
            vectors += table(self.num_segments, name="segment_embedding")(segments)
        vectors += table(self.max_length, name="position_embedding")(positions)
        return Embedded(vectors, mask.astype(jnp.float32))

    @nn.compact
    def encode(self, points: Embedded, train: bool = False, first_only: bool = False) -> jax.Array:
        """Returns the last hidden states, or with `first_only` that of the first token alone."""
        bias = _log_weights(points)[:, None, None]
        x = nn.LayerNorm(self.epsilon, self.dtype, name="embedding_norm")(points.vectors)
        x = nn.Dropout(self.dropout, deterministic=not train, name="embedding_dropout")(x)
        block = nn.remat(BertBlock) if self.remat else BertBlock
        for i in range(self.depth):
            x = block(
                num_heads=self.num_heads,
                mlp_dim=self.mlp_dim,
                dropout=self.dropout,
                train=train,
                dtype=self.dtype,
                activation=self.activation,
                epsilon=self.epsilon,
                first_only=first_only and i == self.depth - 1,
                attention=self.attention,
                name=f"block_{i}",
            )(x, bias)
        return x

    @nn.compact
    def pool(self, points: Embedded, train: bool = False) -> jax.Array:
        """Returns one vector of features for each text, as `pooling` and `normalize` say."""
        first_only = self.pooling not in ("mean", "max")
        states = self.encode(points, train, first_only).astype(jnp.float32)
        if self.pooling == "mean":
            weights = jax.lax.stop_gradient(points.weights)[..., None]
            x = (weights * states).sum(axis=1) / weights.sum(axis=1)
        elif self.pooling == "max":
            x = (states + _log_weights(points)[..., None]).max(axis=1)
        else:
            x = states[:, 0]
        if self.pooling in _POOLER_ACTIVATIONS:
            x = nn.Dense(self.width, kernel_init=_INIT, name="pooler")(x)
            x = _POOLER_ACTIVATIONS[self.pooling](x)
        return unit_length(x) if self.normalize else x

    @nn.compact
    def classify(self, points: Embedded, train: bool = False) -> jax.Array:
        """Returns the logits of embedded texts."""
        x = self.pool(points, train)
        x = nn.Dropout(self.dropout, deterministic=not train, name="head_dropout")(x)
        return nn.Dense(self.num_classes, kernel_init=_INIT, name="head")(x)
