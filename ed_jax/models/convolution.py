"""Convolutions whose gradients stay fast on a CPU, where XLA's own has two cliffs.

JAX writes the gradients as convolutions over permuted axes. XLA's CPU backend rearranges those
for its fast kernel only outside loops, and inside one they run about ten times slower. And on a
map that is smaller than the kernel, they run some fifty times slower anywhere.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

Padding = tuple[tuple[int, int], ...]  # How much is added before and after each spatial axis.
_SMALL_MAP = 4  # Up to this side, one matrix product is at least as fast as a convolution.
_convolve = functools.partial(
    jax.lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC")
)


def for_backend(in_loop: bool) -> Callable[..., jax.Array] | None:
    """Returns the `conv_general_dilated` for a plain 2D `nn.Conv`, or None for Flax's default.

    On a CPU, the one for use `in_loop` allows no forward-mode derivative.
    """
    return functools.partial(_on_cpu, in_loop) if jax.default_backend() == "cpu" else None


def _on_cpu(
    in_loop: bool,
    x: jax.Array,
    kernel: jax.Array,
    strides: Sequence[int],
    padding: Any,
    **unused: Any,
) -> jax.Array:
    if isinstance(padding, str):
        padding = jax.lax.padtype_to_pads(x.shape[1:3], kernel.shape[:2], strides, padding)
    steps, sides = tuple(strides), tuple(map(tuple, padding))
    if min(x.shape[1:3]) <= _SMALL_MAP:
        return _as_matrix_product(x, kernel, steps, sides)
    return _conv(x, kernel, steps, sides) if in_loop else _convolve(x, kernel, steps, sides)


def _as_matrix_product(
    x: jax.Array, kernel: jax.Array, strides: tuple[int, ...], padding: Padding
) -> jax.Array:
    """Lays each window along the channels. On large maps that is slower than a convolution."""
    padded = jnp.pad(x, [(0, 0), *padding, (0, 0)])
    shifts = [
        [slice(start, start + side - size + 1, stride) for start in range(size)]
        for side, size, stride in zip(padded.shape[1:3], kernel.shape[:2], strides, strict=True)
    ]
    windows = [padded[:, rows, columns] for rows, columns in itertools.product(*shifts)]
    return jnp.concatenate(windows, axis=-1) @ kernel.reshape(-1, kernel.shape[-1])


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _conv(x: jax.Array, kernel: jax.Array, strides: tuple[int, ...], padding: Padding) -> jax.Array:
    return _convolve(x, kernel, strides, padding)


def _forward(x: jax.Array, kernel: jax.Array, strides: tuple[int, ...], padding: Padding) -> Any:
    return _conv(x, kernel, strides, padding), (x, kernel)


def _backward(
    strides: tuple[int, ...],
    padding: Padding,
    saved: tuple[jax.Array, jax.Array],
    cotangent: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Computes both gradients as convolutions in the axis order of the forward pass."""
    x, kernel = saved
    input_padding = []
    cotangent_padding = []
    for (before, after), side, size, stride in zip(
        padding, x.shape[1:3], kernel.shape[:2], strides, strict=True
    ):
        # The last stride may leave some rows or columns unread, and they are cut off.
        num_unread = (before + side + after - size) % stride
        read_after = after - num_unread
        input_padding.append((before, read_after))
        cotangent_padding.append((size - 1 - before, size - 1 - read_after))

    flipped_kernel = kernel[::-1, ::-1].swapaxes(2, 3)
    # The batch takes the place of the channels, so that the convolution sums over it.
    kernel_gradient = _convolve(
        x.transpose(3, 1, 2, 0),
        cotangent.transpose(1, 2, 0, 3),
        (1, 1),
        input_padding,
        rhs_dilation=strides,
    )
    x_gradient = _convolve(
        cotangent, flipped_kernel, (1, 1), cotangent_padding, lhs_dilation=strides
    )
    return x_gradient, kernel_gradient.transpose(1, 2, 0, 3)


_conv.defvjp(_forward, _backward)
