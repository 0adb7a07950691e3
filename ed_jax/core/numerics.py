"""Arithmetic that keeps its precision on accelerators and its gradient at zero.

The guards test for `== 0` rather than `> 0`, so that a NaN passes through and is seen.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

PyTree = Any
Array = jax.Array | np.ndarray
TINY_SIZE = 4096  # With arrays of up to so many numbers, the time to compile is all that counts.


def upcast(x: ArrayLike) -> jax.Array:
    """Returns `x` in float32, or in float64 if it already is."""
    x = jnp.asarray(x)
    return x if x.dtype == jnp.float64 else x.astype(jnp.float32)


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b`, never lowered to bf16 (TPU) or TF32 (GPU), nor are its derivatives."""
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


def sum_over(term: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """The sum of `term` over the rows of some small arrays.

    On a CPU, XLA runs a reduction over a leading axis slowly, and recomputes a long unrolled sum
    for each element that reads it. A loop's result is stored. But on tiny arrays, the reduction is
    the quickest both to compile and to run.
    """
    if all(x.size <= TINY_SIZE for x in arrays):
        return jax.vmap(term)(*arrays).sum(axis=0)
    first, rest = term(*(x[0] for x in arrays)), tuple(x[1:] for x in arrays)

    def add(total: jax.Array, rows: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        return total + term(*rows), None

    return jax.lax.scan(add, first, rest, unroll=len(rest[0]) < 4)[0]


def magnitude(x: jax.Array) -> jax.Array:
    """`|x|` with derivative `sign(x)`, which is 0 at 0 where that of `jnp.abs` is 1."""
    return x * jnp.sign(x)


def safe_divide(a: ArrayLike, b: ArrayLike) -> jax.Array:
    """`a / b`, with value and gradient 0 where `b` is 0."""
    zero = jnp.equal(b, 0)
    return jnp.where(zero, 0, a / jnp.where(zero, 1, b))


def safe_norm(x: jax.Array, axis: int | None = None) -> jax.Array:
    """The Euclidean norm, with gradient 0 at 0."""
    squares = jnp.sum(x * x, axis=axis)
    zero = squares == 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, squares)))


def unit_scale(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Splits `x` into `(x / scale, scale)`, so that squares neither overflow nor vanish.

    The scale is a constant to autodiff, which is exact for homogeneous functions of `x`.
    An `x` so small that `1 / scale` would overflow in a gradient (below 1e-31 in float32)
    counts as zero.
    """
    scale = usable_scale(jax.lax.stop_gradient(jnp.max(jnp.abs(x))))
    return safe_divide(x, scale), scale


def usable_scale(size: jax.Array) -> jax.Array:
    """The nearest scale whose inverse is an ordinary number, or 0 below all of them."""
    info = jnp.finfo(size.dtype)
    return jnp.where(size < info.tiny / info.eps, 0, jnp.minimum(size, info.eps / info.tiny))
