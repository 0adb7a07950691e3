"""CLIP's two towers (Radford et al. 2021). The defaults are ViT-B/32's."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from ed_jax.core.errors import InputError
from ed_jax.models.layers import EncoderBlock, patches, unit_length

_INIT = nn.initializers.normal(0.02)


def zero_shot_kernel(text_features: jax.Array, logit_scale: ArrayLike) -> jax.Array:
    """Builds a head's kernel `[features, classes]` from `[classes, prompts, features]`."""
    scale = jnp.exp(logit_scale)
    class_features = unit_length(text_features).mean(axis=1)
    return scale * unit_length(class_features).T


class ClipClassifier(nn.Module):
    """CLIP's image encoder, with a linear head on its normalised features."""

    num_classes: int
    image_size: int = 224
    patch_size: int = 32
    width: int = 768
    depth: int = 12
    num_heads: int = 12
    mlp_dim: int = 3072
    feature_dim: int = 512
    activation: str = "quick_gelu"
    epsilon: float = 1e-5
    dropout: float = 0.0
    remat: bool = False
    dtype: DTypeLike = jnp.float32
    attention: str = "xla"

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        return nn.Dense(self.num_classes, name="head")(unit_length(self.features(x, train)))

    @nn.compact
    def features(self, images: jax.Array, train: bool = False) -> jax.Array:
        """Maps images to the space that they share with texts."""
        if images.shape[1:] != (self.image_size, self.image_size, 3):
            raise InputError(
                f"This CLIP takes RGB images of {self.image_size}×{self.image_size}, but each "
                f"input has shape {list(images.shape[1:])}; resize or convert the data."
            )
        embed = nn.Dense(self.width, use_bias=False, dtype=self.dtype, name="patch_embedding")
        x = embed(patches(images, self.patch_size)).reshape(len(images), -1, self.width)
        token = self.param("class_token", _INIT, (1, 1, self.width))
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], axis=1)
        x += self.param("position_embedding", _INIT, (1, *x.shape[1:]))
        x = nn.LayerNorm(self.epsilon, self.dtype, name="first_norm")(x)
        block = nn.remat(EncoderBlock) if self.remat else EncoderBlock
        for i in range(self.depth):
            x = block(
                num_heads=self.num_heads,
                mlp_dim=self.mlp_dim,
                dropout=self.dropout,
                train=train,
                dtype=self.dtype,
                activation=self.activation,
                epsilon=self.epsilon,
                attention=self.attention,
                name=f"block_{i}",
            )(x)
        x = nn.LayerNorm(self.epsilon, jnp.float32, name="final_norm")(x[:, 0])
        return nn.Dense(self.feature_dim, use_bias=False, name="projection")(x)


class ClipText(nn.Module):
    """CLIP's text encoder. It maps token ids `[n, length]` to one feature vector for each text."""

    vocab_size: int = 49_408
    max_length: int = 77
    end_token: int = 49_407
    width: int = 512
    depth: int = 12
    num_heads: int = 8
    mlp_dim: int = 2048
    feature_dim: int = 512
    activation: str = "quick_gelu"
    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        positions = self.param("position_embedding", _INIT, (1, self.max_length, self.width))
        x = nn.Embed(self.vocab_size, self.width, name="word_embedding")(ids)
        x += positions[:, : ids.shape[1]]
        for i in range(self.depth):
            x = EncoderBlock(
                num_heads=self.num_heads,
                mlp_dim=self.mlp_dim,
                dropout=0.0,
                train=False,
                dtype=jnp.float32,
                activation=self.activation,
                epsilon=self.epsilon,
                causal=True,
                name=f"block_{i}",
            )(x)
        end_positions = jnp.argmax(ids == self.end_token, axis=1)
        x = x[jnp.arange(len(x)), end_positions]
        x = nn.LayerNorm(self.epsilon, name="final_norm")(x)
        return nn.Dense(self.feature_dim, use_bias=False, name="projection")(x)
