"""Lets a batched value and gradient stand in for a plain function, under every transformation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

Pair = tuple[jax.Array, jax.Array]
Scalar = Callable[[jax.Array, jax.Array], jax.Array]


def with_batched_gradient(plain: Scalar, batched: Callable[[jax.Array, jax.Array], Pair]) -> Scalar:
    """A function equal to the scalar `plain(a, b)`.

    `batched` takes both arguments with a leading axis, and returns the values and their gradients
    in `b`. It is called once for all axes of `jax.vmap`. Derivatives in `a`, and those of higher
    order, come from `plain`.
    """

    batched = jax.jit(batched)  # Each transformation asks for it again, and it is slow to trace.

    @jax.custom_batching.custom_vmap
    def rows(a: jax.Array, b: jax.Array) -> Pair:
        return batched(a, b)

    @rows.def_vmap
    def merge_axes(size: int, mapped: list[bool], *arguments: jax.Array) -> tuple[Pair, Any]:
        a, b = (
            x if has_axis else jnp.broadcast_to(x, (size, *x.shape))
            for x, has_axis in zip(arguments, mapped, strict=True)
        )
        values, gradients = rows(jax.lax.collapse(a, 0, 2), jax.lax.collapse(b, 0, 2))
        return (values.reshape(b.shape[:2]), gradients.reshape(b.shape)), (True, True)

    @jax.custom_jvp
    def both(a: jax.Array, b: jax.Array) -> Pair:
        values, gradients = rows(a[None], b[None])
        return values[0], gradients[0]

    both.defjvp(lambda at, change: jax.jvp(jax.value_and_grad(plain, 1), at, change))

    @jax.custom_jvp
    def value(a: jax.Array, b: jax.Array) -> jax.Array:
        return both(a, b)[0]

    def value_jvp(at: Pair, change: tuple[Any, Any]) -> Pair:
        (a, b), (in_a, in_b) = at, change
        in_b = jnp.zeros_like(b) if isinstance(in_b, SymbolicZero) else in_b
        if not isinstance(in_a, SymbolicZero):
            return jax.jvp(plain, at, (in_a, in_b))
        result, gradient = both(a, b)
        return result, jnp.sum(gradient * in_b)

    value.defjvp(value_jvp, symbolic_zeros=True)
    return value
