"""What the library takes as data: arrays, pytrees of them, and data frames."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax.core.errors import InputError
from ed_jax.core.numerics import PyTree


def count_examples(batch: PyTree) -> int:
    """The length of the leading axis that all of a batch's arrays share."""
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(batch)]
    if not shapes or not all(shapes) or len({shape[0] for shape in shapes}) > 1:
        raise InputError(
            f"A batch is an array, or a pytree of arrays, with one row for each example; "
            f"got shapes {shapes[:8]}."
        )
    return shapes[0][0]


def as_array(values: Any) -> Any:
    """A list or a series as an array. Known values stay known, even under `jax.jit`."""
    if values is None or isinstance(values, jax.Array):
        return values
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(values))
    return jnp.asarray(values) if traced else np.asarray(values)


def as_batch(data: PyTree, floats: bool = True) -> PyTree:
    """`data`, with arrays for its data frames and series, whose rows count by position.

    With `floats`, a frame of whole numbers holds features, and so becomes floats.
    """

    def convert(x: Any) -> Any:
        if not (hasattr(x, "shape") and (hasattr(x, "columns") or hasattr(x, "to_numpy"))):
            return x
        values = np.asarray(x)
        if values.dtype.kind == "f" or (values.dtype.kind in "biu" and not floats):
            return values
        if values.dtype.kind in "biu" or (values.dtype.kind == "O" and _are_numbers(values)):
            return values.astype(float)
        names = getattr(x, "column_names", getattr(x, "columns", ["its only one"]))
        columns = zip(names, values.reshape(len(values), -1).T, strict=True)
        name = next(name for name, column in columns if not _are_numbers(column))
        raise InputError(
            f"The data frame's column {name!r} does not hold only numbers. Pass the features as "
            "the model takes them: encoded, and without missing values."
        )

    return jax.tree.map(convert, data)


def _are_numbers(values: np.ndarray) -> bool:
    return all(isinstance(x, int | float | np.number | np.bool_) for x in values.flat)
