"""What tracing alone reveals of a model. None of it costs time in a compiled step."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params

from ed_jax.core.errors import InputError
from ed_jax.core.numerics import PyTree
from ed_jax.core.outputs import activated_twice, check_outputs
from ed_jax.core.sharding import automatic
from ed_jax.core.tracing import Program, operations

_CALLS = ("jit", "pjit", "closed_call", "checkpoint", "custom_jvp_call", "custom_vjp_call")
_MOVES = (  # These keep the values of their first operand.
    *("reshape", "squeeze", "transpose", "broadcast_in_dim", "slice", "dynamic_slice", "gather"),
    *("convert_element_type", "copy", "sharding_constraint", "reshard", "stop_gradient"),
)
_NOISY = (
    "f draws random numbers for each of its points, as dropout does, and their noise would read "
    "as high degree. Give ED the model without it: train=False or deterministic=True."
)


def last_layer(jaxpr: Any, variable: Any) -> str:
    """What last changed a variable: `sigmoid`, `softmax`, `affine`, or an operation's name."""
    if isinstance(variable, Literal):
        return ""
    eqn = next((eqn for eqn in reversed(jaxpr.eqns) if variable in eqn.outvars), None)
    name = eqn.primitive.name if eqn else ""
    if eqn and name in _CALLS:
        inner = next(jaxprs_in_params(eqn.params))
        return last_layer(inner, inner.outvars[eqn.outvars.index(variable)])
    if eqn and name in _MOVES:
        return last_layer(jaxpr, eqn.invars[0])
    if eqn and name in ("add", "div"):
        sources = [_operation(jaxpr, x) for x in eqn.invars]
        if name == "div" and sources == ["exp", "reduce_sum"]:
            return "softmax"
        if name == "add" and sorted(sources) in (["", "dot_general"], ["", "conv_general_dilated"]):
            return "affine"
    return "sigmoid" if name == "logistic" else name


def _operation(jaxpr: Any, variable: Any) -> str:
    """The last one that does more than move values, or nothing for an input such as a bias."""
    for eqn in reversed(jaxpr.eqns):
        if any(variable is result for result in eqn.outvars):
            if eqn.primitive.name not in _MOVES:
                return eqn.primitive.name
            variable = eqn.invars[0]
    return ""


def check_last_layer(layer: str, output: str) -> None:
    """Refuses a model that ends in an activation, if ED is to apply one."""
    if output != "raw" and layer in ("softmax", "sigmoid"):
        raise InputError(activated_twice(output))


def call_inspected(
    f: Callable[..., Any], arguments: tuple[PyTree, ...], output: str, batch_size: int
) -> tuple[jax.Array, str]:
    """The penalty's `f(*arguments)`, checked, and its `last_layer` if that can be told.

    `f` is also traced for more rows than it gets here and than the user's batch has. That fails if
    it closes over a row for each example, and shows whether it draws noise for each.
    """
    rows = len(jax.tree.leaves(arguments)[0])
    times = max(batch_size // rows + 1, 2)  # A multiple divides over devices as the rows do.

    def call(g: Callable[..., Any], times: int) -> Any:
        values = g(*automatic(_repeated, arguments, like=arguments, rows=times * rows, times=times))
        check_outputs(values, times * rows, output)
        return values

    def trace(times: int) -> Program:
        # A copy of an NNX module may change its state within this trace.
        return Program(lambda: call(jax.tree.map(lambda x: x, f), times))

    larger, failure = None, None
    try:
        larger = trace(times)
    except Exception as error:
        failure = error
    if failure is not None and "RngCount" in str(failure):  # NNX's, whose dropout counts its draws.
        raise InputError(_NOISY) from failure
    if failure is not None:  # It may only need real values, or change some state.
        with contextlib.suppress(Exception):
            call(f, times)
            failure = None
    values = f(*arguments)
    check_outputs(values, rows, output)
    if failure is not None:
        raise InputError(
            f"f works on {rows} rows, but not on {times * rows}. If it closes over an array with a "
            "row for each example, such as a mask, that would meet the wrong rows: pass it as "
            "context=, and take it as f(x, context). If it fixes the batch's size, use len(x)."
        ) from failure
    if larger is None:
        return values, ""
    if _noise(larger) and _noise(larger) > _noise(trace(1)):
        raise InputError(_NOISY)
    layer = last_layer(larger.jaxpr, larger.jaxpr.outvars[0])
    check_last_layer(layer, output)
    return values, layer


def _repeated(batch: PyTree, times: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.repeat(x, times, axis=0), batch)


def _noise(program: Program) -> int:
    """How many random numbers it draws."""
    draws = (eqn for eqn in operations(program.jaxpr) if eqn.primitive.name == "random_bits")
    return sum(math.prod(eqn.outvars[0].aval.shape) for eqn in draws)
