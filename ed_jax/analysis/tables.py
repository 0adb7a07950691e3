"""Markdown and CSV tables, in which users' text stays text."""

import math
import re
from collections.abc import Sequence
from typing import Any

from ed_jax import storage

_MARKUP = re.compile(
    r"""
    [\\|*`<>$&~]     # These characters are markup anywhere.
    | (?<![^\W_])_   # An underscore is markup at the start of a word,
    | _(?![^\W_])    # and at its end.
    | \](?=\()       # This bracket would close a link's text.
    """,
    re.VERBOSE,
)


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """Formats a header and rows as a Markdown table that also reads well as text.

    A column that is empty below its header is left out.
    """
    filled_columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    columns = [[escape(cell) for cell in column] for column in filled_columns]
    widths = [max(map(len, column)) for column in columns]
    lines = []
    for row in zip(*columns, strict=True):
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("| " + " | ".join(cells) + " |")
    rule = "|" + "|".join("-" * (width + 2) for width in widths) + "|"
    lines.insert(1, rule)
    return "\n".join(lines) + "\n"


def escape(text: str) -> str:
    """Puts text on one line, and escapes it so that Markdown shows it as it is."""
    one_line = " ".join(text.split())
    return _MARKUP.sub(lambda match: "\\" + match[0], one_line)


def to_csv(rows: Sequence[dict[str, Any]]) -> str:
    """Formats dicts as CSV, with a column for every key that any of them has."""
    keys = list(dict.fromkeys(key for row in rows for key in row))
    cells = [[_csv_cell(row.get(key)) for key in keys] for row in rows]
    return storage.csv_text([keys, *cells])


def _csv_cell(value: Any) -> Any:
    if not isinstance(value, float) or math.isinf(value):  # As text, -inf would be escaped.
        return value
    return "" if math.isnan(value) else f"{value:.6g}"
