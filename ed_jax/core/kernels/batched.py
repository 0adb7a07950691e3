"""Lets a batched value and gradient stand in for a plain function, under every transformation."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import batching, mlir

from ed_jax.core.bases import Design
from ed_jax.core.numerics import PyTree

Pair = tuple[jax.Array, jax.Array]
Scalar = Callable[[Design, jax.Array], jax.Array]
Batched = Callable[[Design, jax.Array], Pair]

# A primitive is traced only when it is compiled: for one platform, and after every `jax.vmap` has
# enlarged its batch. `custom_vmap` and `platform_dependent` would trace it three times.
_batch_p = jax.extend.core.Primitive("values_and_gradients")
_batch_p.multiple_results = True


def _on_cpu(matrix: Any, weights: Any, outputs: Any, *, cpu: Batched, default: Batched) -> Pair:
    return cpu(Design(matrix, weights), outputs)


def _elsewhere(matrix: Any, weights: Any, outputs: Any, *, cpu: Batched, default: Batched) -> Pair:
    return default(Design(matrix, weights), outputs)


def _result_types(*types: Any, **_: Batched) -> Sequence[Any]:
    """Has JAX infer the types, so that they vary over the same devices as the arguments do."""

    def alike(matrix: jax.Array, weights: jax.Array, outputs: jax.Array) -> Pair:
        gradients = outputs * matrix[:, :, :1] * weights[:, None, :1]
        return gradients[:, 0, 0], gradients

    return jax.make_jaxpr(alike)(*types).out_avals


def _merge_axes(arrays: Sequence[Any], axes: Sequence[Any], **kernels: Batched) -> tuple[Pair, Any]:
    """The rule for `jax.vmap`: its axis joins the batch."""
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    stacked = [batching.bdim_at_front(x, axis, size) for x, axis in zip(arrays, axes, strict=True)]
    values, gradients = _batch_p.bind(*(jax.lax.collapse(x, 0, 2) for x in stacked), **kernels)
    shape = stacked[-1].shape
    return (values.reshape(shape[:2]), gradients.reshape(shape)), (0, 0)


_batch_p.def_impl(_on_cpu)  # It runs under `jax.disable_jit`, and is right on any platform.
_batch_p.def_abstract_eval(_result_types)
batching.primitive_batchers[_batch_p] = _merge_axes
mlir.register_lowering(_batch_p, mlir.lower_fun(_on_cpu), platform="cpu")
mlir.register_lowering(_batch_p, mlir.lower_fun(_elsewhere))


def with_batched_gradient(plain: Scalar, *, cpu: Batched, default: Batched) -> Scalar:
    """Returns a function equal to the scalar `plain(design, outputs)` of one path.

    `cpu`, and on other platforms `default`, take both arguments with a leading axis of paths. They
    return the values and their gradients in the outputs, and are called once for all axes of
    `jax.vmap`. Derivatives in the design, and those of higher order, come from `plain`.
    """

    @jax.custom_jvp
    def both(design: Design, outputs: jax.Array) -> Pair:
        batch_of_one = [x[None] for x in (*design, outputs)]
        values, gradients = _batch_p.bind(*batch_of_one, cpu=cpu, default=default)
        return values[0], gradients[0]

    both.defjvp(lambda at, change: jax.jvp(jax.value_and_grad(plain, 1), at, change))

    @jax.custom_jvp
    def value(design: Design, outputs: jax.Array) -> jax.Array:
        return both(design, outputs)[0]

    def value_jvp(at: tuple[Design, jax.Array], change: tuple[Any, Any]) -> Pair:
        design, outputs = at
        in_design, in_outputs = change
        if any_nonzero(in_design):
            return jax.jvp(plain, at, with_zeros_filled_in(at, change))
        result, gradient = both(design, outputs)
        return result, jnp.sum(gradient * with_zeros_filled_in(outputs, in_outputs))

    value.defjvp(value_jvp, symbolic_zeros=True)
    return value


def any_nonzero(tangents: PyTree) -> bool:
    """Whether a derivative is being taken in any of them. JAX marks the rest as symbolic zeros."""
    return not all(isinstance(x, SymbolicZero) for x in jax.tree.leaves(tangents))


def with_zeros_filled_in(primals: PyTree, tangents: PyTree) -> PyTree:
    """The tangents, with arrays for their symbolic zeros."""
    zeros = jax.tree.map(jax.custom_derivatives.zero_from_primal, primals)
    return jax.tree.map(lambda x, zero: x if any_nonzero(x) else zero, tangents, zeros)
