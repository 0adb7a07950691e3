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
    # "SAME" would pad one side only at stride 2.
    init = nn.initializers.variance_scaling(2.0, "fan_out", "normal")
    conv = functools.partial(nn.Conv, use_bias=False, kernel_init=init, dtype=parent.dtype)
    general = convolution.for_scan() if parent.in_loop else None
    return conv(features, (size, size), stride, size // 2, name=name, conv_general_dilated=general)


class BasicBlock(nn.Module):
    """Two 3×3 convolutions and a shortcut; or as a bottleneck, one between two of 1×1."""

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
        width, y = self.features, x
        layers = [(width, 3, self.stride), (width, 3, 1)]
        if self.bottleneck:
            layers = [(width, 1, 1), (width, 3, self.stride), (4 * width, 1, 1)]
        for i, layer in enumerate(layers, 1):
            y = _conv(self, *layer, f"conv_{i}")(nn.relu(y) if i > 1 else y)
            y = norm(name=f"norm_{i}")(y)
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
      dtype: of the computation. Parameters, statistics and logits are always float32.
      in_loop: use `convolution.for_scan`.
      bottleneck: the blocks of ResNet-50, whose outputs are four times as wide.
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
        for stage, count in enumerate(self.stages):
            for i in range(count):
                stride = 2 if stage > 0 and i == 0 else 1
                name = f"stage_{stage}_block_{i}"
                options = self.momentum, train, self.dtype, self.in_loop, self.bottleneck
                x = block(self.width << stage, stride, *options, name=name)(x)
        x = x.mean(axis=(1, 2), dtype=jnp.float32)
        x = nn.Dropout(self.dropout, deterministic=not train)(x)
        return nn.Dense(self.num_classes, name="head")(x)
