"""Checks of the model that a penalty is given.

They trace it once more, for a larger batch. That costs no time in a compiled step, and shows
whether it closes over a row for each example, draws noise for each, or ends in an activation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from ed_jax.core.batches import count_examples
from ed_jax.core.checks import activation, noise
from ed_jax.core.checks.activation import Ending
from ed_jax.core.checks.graph import Node, output_nodes
from ed_jax.core.checks.nnx_modules import nnx_modules_copied
from ed_jax.core.errors import Flaw, InputError, refuse_if
from ed_jax.core.numerics import PyTree
from ed_jax.core.outputs import by_path, kept_positions
from ed_jax.core.sharding import with_auto_sharding

_NOISY = (
    "f draws random numbers for each of its points, as dropout does, and their noise would read "
    "as high degree. Give ED the model without it: model.eval(), train=False or deterministic=True."
)


class _Trace(NamedTuple):
    program: ClosedJaxpr
    output: Node


def check_output_shape(values: Any, num_points: int, output: str) -> None:
    """Refuses anything but one array `[n]`, `[n, C]` or `[n, ..., C]` that suits `output`."""
    shape = getattr(values, "shape", None)
    if not shape or shape[0] != num_points or 0 in shape:
        given = f"a {type(values).__name__}" if shape is None else f"shape {list(shape)}"
        raise InputError(
            f"The model must map n inputs to one array [n], [n, C] or [n, ..., C], but for "
            f"n={num_points} it gave {given}. Wrap it to return only the logits."
        )
    if output == "softmax" and (len(shape) == 1 or shape[-1] == 1):
        raise InputError(
            "The softmax of a single output is constant, so its ED would always be 0. "
            'Use EDConfig(output="sigmoid") for a logit, or output="raw" for any other value.'
        )


def refuse_misuse(
    f: Callable[..., Any],
    points: tuple[PyTree, ...],
    values: jax.Array,
    where: Any,
    num_paths: int,
    batch_size: int,
    output: str,
) -> list[Flaw]:
    """Checks a model, which has just returned `values = f(*points)` for the points of all paths."""
    num_points = count_examples(points)
    check_output_shape(values, num_points, output)
    flaws, ending = [], Ending.UNKNOWN
    # A multiple of the points divides over devices as they do.
    larger = _trace_larger(f, points, times=max(batch_size // num_points + 1, 2))
    if larger is not None:
        ending = activation.ending_of(larger.output)
        activation.check_ending(ending, output)
        flaws.append(_refuse_noise(f, points, larger, values, where, num_paths, output))
    if output == "softmax" and ending is not Ending.DENSE_LAYER:
        flaws.append(activation.refuse_probabilities(values, where, num_paths))
    return flaws


def _trace(f: Callable[..., Any], points: tuple[PyTree, ...], times: int) -> _Trace:
    """Traces `f` for a batch in which each point stands `times` times."""
    rows = times * count_examples(points)

    def call(*points: PyTree) -> jax.Array:
        repeated = with_auto_sharding(_repeat, points, like=points, rows=rows, times=times)
        with nnx_modules_copied(f):
            values = f(*repeated)
        check_output_shape(values, rows, "raw")
        return values

    program = jax.make_jaxpr(call)(*points)
    (output,) = output_nodes(program.jaxpr, [True] * len(program.in_avals))
    return _Trace(program, output)


def _repeat(batch: PyTree, times: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.repeat(x, times, axis=0), batch)


def _trace_larger(f: Callable[..., Any], points: tuple[PyTree, ...], times: int) -> _Trace | None:
    """Returns None for a model that cannot be traced at any size, as one that needs real values."""
    try:
        return _trace(f, points, times)
    except Exception as error:
        failure = error
    try:
        _trace(f, points, times=1)
    except Exception:
        return None
    rows = count_examples(points)
    raise InputError(
        f"f works on {rows} rows, but not on {times * rows}. If it closes over an array with a "
        "row for each example, such as a mask, that would meet the wrong rows: pass it as "
        "context=, and take it as f(x, context). If it fixes the batch's size, use len(x)."
    ) from failure


def _refuse_noise(
    f: Callable[..., Any],
    points: tuple[PyTree, ...],
    larger: _Trace,
    values: jax.Array,
    where: Any,
    num_paths: int,
    output: str,
) -> Flaw:
    """Refuses noise that grows with the batch, as dropout's does. Shared noise is no fault.

    A switch is a `cond` or a `where` that may leave the noise unused. This returns False if there
    is no fault, and under `jax.jit` a traced boolean if only running the model can tell.
    """
    if not noise.count_draws(larger.output, through_switches=True):
        return False
    same_size = _trace(f, points, times=1)

    def grows(through_switches: bool) -> bool:
        before = noise.count_draws(same_size.output, through_switches)
        return noise.count_draws(larger.output, through_switches) > before

    if not grows(through_switches=True):
        return False
    if grows(through_switches=False):
        raise InputError(_NOISY)

    # The noise may be switched off. Only running the points again, in other rows, can tell.
    points, consts = jax.lax.stop_gradient((points, same_size.program.consts))
    rolled = with_auto_sharding(_roll, points, like=points, rows=len(values), shift=1)
    (again,) = jax.core.eval_jaxpr(same_size.program.jaxpr, consts, *jax.tree.leaves(rolled))
    differ = with_auto_sharding(
        _differ, jax.lax.stop_gradient(values), again, where, num_paths=num_paths, output=output
    )
    return refuse_if(differ, _NOISY)


def _roll(batch: PyTree, shift: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.roll(x, shift, axis=0), batch)


def _differ(
    values: jax.Array, rolled: jax.Array, where: Any, num_paths: int, output: str
) -> jax.Array:
    first, second = by_path(values, num_paths), by_path(_roll(rolled, -1), num_paths)
    where = jnp.ones(num_paths, bool) if where is None else where
    kept = kept_positions(where, first.shape[2:-1])
    return noise.outputs_differ(first, second, kept, output, noise.ROUNDED_TOLERANCE)
