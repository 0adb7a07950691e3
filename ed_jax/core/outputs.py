"""A model's outputs: their shapes, their activation, and which of their positions count."""

from typing import Any

import jax
import jax.numpy as jnp

from ed_jax.core.errors import InputError
from ed_jax.core.numerics import upcast

OUTPUTS = ("softmax", "sigmoid", "raw")
# How far from 1 a row of probabilities may sum, after rounding to bfloat16.
SUM_TOLERANCE = 0.01


def check_outputs(values: Any, num_points: int, output: str) -> None:
    """Refuses anything but one array `[n]`, `[n, C]` or `[n, ..., C]` that suits `output`."""
    shape = getattr(values, "shape", None)
    if not shape or shape[0] != num_points or 0 in shape:
        found = f"a {type(values).__name__}" if shape is None else f"shape {list(shape)}"
        raise InputError(
            f"The model must map n inputs to one array [n], [n, C] or [n, ..., C], but for "
            f"n={num_points} it gave {found}. Wrap it to return only the logits."
        )
    if output == "softmax" and (len(shape) == 1 or shape[-1] == 1):
        raise InputError(
            "The softmax of a single output is constant, so its ED would always be 0. "
            'Use EDConfig(output="sigmoid") for a logit, or output="raw" for any other value.'
        )


def by_path(values: jax.Array, num_paths: int) -> jax.Array:
    """The outputs for all points as `[P, n, ..., C]`, where a single output has `C` = 1."""
    return values.reshape(num_paths, -1, *(values.shape[1:] or (1,)))


def kept_positions(where: Any, positions: tuple[int, ...]) -> Any:
    """`where` as `[rows, *positions]`. If it has fewer axes, it holds for all of the later ones."""
    own = where.shape[1:]
    if own != positions[: len(own)]:
        raise InputError(
            f"where has the shape {list(own)} for each example, but the outputs have the positions "
            f"{list(positions)}. Their last axis is C: for one output at each position, "
            "return outputs[..., None]."
        )
    padded = where.reshape(*where.shape, *(1,) * (len(positions) - len(own)))
    return where.__array_namespace__().broadcast_to(padded, (len(where), *positions))


def activate(values: jax.Array, output: str) -> jax.Array:
    """What is fitted, in at least float32."""
    values = upcast(values)
    if output == "raw":
        return values
    return jax.nn.softmax(values) if output == "softmax" else jax.nn.sigmoid(values)


def centred_and_size(values: jax.Array, output: str) -> tuple[jax.Array, jax.Array]:
    """What the ranking form fits of one path's outputs `[r, C]`, and their size at its ends."""
    values = upcast(values)
    ends, changes = values[jnp.array([0, -1])], values - values[:1]
    if output == "raw":
        return changes, jnp.abs(changes[-1]).mean() / 2
    if output == "sigmoid" or values.shape[1] == 1:
        return changes / 2, jnp.abs(ends).mean()
    top = jax.lax.top_k(ends, 2)[0]
    return changes - changes.mean(axis=1, keepdims=True), jnp.mean(top[:, 0] - top[:, 1])


def are_probabilities(values: jax.Array, tolerance: Any = SUM_TOLERANCE) -> jax.Array:
    """Whether each row along the last axis is a distribution."""
    return (values >= 0).all(axis=-1) & (jnp.abs(upcast(values).sum(axis=-1) - 1) < tolerance)


def activated_twice(output: str) -> str:
    """The message for a model that returns probabilities, where logits were expected."""
    return (
        f'The outputs are already probabilities, and output="{output}" would take their {output} '
        'again, which flattens them. Return logits, or use EDConfig(output="raw").'
    )
