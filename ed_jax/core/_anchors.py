"""Targets that stand in for a model's outputs at the ends of a path."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax.core._outputs import SUM_TOLERANCE, activate, kept_positions
from ed_jax.core.errors import InputError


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


def check_anchors(targets: Any, where: Any, shape: tuple[int, ...], output: str) -> None:
    """Checks the targets' shape, and their values at kept positions if those are known."""
    if not all(map(_is_known, (targets, where))):
        as_anchors(targets, shape, output)
        return
    anchors = as_anchors(np.asarray(targets), shape, output)
    labels = anchors.ndim == len(shape)
    if where is not None:
        anchors = anchors[kept_positions(np.asarray(where), shape[:-1])]
    if labels:
        wrong = anchors[(anchors < 0) | (anchors >= shape[-1])]
        if wrong.size:
            raise InputError(
                f"Label {wrong[0]} is out of range for a model with {shape[-1]} outputs; labels "
                f"must lie in 0..{shape[-1] - 1}. To leave out padding, pass where=labels >= 0."
            )
    elif output == "sigmoid" and ((anchors < 0) | (anchors > 1)).any():
        raise InputError(
            f"Targets run from {anchors.min()} to {anchors.max()}, but those of "
            'output="sigmoid" lie in [0, 1]. Rescale them, or use output="raw".'
        )
    elif output == "softmax":
        sums = anchors.sum(axis=-1, dtype=np.float32)
        wrong = sums[~(abs(sums - 1) < SUM_TOLERANCE)]
        if wrong.size:
            warnings.warn(
                f'A row of targets sums to {wrong[0]:.3g}, which output="softmax" can never give. '
                'Use output="sigmoid" for several labels at once, or "raw" for regression.',
                stacklevel=4,
            )


def anchor_row(target: jax.Array, width: int, dtype: Any) -> jax.Array:
    """One anchor as a row `[C]`. A label out of range gives NaN."""
    if target.ndim:
        return target.astype(dtype)
    label = target.astype(jnp.int32)
    row = jax.nn.one_hot(label, width, dtype=dtype)
    return jnp.where((label >= 0) & (label < width), row, jnp.nan)


def _is_known(x: Any) -> bool:
    return not isinstance(x, jax.core.Tracer) and getattr(x, "is_fully_addressable", True)
