"""Data frames of any library, which are read by their columns' names and never by position."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ed_jax.core.errors import InputError


def columns_of(frame: Any) -> list[Any]:
    """The keys of a data frame or of a dict of columns. Anything else has none."""
    if isinstance(frame, Mapping):
        return list(frame)
    return list(getattr(frame, "column_names", getattr(frame, "columns", ())))


def by_name(frame: Any, names: Sequence[str], origin: str) -> Any:
    """The named columns as one array `[n, names]`. Without names on either side, `frame` itself."""
    keys = columns_of(frame)
    if not keys or not names:
        return frame
    counts, named = collections.Counter(map(str, keys)), {str(key): key for key in keys}
    for name in names:
        if counts[name] != 1:
            raise InputError(
                f"Training has the column {name!r}, and {origin} has {counts[name]} of that "
                "name; give it exactly one."
            )
    columns = [np.asarray(frame[named[name]]) for name in names]
    if len({x.shape for x in columns}) > 1 or columns[0].ndim != 1:
        raise InputError(f"Pass {origin} as one array, or as columns with one value for each row.")
    numbers = all(x.dtype.kind in "biuf" for x in columns)
    return np.stack(columns if numbers else [x.astype(object) for x in columns], axis=1)
