"""Markdown and CSV tables, in which users' text stays text."""

import math
import re
from collections.abc import Sequence
from typing import Any

from ed_jax import storage


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table that also reads well as text, without its empty columns."""
    columns = [
        [escape(cell) for cell in column] for column in zip(*rows, strict=True) if any(column[1:])
    ]
    widths = [max(map(len, column)) for column in columns]
    lines = [
        "| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |"
        for row in zip(*columns, strict=True)
    ]
    lines.insert(1, "|" + "|".join("-" * (width + 2) for width in widths) + "|")
    return "\n".join(lines) + "\n"


def escape(text: str) -> str:
    """Text that Markdown shows as it is."""
    markup = r"[\\|*`<>$&~]|(?<![^\W_])_|_(?![^\W_])|\](?=\()"
    return re.sub(markup, lambda match: "\\" + match[0], " ".join(text.split()))


def to_csv(rows: Sequence[dict[str, Any]]) -> str:
    """With a column for every key that a row has."""

    def cell(value: Any) -> Any:
        if isinstance(value, float) and not math.isinf(value):  # As text, -inf would be escaped.
            return "" if math.isnan(value) else f"{value:.6g}"
        return value

    keys = list({key: None for row in rows for key in row})
    return storage.csv_text([keys, *([cell(row.get(key)) for key in keys] for row in rows)])
