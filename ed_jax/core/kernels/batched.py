"""Lets a batched value and gradient stand in for a plain function, under every transformation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from ed_jax.core.numerics import PyTree

Pair = tuple[jax.Array, jax.Array]
Scalar = Callable[[PyTree, jax.Array], jax.Array]


def with_batched_gradient(plain: Scalar, batched: Callable[[PyTree, jax.Array], Pair]) -> Scalar:
    """Returns a function equal to the scalar `plain(a, b)`, for a pytree `a` and an array `b`.

    `batched` takes both arguments with a leading axis, and returns the values and their gradients
    in `b`. It is called once for all axes of `jax.vmap`. Derivatives in `a`, and those of higher
    order, come from `plain`.

    It is built in three layers. `rows` takes a batch, and lets `jax.vmap` enlarge that batch.
    `both` gives one pair's value and gradient, as a batch of one. `value` gives the value, and uses
    that gradient as its derivative.
    """

    batched = jax.jit(batched)  # Each transformation asks for it again, and it is slow to trace.

    @jax.custom_batching.custom_vmap
    def rows(a: PyTree, b: jax.Array) -> Pair:
        # Transformations spell "no mesh" in two ways, and each would be traced anew.
        with jax.sharding.use_abstract_mesh(jax.sharding.get_abstract_mesh()):
            return batched(a, b)

    @rows.def_vmap
    def merge_axes(size: int, mapped: list[PyTree], *arguments: PyTree) -> tuple[Pair, Any]:
        a, b = jax.tree.map(
            lambda x, has_axis: x if has_axis else jnp.broadcast_to(x, (size, *x.shape)),
            list(arguments),
            list(mapped),
        )
        values, gradients = rows(*jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), (a, b)))
        return (values.reshape(b.shape[:2]), gradients.reshape(b.shape)), (True, True)

    @jax.custom_jvp
    def both(a: PyTree, b: jax.Array) -> Pair:
        values, gradients = rows(*jax.tree.map(lambda x: x[None], (a, b)))
        return values[0], gradients[0]

    both.defjvp(lambda at, change: jax.jvp(jax.value_and_grad(plain, 1), at, change))

    @jax.custom_jvp
    def value(a: PyTree, b: jax.Array) -> jax.Array:
        return both(a, b)[0]

    def value_jvp(at: Pair, change: tuple[Any, Any]) -> Pair:
        a, b = at
        in_a, in_b = change
        if any_nonzero(in_a):
            return jax.jvp(plain, at, with_zeros_filled_in(at, change))
        result, gradient = both(a, b)
        return result, jnp.sum(gradient * with_zeros_filled_in(b, in_b))

    value.defjvp(value_jvp, symbolic_zeros=True)
    return value


def any_nonzero(tangents: PyTree) -> bool:
    """Whether a derivative is being taken in any of them. JAX marks the rest as symbolic zeros."""
    return not all(isinstance(x, SymbolicZero) for x in jax.tree.leaves(tangents))


def with_zeros_filled_in(primals: PyTree, tangents: PyTree) -> PyTree:
    """The tangents, with arrays for their symbolic zeros."""
    zeros = jax.tree.map(jax.custom_derivatives.zero_from_primal, primals)
    return jax.tree.map(lambda x, zero: x if any_nonzero(x) else zero, tangents, zeros)
