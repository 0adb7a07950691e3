"""Runs a model in float32, whatever narrower floats it was written for.

Rounding to bfloat16 turns a smooth path into a staircase, which can double the measured ED. So the
model is traced as it is, and its operations are then replayed on float32 arrays. Its weights keep
their values.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, jaxprs_in_params

from ed_jax.core.checks.graph import called_jaxpr
from ed_jax.core.checks.noise import is_narrow
from ed_jax.core.numerics import PyTree

# JAX's own operations take any float type. Others, such as cuDNN's attention, a Pallas kernel or
# a callback, keep the types that they were traced with.
_ANY_FLOAT = (
    {x.name for x in vars(jax.lax).values() if isinstance(x, Primitive)}
    | {"add_any", "name", "pvary", "ragged_dot_general", "reshard", "stop_gradient"}
) - {"bitcast_convert_type"}


def call_in_float32(f: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """`f(*arguments)`, without its rounding to floats that are narrower than float32."""
    program, shapes = jax.make_jaxpr(lambda *x: f(*x), return_shape=True)(*arguments)
    run = _replay if _rounds(program.jaxpr) else jax.core.eval_jaxpr
    results = run(program.jaxpr, program.consts, *jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def widen(x: Any) -> Any:
    """Casts an array of narrow floats to float32, and leaves any other as it is."""
    return x.astype(np.float32) if is_narrow(getattr(x, "dtype", bool)) else x


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from _equations(inner)


def _rounds(jaxpr: Jaxpr) -> bool:
    for eqn in _equations(jaxpr):
        dtypes = [getattr(x.aval, "dtype", bool) for x in eqn.outvars]
        if eqn.primitive is jax.lax.reduce_precision_p or any(map(is_narrow, dtypes)):
            return True
    return False


def _replay(jaxpr: Jaxpr, consts: Any, *arguments: Any) -> list[Any]:
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *arguments), strict=True))

    def read(variable: Any) -> Any:
        value = variable.val if isinstance(variable, Literal) else values[variable]
        narrow = is_narrow(getattr(variable.aval, "dtype", bool))
        return jnp.asarray(value, jnp.float32) if narrow else value

    for eqn in jaxpr.eqns:
        with eqn.ctx.manager:
            results = _apply(eqn, [read(variable) for variable in eqn.invars])
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def _apply(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    """The results of one equation, from operands that have been widened."""
    if eqn.primitive is jax.lax.reduce_precision_p:
        return operands
    if (called := called_jaxpr(eqn)) is not None:
        consts = [x.consts for x in eqn.params.values() if isinstance(x, ClosedJaxpr)]
        return _replay(called, consts[0] if consts else (), *operands)

    params = eqn.params
    if eqn.primitive.name in _ANY_FLOAT:
        params = {name: _widen_parameter(value) for name, value in params.items()}
    else:
        avals: list[Any] = [variable.aval for variable in eqn.invars]
        operands = [
            x.astype(aval.dtype) if is_narrow(aval.dtype) else x
            for x, aval in zip(operands, avals, strict=True)
        ]
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
    return results if eqn.primitive.multiple_results else [results]


def _widen_parameter(value: Any) -> Any:
    """Widens the dtypes and the inner functions, such as a scan's body, that an operation has."""
    if isinstance(value, np.dtype):
        return np.dtype(np.float32) if is_narrow(value) else value
    if isinstance(value, ClosedJaxpr):
        return _retrace(value.jaxpr, value.consts)
    if isinstance(value, Jaxpr):
        return _retrace(value, ()).jaxpr
    if type(value) is tuple:
        return tuple(map(_widen_parameter, value))
    return value


def _retrace(jaxpr: Jaxpr, consts: Any) -> ClosedJaxpr:
    avals: list[Any] = [variable.aval for variable in jaxpr.invars]
    widened = [x.update(dtype=np.dtype(np.float32)) if is_narrow(x.dtype) else x for x in avals]
    return jax.make_jaxpr(functools.partial(_replay, jaxpr, consts))(*widened)
