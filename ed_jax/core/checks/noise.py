"""Tells dropout from a model's rounding, and from noise that never reaches its outputs."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax.core.checks.graph import Node, ancestors
from ed_jax.core.numerics import upcast

# The shares of the outputs' range by which two evaluations of one point may differ. The first
# adds some percent to ED at the measuring preset. The second is a deep bfloat16 model's rounding,
# which on a GPU depends on the point's row in the batch.
EXACT_TOLERANCE, ROUNDED_TOLERANCE = 1e-3, 3e-2
_COMPARISONS = ("lt", "le", "gt", "ge")


def count_draws(output: Node, through_switches: bool) -> int:
    """How many random numbers an output depends on.

    A switch is a branch, a flag or a scalar factor that may turn noise off when the model runs.
    Without `through_switches`, the count leaves out all noise that is behind one.
    """
    nodes = ancestors([output], lambda node: through_switches or not _is_switch(node))
    draws = [node for node in nodes if node.operation == "random_bits"]
    return sum(node.repeats * math.prod(node.aval.shape) for node in draws)


def _is_switch(node: Node) -> bool:
    if node.operation in ("cond", "while"):
        return True
    scalars = [x.source() for x in node.operands if math.prod(x.source().aval.shape) == 1]
    if node.operation == "select_n":
        return node.operands[0].source() in scalars
    if node.operation == "mul":
        return any(_may_equal(scalar, [0]) for scalar in scalars)
    if node.operation in _COMPARISONS:  # A rate of 0 or 1 leaves nothing to chance.
        return any(_may_equal(scalar, [0, 1]) for scalar in scalars)
    return False


def _may_equal(scalar: Node, values: list[int]) -> bool:
    if scalar.operation == "literal":
        return np.asarray(scalar.value).item() in values
    return any(node.operation == "input" for node in ancestors([scalar]))


def is_narrow(dtype: Any) -> bool:
    """Whether it is a float with fewer bits than float32."""
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def narrowest_epsilon(outputs: list[Node]) -> float:
    """The precision of the narrowest float between the inputs and these outputs, or 0 if none."""
    dtypes = {getattr(node.aval, "dtype", bool) for node in ancestors(outputs) if node.depth}
    return max((float(jnp.finfo(dtype).eps) for dtype in dtypes if is_narrow(dtype)), default=0.0)


def epsilon_of_values(values: np.ndarray) -> float:
    """The precision of bfloat16 or float16, if these values were rounded to it, and else 0.

    Such values fit in its bits, and half of them use the last one. Votes and counts do not.
    """
    mantissas, _ = np.frexp(np.unique(values[np.isfinite(values)][:100_000]).astype(float))
    for dtype in (jnp.bfloat16, jnp.float16):
        scaled = np.ldexp(mantissas, jnp.finfo(dtype).nmant + 1)
        if len(scaled) and (scaled % 1 == 0).all() and (scaled % 2).mean() > 0.25:
            return float(jnp.finfo(dtype).eps)
    return 0.0


@functools.partial(jax.jit, static_argnames=("output", "tolerance"))
def outputs_differ(
    first: jax.Array, second: jax.Array, kept: jax.Array, output: str, tolerance: float
) -> jax.Array:
    """Whether two evaluations `[P, n, ..., C]` of the same points differ by more than rounding.

    `kept` is `[P, ...]`, and `tolerance` is a share of the outputs' range.
    """
    epsilon = 32 * float(jnp.finfo(jnp.float32).eps)
    if jnp.issubdtype(first.dtype, jnp.floating):
        epsilon = max(epsilon, 2 * float(jnp.finfo(first.dtype).eps))
    first, second = upcast(first), upcast(second)
    counted = kept[:, None, ..., None] & jnp.isfinite(first)
    if output != "raw":  # A class that is masked out by −1e9 says nothing of the scale.
        counted &= first > first.max(axis=-1, keepdims=True) - 100
    spread = first.max(initial=-jnp.inf, where=counted) - first.min(initial=jnp.inf, where=counted)
    largest = jnp.abs(first).max(initial=0, where=counted)
    return (jnp.abs(second - first) > tolerance * spread + epsilon * largest).any(where=counted)
