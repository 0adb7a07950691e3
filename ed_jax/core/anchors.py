"""Targets that stand in for a model's outputs at the ends of a path."""

import jax
import jax.numpy as jnp

from ed_jax.core.errors import InputError
from ed_jax.core.numerics import Array
from ed_jax.core.outputs import activate, kept_positions


def with_anchors(outputs: jax.Array, start: jax.Array | None, end: jax.Array | None) -> jax.Array:
    """Puts one path's outputs `[n, C]` between its anchors.

    An anchor is a label or a row `[C]`. It is None if the model ran at that end.
    """

    def as_row(anchor: jax.Array) -> jax.Array:
        if anchor.ndim == 0:
            anchor = jax.nn.one_hot(anchor.astype(jnp.int32), outputs.shape[1])
        return anchor.astype(outputs.dtype)[None]

    before = [] if start is None else [as_row(start)]
    after = [] if end is None else [as_row(end)]
    return jnp.concatenate([*before, outputs, *after])


def anchors_from_outputs(outputs: Array, where: Array | None, output: str) -> jax.Array:
    """Returns a batch's outputs after their activation, to anchor paths in place of targets.

    Positions where the mask `where` is false get the activation of zeros.
    """
    values = jnp.asarray(outputs)
    if values.ndim == 1:
        values = values[:, None]
    if where is not None:  # Before the softmax, so that a NaN in padding reaches no gradient.
        values = jnp.where(kept_positions(where, values.shape[1:-1])[..., None], values, 0)
    return activate(values, output)


def as_anchors(targets: Array, shape: tuple[int, ...], output: str) -> Array:
    """Returns `targets` as values `[rows, ..., C]` or as labels `[rows, ...]`, or refuses them.

    `shape` is that of one example's outputs, `[..., C]`.
    """
    target_shape, positions = targets.shape[1:], shape[:-1]
    if target_shape == shape:
        return targets
    if target_shape == positions and shape[-1] == 1:
        return targets[..., None]
    if target_shape != positions or not jnp.issubdtype(targets.dtype, jnp.integer):
        raise InputError(
            f"For outputs of shape {_batch_shape(shape)}, targets must have that shape, or be "
            f"integer labels {_batch_shape(positions)}; they are "
            f"{targets.dtype}{_batch_shape(target_shape)}."
        )
    if output == "raw":
        raise InputError(
            'Integer labels are probabilities, and cannot anchor output="raw". '
            'Use output="softmax", pass targets of the outputs\' shape, or leave targets out.'
        )
    return targets


def _batch_shape(shape: tuple[int, ...]) -> str:
    return "[" + ", ".join(["n", *map(str, shape)]) + "]"
