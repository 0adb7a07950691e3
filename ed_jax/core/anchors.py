"""Targets that stand in for a model's outputs at the ends of a path."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax.core.errors import InputError, refuse_if
from ed_jax.core.outputs import SUM_TOLERANCE, activate, kept_positions
from ed_jax.core.sharding import automatic


def as_anchors(targets: Any, shape: tuple[int, ...], output: str) -> Any:
    """`targets` as values `[rows, *shape]` or as labels `[rows, *shape[:-1]]`, or an error.

    `shape` is that of one example's outputs, `[..., C]`.
    """
    own, integer = targets.shape[1:], jnp.issubdtype(targets.dtype, jnp.integer)
    if own == shape:
        return targets
    if own == shape[:-1] and shape[-1] == 1:
        return targets[..., None]
    if own != shape[:-1] or not integer:
        raise InputError(
            f"For outputs of shape {['n', *shape]}, targets must have that shape, or be integer "
            f"labels {['n', *shape[:-1]]}; they are {targets.dtype}{['n', *own]}.".replace("'", "")
        )
    if output == "raw":
        raise InputError(
            'Integer labels are probabilities, and cannot anchor output="raw". '
            'Use output="softmax", pass targets of the outputs\' shape, or leave targets out.'
        )
    return targets


def from_outputs(outputs: Any, where: Any, size: int, output: str) -> jax.Array:
    """A model's own outputs for a batch of `size`, as the targets that stand for them."""
    outputs = jnp.asarray(outputs)
    if outputs.shape[:1] != (size,) or not jnp.issubdtype(outputs.dtype, jnp.floating):
        raise InputError(
            f"outputs must be what f returns for the {size} examples, not {outputs.dtype}"
            f"{list(outputs.shape)}. Labels go in targets."
        )
    outputs = outputs[:, None] if outputs.ndim == 1 else outputs
    if where is not None:  # Before the softmax, so that a NaN reaches no gradient.
        outputs = jnp.where(kept_positions(where, outputs.shape[1:-1])[..., None], outputs, 0)
    return activate(outputs, output)


def refuse_unreachable(targets: Any, where: Any, shape: tuple[int, ...], output: str) -> Any:
    """`refuse_if` the target at any kept position is one that the outputs could never reach."""
    if not any(isinstance(x, jax.Array) for x in (targets, where)):
        found = _extremes(targets, where, shape, output, np)  # These are known even under jit.
    else:
        found = automatic(_extremes, targets, where, shape=shape, output=output, xp=jnp)
    low, high = found
    if as_anchors(targets, shape, output).ndim == len(shape):
        return refuse_if(
            (low < 0) | (high >= shape[-1]),
            lambda: (
                f"Label {int(low if low < 0 else high)} is out of range for a model with "
                f"{shape[-1]} outputs; labels must lie in 0..{shape[-1] - 1}. To leave out "
                "padding, pass where=labels >= 0."
            ),
        )
    if output == "sigmoid":
        return refuse_if(
            (low < 0) | (high > 1),
            lambda: (
                f'Targets run from {low:g} to {high:g}, but those of output="sigmoid" lie in '
                '[0, 1]. Rescale them, or use output="raw".'
            ),
        )
    return output == "softmax" and refuse_if(
        (low < 1 - SUM_TOLERANCE) | (high > 1 + SUM_TOLERANCE),
        lambda: (
            f"A row of targets sums to {high if high - 1 > 1 - low else low:.3g} in size, which "
            'output="softmax" can never give. Use output="sigmoid" for several labels at once, '
            '"raw" for regression, or where= to leave out padding.'
        ),
    )


def _extremes(targets: Any, where: Any, shape: tuple[int, ...], output: str, xp: Any) -> Any:
    """The least and the greatest kept target, or for a softmax's rows, of their sums and sizes."""
    values = as_anchors(xp.asarray(targets), shape, output)
    labels, values = values.ndim == len(shape), values.astype(xp.float32)
    if xp is jnp:
        values = jax.lax.stop_gradient(values)
    if labels:
        least = most = values
    elif output == "softmax":
        least, most = values.sum(axis=-1), abs(values).sum(axis=-1)
    else:
        least, most = values.min(axis=-1), values.max(axis=-1)
    kept = True if where is None else kept_positions(xp.asarray(where), shape[:-1])
    return least.min(initial=xp.inf, where=kept), most.max(initial=-xp.inf, where=kept)


def with_anchors(outputs: jax.Array, start: jax.Array, end: jax.Array) -> jax.Array:
    """One path's outputs `[r − 2, C]`, between two labels or two rows `[C]`."""
    rows = [
        y if y.ndim else jax.nn.one_hot(y.astype(jnp.int32), outputs.shape[1]) for y in (start, end)
    ]
    first, last = (row.astype(outputs.dtype)[None] for row in rows)
    return jnp.concatenate([first, outputs, last])
