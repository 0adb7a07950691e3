"""ResNet (He et al. 2016), padded and normalised as in PyTorch."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ed_jax.core.errors import InputError, check_choice
from ed_jax.models import convolution


def _conv(
    parent: "BasicBlock | ResNet", features: int, size: int, stride: int, name: str
) -> nn.Conv:
    """Builds a square convolution, with the `dtype` of the module that calls it.

    `parent.in_loop` says that it runs inside `lax.scan`, where a CPU needs another form to be fast.
    """
    return nn.Conv(
        features,
        kernel_size=(size, size),
        strides=stride,
        padding=size // 2,  # "SAME" would pad one side only at stride 2.
        use_bias=False,
        kernel_init=nn.initializers.variance_scaling(2.0, "fan_out", "normal"),
        dtype=parent.dtype,
        conv_general_dilated=convolution.for_backend(parent.in_loop),
        name=name,
    )


class BasicBlock(nn.Module):
    """A residual block of two 3×3 convolutions, or as a `bottleneck` of 1×1, 3×3 and 1×1."""

    features: int
    stride: int
    momentum: float
    train: bool
    dtype: DTypeLike
    in_loop: bool = False
    bottleneck: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        norm = functools.partial(
            nn.BatchNorm, not self.train, momentum=self.momentum, dtype=self.dtype
        )
        width = self.features
        # Each layer is given by its features, its kernel's size and its stride.
        if self.bottleneck:
            layers = [(width, 1, 1), (width, 3, self.stride), (4 * width, 1, 1)]
        else:
            layers = [(width, 3, self.stride), (width, 3, 1)]
        y = x
        for number, (features, size, stride) in enumerate(layers, 1):
            if number > 1:
                y = nn.relu(y)
            y = _conv(self, features, size, stride, f"conv_{number}")(y)
            y = norm(name=f"norm_{number}")(y)
        if x.shape != y.shape:
            x = _conv(self, y.shape[-1], 1, self.stride, "shortcut_conv")(x)
            x = norm(name="shortcut_norm")(x)
        return nn.relu(x + y)


class ResNet(nn.Module):
    """Classifies images `[n, height, width, channels]`. The defaults are the CIFAR ResNet-18.

    Attributes:
      stages: the number of blocks in each stage.
      width: the channels of the first stage; each later one doubles them.
      stem: `cifar` is a 3×3 convolution; `imagenet` is a 7×7 at stride 2, and a max-pool.
      momentum: the share of BatchNorm's stored statistics that a training pass keeps.
      remat: recompute each block in the backward pass, to save memory.
      dtype: the type to compute in. Parameters, statistics and logits are always float32.
      in_loop: whether it is trained inside `lax.scan`. See `convolution`.
      bottleneck: use the blocks of ResNet-50, whose outputs are four times as wide.
    """

    num_classes: int
    stages: tuple[int, ...] = (2, 2, 2, 2)
    width: int = 64
    stem: str = "cifar"
    momentum: float = 0.9
    dropout: float = 0.0
    remat: bool = False
    dtype: DTypeLike = jnp.float32
    in_loop: bool = False
    bottleneck: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        check_choice("model.stem", self.stem, ("cifar", "imagenet"))
        if x.ndim != 4:
            raise InputError(
                f"A ResNet takes images [n, height, width, channels], but each input has shape "
                f"{list(x.shape[1:])}; reshape the data, or use model.name=mlp."
            )
        size, stride = (7, 2) if self.stem == "imagenet" else (3, 1)
        x = _conv(self, self.width, size, stride, "stem_conv")(x)
        x = nn.BatchNorm(not train, momentum=self.momentum, dtype=self.dtype, name="stem_norm")(x)
        x = nn.relu(x)
        if self.stem == "imagenet":
            x = nn.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))

        block = nn.remat(BasicBlock) if self.remat else BasicBlock
        for stage, num_blocks in enumerate(self.stages):
            for i in range(num_blocks):
                x = block(
                    features=self.width * 2**stage,
                    stride=2 if stage > 0 and i == 0 else 1,
                    momentum=self.momentum,
                    train=train,
                    dtype=self.dtype,
                    in_loop=self.in_loop,
                    bottleneck=self.bottleneck,
                    name=f"stage_{stage}_block_{i}",
                )(x)
        x = x.mean(axis=(1, 2), dtype=jnp.float32)
        x = nn.Dropout(self.dropout, deterministic=not train)(x)
        return nn.Dense(self.num_classes, name="head")(x)
