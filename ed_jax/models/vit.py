"""The Vision Transformer (Dosovitskiy et al. 2021), and its plain form (Beyer et al. 2022)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ed_jax.core.errors import InputError, check_choice
from ed_jax.models.layers import EncoderBlock, patches


def sincos_positions(rows: int, columns: int, width: int) -> np.ndarray:
    """Returns fixed position codes `[rows · columns, width]`: sines and cosines of x, then y."""
    frequencies = 10_000.0 ** -np.linspace(0, 1, width // 4)
    y, x = np.divmod(np.arange(rows * columns), columns)
    waves = [wave(np.outer(axis, frequencies)) for axis in (x, y) for wave in (np.sin, np.cos)]
    return np.concatenate(waves, axis=1).astype(np.float32)


class ViT(nn.Module):
    """Classifies images `[n, height, width, channels]`. The defaults are the plain ViT-S/16.

    Attributes:
      pool: classify the `mean` of the tokens, a class `token`, or `both` side by side.
      positions: fixed `sincos` codes, or `learned` ones.
      remat: recompute each block in the backward pass, to save memory.
      dtype: the type to compute in. Parameters and logits are always float32.
      activation: the MLPs' activation, as a key of `layers.ACTIVATIONS`.
      epsilon: what every LayerNorm adds to the variance.
      attention: `xla`, or in bfloat16 `cudnn`, which has no second or forward derivative.
      pre_logits: put a dense layer and tanh before the head.
      layer_scale: multiply each residual branch by a learned vector, as DINOv2 does.
    """

    num_classes: int
    patch_size: int = 16
    width: int = 384
    depth: int = 12
    num_heads: int = 6
    mlp_ratio: float = 4.0
    pool: str = "mean"
    positions: str = "sincos"
    dropout: float = 0.0
    remat: bool = False
    dtype: DTypeLike = jnp.float32
    activation: str = "gelu_tanh"
    epsilon: float = 1e-6
    attention: str = "xla"
    pre_logits: bool = False
    layer_scale: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = self._tokens(x, train)
        block = nn.remat(EncoderBlock) if self.remat else EncoderBlock
        mlp_dim = round(self.mlp_ratio * self.width)
        for i in range(self.depth):
            x = block(
                num_heads=self.num_heads,
                mlp_dim=mlp_dim,
                dropout=self.dropout,
                train=train,
                dtype=self.dtype,
                activation=self.activation,
                epsilon=self.epsilon,
                attention=self.attention,
                layer_scale=self.layer_scale,
                name=f"block_{i}",
            )(x)
        x = nn.LayerNorm(self.epsilon, jnp.float32, name="final_norm")(x)
        x = self._pooled(x)
        if self.pre_logits:
            x = jnp.tanh(nn.Dense(self.width, name="pre_logits")(x))
        return nn.Dense(self.num_classes, kernel_init=nn.initializers.zeros, name="head")(x)

    def _pooled(self, tokens: jax.Array) -> jax.Array:
        if self.pool == "mean":
            return tokens.mean(axis=1)
        if self.pool == "token":
            return tokens[:, 0]
        return jnp.concatenate([tokens[:, 0], tokens[:, 1:].mean(axis=1)], axis=1)

    def _tokens(self, x: jax.Array, train: bool) -> jax.Array:
        """Embeds the images' patches, and adds their positions and any class token."""
        self._check(x.shape)
        batch = len(x)
        size = self.patch_size
        rows = x.shape[1] // size
        columns = x.shape[2] // size
        x = nn.Dense(self.width, dtype=self.dtype, name="patch_embedding")(patches(x, size))
        x = x.reshape(batch, rows * columns, self.width)

        if self.positions == "sincos":
            x += sincos_positions(rows, columns, self.width)[None].astype(x.dtype)
        if self.pool != "mean":
            token = self.param("class_token", nn.initializers.zeros, (1, 1, self.width))
            x = jnp.concatenate([jnp.tile(token.astype(x.dtype), (batch, 1, 1)), x], axis=1)
        if self.positions == "learned":
            init = nn.initializers.normal(self.width**-0.5)
            x += self.param("position_embedding", init, (1, *x.shape[1:])).astype(x.dtype)
        return nn.Dropout(self.dropout, deterministic=not train)(x)

    def _check(self, shape: tuple[int, ...]) -> None:
        check_choice("model.pool", self.pool, ("mean", "token", "both"))
        check_choice("model.positions", self.positions, ("sincos", "learned"))
        if len(shape) != 4:
            raise InputError(
                f"A ViT takes images [n, height, width, channels], but each input has shape "
                f"{list(shape[1:])}; reshape the data, or use model.name=mlp."
            )
        if shape[1] % self.patch_size or shape[2] % self.patch_size:
            raise InputError(
                f"model.patch_size={self.patch_size} does not divide images of "
                f"{shape[1]}×{shape[2]}; change it, or data.image_size."
            )
        fits_heads = self.width % self.num_heads == 0
        fits_positions = self.positions != "sincos" or self.width % 4 == 0
        if not (fits_heads and fits_positions):
            raise InputError(
                f"model.width={self.width} must be a multiple of model.num_heads="
                f"{self.num_heads}, and of 4 for sincos positions."
            )
