"""A model's outputs: their shapes, their activation, and which of their positions count."""

from typing import Any

import jax

from ed_jax.core.errors import InputError
from ed_jax.core.numerics import Array, upcast

OUTPUTS = ("softmax", "sigmoid", "raw")


def by_path(values: jax.Array, num_paths: int) -> jax.Array:
    """The outputs for all points as `[P, n, ..., C]`, where a single output has `C` = 1."""
    return values.reshape(num_paths, -1, *(values.shape[1:] or (1,)))


def kept_positions(where: Any, positions: tuple[int, ...]) -> Any:
    """`where` as `[rows, *positions]`. If it has fewer axes, it holds for all of the later ones."""
    given = where.shape[1:]
    if given != positions[: len(given)]:
        raise InputError(
            f"where has the shape {list(given)} for each example, but the outputs have the "
            f"positions {list(positions)}. Their last axis is C: for one output at each position, "
            "return outputs[..., None]."
        )
    padded = where.reshape(*where.shape, *(1,) * (len(positions) - len(given)))
    return where.__array_namespace__().broadcast_to(padded, (len(where), *positions))


def activate(values: Array, output: str) -> jax.Array:
    """Takes the softmax or the sigmoid of a model's outputs, or neither, in at least float32."""
    values = upcast(values)
    if output == "raw":
        return values
    return jax.nn.softmax(values) if output == "softmax" else jax.nn.sigmoid(values)
