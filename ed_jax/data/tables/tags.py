"""Splits a cell that lists several tags, as in `a;b`, `a b` or `['a', 'b']`."""

import ast
import contextlib
import re
from collections.abc import Iterable

from ed_jax.data.tables.categories import label_key


def has_separators(cells: Iterable[str]) -> bool:
    """Returns whether any cell parts its tags by something else than spaces."""
    return any(re.search(r"[,;|[]", cell) for cell in cells)


def tags_in(cell: str, spaced: bool) -> dict[str, str]:
    """Returns a cell's tags by their keys. With `spaced`, spaces part them."""
    tags = cell.split() if spaced else _split(cell)
    return {label_key(tag): tag for tag in tags}


def _split(cell: str) -> list[str]:
    if cell.startswith("["):
        # NumPy prints a list with no commas, and Python would read `['a' 'b']` as `['ab']`.
        if "," in cell or " " not in cell:
            with contextlib.suppress(ValueError, SyntaxError):
                return [str(tag).strip() for tag in ast.literal_eval(cell)]
        cell = re.sub(r"['\"]\s+['\"]|(?<=\d)\s+(?=\d)", ",", cell[1:-1])
    tags = [part.strip(" '\"") for part in re.split(r"[,;|]", cell)]
    return [tag for tag in tags if tag]
