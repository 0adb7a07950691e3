"""A convolution whose gradient stays fast inside `lax.scan` on a CPU.

JAX writes the gradients as convolutions over permuted axes. XLA's CPU backend rearranges those
for its fast kernel only outside loops, and inside one they run about ten times slower.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

Pairs = tuple[tuple[int, int], ...]
_convolve = functools.partial(
    jax.lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC")
)


def for_scan() -> Callable[..., jax.Array] | None:
    """The `conv_general_dilated` for a plain 2D `nn.Conv`. It allows no forward-mode derivative."""
    return _reverse_only if jax.default_backend() == "cpu" else None


def _reverse_only(
    x: jax.Array, kernel: jax.Array, strides: Sequence[int], padding: Any, **unused: Any
) -> jax.Array:
    if isinstance(padding, str):
        padding = jax.lax.padtype_to_pads(x.shape[1:3], kernel.shape[:2], strides, padding)
    return _conv(x, kernel, tuple(strides), tuple(map(tuple, padding)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _conv(x: jax.Array, kernel: jax.Array, strides: tuple[int, ...], padding: Pairs) -> jax.Array:
    return _convolve(x, kernel, strides, padding)


def _forward(x: jax.Array, kernel: jax.Array, strides: tuple[int, ...], padding: Pairs) -> Any:
    return _conv(x, kernel, strides, padding), (x, kernel)


def _backward(
    strides: tuple[int, ...], padding: Pairs, saved: tuple[jax.Array, jax.Array], change: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    # Without the rows and columns that the last stride leaves unread.
    read = [
        (before, after - (before + side + after - size) % stride)
        for (before, after), side, size, stride in zip(
            padding, x.shape[1:3], kernel.shape[:2], strides, strict=True
        )
    ]
    full = [(size - 1 - a, size - 1 - b) for (a, b), size in zip(read, kernel.shape, strict=False)]
    flipped = kernel[::-1, ::-1].swapaxes(2, 3)
    by_kernel = _convolve(
        x.transpose(3, 1, 2, 0), change.transpose(1, 2, 0, 3), (1, 1), read, rhs_dilation=strides
    )
    by_x = _convolve(change, flipped, (1, 1), full, lhs_dilation=strides)
    return by_x, by_kernel.transpose(1, 2, 0, 3)


_conv.defvjp(_forward, _backward)
