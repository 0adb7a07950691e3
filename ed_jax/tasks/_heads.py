"""Carries a trained head over to a new run's classes."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ed_jax.data._classes import class_key, outputs_for


def matching_rows(
    new: Sequence[str], old: Sequence[str], widths: tuple[int, int]
) -> list[int | None]:
    """For each new output, the old one of its class. Numbers match only in heads of one width."""
    numbered = all(class_key(name).isdecimal() for name in new)
    rows = (
        [None] * len(new)
        if numbered and widths[0] != widths[1]
        else outputs_for(new, old, widths[1])
    )
    spare = range(len(new), widths[0])  # Outputs beyond the data's classes.
    return [*rows, *(i if widths[0] == widths[1] and i not in rows else None for i in spare)]


def carry_over(old: Any, fresh: Any, rows: Sequence[int | None]) -> Any:
    """A dense layer with the `old` weights where a row matches, and `fresh` ones elsewhere."""
    known, taken = np.array([row is not None for row in rows]), [row or 0 for row in rows]

    def blend(old: Any, fresh: Any) -> jax.Array:
        values = np.where(known, np.asarray(old)[..., taken], np.asarray(fresh))
        return jax.make_array_from_process_local_data(fresh.sharding, values)

    return jax.tree.map(blend, old, fresh)


def describe(rows: Sequence[int | None], source: str) -> str:
    """Empty if the whole head is kept."""
    kept = sum(row is not None for row in rows)
    if kept == len(rows):
        return ""
    if not kept:
        return f"The head starts afresh, as that of {source} has none of these classes by name."
    return (
        f"{kept:,} of {len(rows):,} classes start from the head of {source}, and the others afresh."
    )
