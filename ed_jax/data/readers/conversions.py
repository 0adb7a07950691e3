"""Converts what a user passes in Python, such as lists and data frames, to checked arrays."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ed_jax.core.errors import InputError


def columns_of(frame: Any) -> list[Any]:
    """Returns the keys of a data frame or of a dict of columns. Anything else has none."""
    if isinstance(frame, Mapping):
        return list(frame)
    return list(getattr(frame, "column_names", getattr(frame, "columns", ())))


def by_name(frame: Any, names: Sequence[str], origin: str) -> Any:
    """Stacks a frame's named columns into one array `[rows, names]`.

    If `names` is empty, or `frame` has no named columns, `frame` is returned as it is.
    """
    keys = columns_of(frame)
    if not keys or not names:
        return frame
    counts = collections.Counter(map(str, keys))
    for name in names:
        if counts[name] != 1:
            raise InputError(
                f"Training has the column {name!r}, and {origin} has {counts[name]} of that "
                "name; give it exactly one."
            )
    key_of_name = {str(key): key for key in keys}
    columns = [np.asarray(frame[key_of_name[name]]) for name in names]
    if len({column.shape for column in columns}) > 1 or columns[0].ndim != 1:
        raise InputError(f"Pass {origin} as one array, or as columns with one value for each row.")
    all_numeric = all(column.dtype.kind in "biuf" for column in columns)
    if not all_numeric:
        columns = [column.astype(object) for column in columns]
    return np.stack(columns, axis=1)


def check_same_row_order(x: Any, other: Any, origin: str) -> None:
    """Refuses two frames whose rows could be paired either by their index or by position."""
    if not (_has_pandas_index(x) and _has_pandas_index(other)):
        return
    if not x.index.equals(other.index) and set(x.index) == set(other.index):
        raise InputError(
            f"x and {origin} have the same index in another order. To pair them by it, pass "
            "y.loc[x.index]; to pair them by position, y.to_numpy()."
        )


def _has_pandas_index(values: Any) -> bool:
    # A list has an `index` too, which is a method.
    return hasattr(getattr(values, "index", None), "equals")


def as_inputs(values: Any, origin: str, feature_ndim: int | None = None) -> np.ndarray:
    """Converts a user's inputs to an array of uint8, of int32 or of finite floats.

    Integers stay integers, as they may be pixels or token ids. Other numbers become float32.

    Args:
      values: one input, or a batch of them.
      origin: their name in messages.
      feature_ndim: if `values` have this many axes, they are tabular features. Those keep double
        precision until they are standardised.
    """
    x = _as_array(values, origin)
    if x.dtype == np.uint8:
        return x
    if x.dtype.kind in "OSUMc":  # Objects, bytes, texts, dates and complex numbers.
        raise InputError(
            f"The inputs of {origin} must be one array of numbers, not {x.dtype}. Encode the "
            "others, or train on a table's file, whose categories and missing values are encoded."
        )
    if x.dtype.kind in "iu" and _fits_int32(x):
        return x.astype(np.int32, copy=False)
    keeps_precision = x.ndim == feature_ndim and x.itemsize > 4
    x = x.astype(np.float64 if keeps_precision else np.float32, copy=False)
    largest = max(-x.min(), x.max()) if x.size else 0
    if np.isnan(largest) or largest > np.finfo(np.float32).max:
        raise InputError(f"The inputs of {origin} hold NaN or infinite values; mend or drop them.")
    return x


def _fits_int32(integers: np.ndarray) -> bool:
    return int(integers.min(initial=0)) >= -(2**31) and int(integers.max(initial=0)) < 2**31


def as_targets(values: Any, origin: str) -> np.ndarray:
    """Converts a user's targets to an array of finite numbers or of texts."""
    y = _as_array(values, origin)
    if y.dtype.kind == "O":  # Pandas holds texts as objects.
        # Texts among other values stay objects, since those others stand for missing targets.
        all_or_none_are_texts = len({isinstance(value, str) for value in y.flat}) == 1
        if all_or_none_are_texts:
            y = np.asarray(y.tolist())
    if y.dtype.kind in "SM":  # Bytes and dates.
        y = y.astype(str)
    has_non_finite = y.dtype.kind == "f" and not np.isfinite(y).all()
    if y.dtype.kind == "O" or has_non_finite:
        raise InputError(f"Some targets of {origin} are missing or infinite; mend or drop them.")
    return y


def _as_array(values: Any, origin: str) -> np.ndarray:
    if np.ma.isMaskedArray(values) and np.ma.is_masked(values):
        raise InputError(f"Some values of {origin} are masked; fill them in, or drop those rows.")
    try:
        return np.asarray(values)
    except ValueError:
        raise InputError(f"The rows of {origin} differ in shape; crop or pad them alike.") from None
