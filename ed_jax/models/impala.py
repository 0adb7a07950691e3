"""Actor-critic networks. Each maps observations to `(logits [n, actions], values [n])`."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ed_jax.core.errors import InputError
from ed_jax.models import convolution
from ed_jax.models.layers import patches


class Impala(nn.Module):
    """The residual network of Espeholt et al. (2018), shared by the actor and the critic.

    Attributes:
      channels: the channels of each stage. A stage is a convolution, a max-pool and `blocks`
        residual blocks.
      width: the width of the dense layer after the stages.
      patch_size: above 1, patches are first embedded linearly, which makes the rest cheaper.
      in_loop: whether it is trained inside `lax.scan`. See `convolution`.
    """

    num_actions: int
    channels: tuple[int, ...] = (16, 32, 32)
    blocks: int = 2
    width: int = 256
    patch_size: int = 1
    dtype: DTypeLike = jnp.float32
    in_loop: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        size = self.patch_size
        if x.ndim != 4:
            raise InputError("IMPALA takes images, and this game has none; set model.name=mlp.")
        if x.shape[1] % size or x.shape[2] % size:
            raise InputError(f"model.patch_size={size} must divide {x.shape[1]}×{x.shape[2]}.")
        if size > 1:
            embed = nn.Dense(self.channels[0], dtype=self.dtype, name="patch_embedding")
            embedded = nn.relu(embed(patches(x, size)))
            x = embedded.reshape(len(x), x.shape[1] // size, x.shape[2] // size, -1)
        convolve = convolution.for_backend(self.in_loop)
        for stage, channels in enumerate(self.channels):
            conv = functools.partial(
                nn.Conv, channels, (3, 3), dtype=self.dtype, conv_general_dilated=convolve
            )
            x = conv(name=f"stage_{stage}")(x)
            x = nn.max_pool(x, (3, 3), strides=(2, 2), padding="SAME")
            for block in range(self.blocks):
                y = conv(name=f"stage_{stage}_block_{block}_in")(nn.relu(x))
                x += conv(name=f"stage_{stage}_block_{block}_out")(nn.relu(y))
        x = nn.relu(x).reshape(len(x), -1)
        x = nn.relu(nn.Dense(self.width, dtype=self.dtype, name="hidden")(x))
        return _heads(x, x, self.num_actions)


class ActorCriticMLP(nn.Module):
    """Two separate networks of two tanh layers, for observations that are short vectors."""

    num_actions: int
    width: int = 64
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        def trunk(name: str) -> jax.Array:
            y = x.reshape(len(x), -1)
            for i in range(2):
                y = nn.tanh(nn.Dense(self.width, dtype=self.dtype, name=f"{name}_{i}")(y))
            return y

        return _heads(trunk("actor"), trunk("critic"), self.num_actions)


def _heads(actor: jax.Array, critic: jax.Array, num_actions: int) -> tuple[jax.Array, jax.Array]:
    """Returns the logits and the values in float32. The policy starts nearly uniform."""
    small = nn.initializers.variance_scaling(1e-4, "fan_in", "normal")
    logits = nn.Dense(num_actions, dtype=jnp.float32, kernel_init=small, name="policy_head")(actor)
    values = nn.Dense(1, dtype=jnp.float32, name="value_head")(critic)[:, 0]
    return logits, values
