"""Parses numbers as people and spreadsheets write them: `1.234,5`, `$1,200`, `(3.5)`, `12 kg`.

A `mark` is the decimal mark, a point or a comma. The other of the two then groups thousands.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ed_jax.data import missing

_THOUSANDS_MARK = {".": ",", ",": "."}
_NUMBER_WITH_UNIT = r"^\s*[-+−]?[\d.,]*\d\s?(?P<unit>(?:[a-zA-Zµμ%°][^\d\s]*)?)\s*$"
_SPACED_THOUSANDS = r"(\d)[ '’\x{a0}\x{202f}](\d{3})\b"
# Each pattern is replaced in turn.
_FORMATTING = (
    (r"\s*[$€£¥%]\s*|^'", ""),
    # Matches cannot overlap, so one pass would leave every second group of `1 234 567`.
    (_SPACED_THOUSANDS, r"\1\2"),
    (_SPACED_THOUSANDS, r"\1\2"),
    (r"^\(([\d.,]+)\)$|^([\d.,]+)-$", r"-\1\2"),  # Accountants write −5 as `(5)` or `5-`.
    ("−", "-"),
)


class Numbers(NamedTuple):
    """A column as numbers.

    Attributes:
      values: float64, with NaN for a cell that is missing or is no number.
      invalid: which cells are neither a number nor a mark for a missing one.
    """

    values: np.ndarray
    invalid: np.ndarray


def parse_plain(cells: pa.ChunkedArray, mark: str) -> Numbers | None:
    """Parses cells quickly, without a regular expression, or returns None if any is formatted."""
    try:
        cells = pc.if_else(pc.is_in(cells, pa.array(missing.COMMON_IN_NUMBERS)), None, cells)
        if mark == ",":
            cells = pc.replace_substring(cells, ".", "!")  # A point must make the cast fail.
            cells = pc.replace_substring(cells, ",", ".")
        return Numbers(cells.cast(pa.float64()).to_numpy(), np.zeros(len(cells), bool))
    except pa.ArrowInvalid:
        return None


def parse_formatted(cells: pa.ChunkedArray, mark: str) -> Numbers:
    """Parses cells that may have currency signs, groups of thousands, or words among them."""
    coded = cells.combine_chunks().dictionary_encode()  # Each distinct cell is parsed once.
    bare = _without_formatting(coded.dictionary)
    is_number = pc.match_substring_regex(bare, _number_pattern(mark))
    is_missing = pc.is_in(pc.utf8_lower(coded.dictionary), pa.array(missing.IN_NUMBERS))
    bare = pc.replace_substring(bare, _THOUSANDS_MARK[mark], "")
    bare = pc.replace_substring(bare, ",", ".")
    values = pc.if_else(is_number, bare, None).cast(pa.float64()).to_numpy(zero_copy_only=False)
    valid = pc.or_(is_number, is_missing).to_numpy(zero_copy_only=False)
    cell_of_row = coded.indices.to_numpy()
    return Numbers(values[cell_of_row], ~valid[cell_of_row])


def shown_mark(cells: pa.ChunkedArray) -> str:
    """Returns the decimal mark under which more of the cells are numbers, or "" for a tie."""
    cells = _without_formatting(pc.utf8_trim_whitespace(cells.fill_null("")))
    without_units = pc.replace_substring_regex(cells, r"(\d)\s?[a-zA-Zµμ°][^\d\s]*$", r"\1")
    with_point = _count_numbers(without_units, ".")
    with_comma = _count_numbers(without_units, ",")
    if with_point == with_comma:
        return ""
    return "." if with_point > with_comma else ","


def units_in(cells: pa.ChunkedArray) -> list[str]:
    """Lists the units that follow the cells' numbers. A bare number has the unit ""."""
    matches = pc.extract_regex(cells, _NUMBER_WITH_UNIT).drop_null()
    return pc.unique(pc.struct_field(matches, "unit")).to_pylist()


def _count_numbers(cells: pa.ChunkedArray, mark: str) -> int:
    return pc.sum(pc.match_substring_regex(cells, _number_pattern(mark)), min_count=0).as_py()


def _number_pattern(mark: str) -> str:
    whole_part = rf"[1-9]\d{{0,2}}(\{_THOUSANDS_MARK[mark]}\d{{3}})+|\d+"
    digits = rf"({whole_part})(\{mark}\d*)?|\{mark}\d+"
    return rf"(?i)^[+-]?(({digits})(e[+-]?\d+)?|inf)$"


def _without_formatting(cells: pa.Array) -> pa.Array:
    """Removes what a spreadsheet's format adds to a number."""
    if pc.any(pc.match_substring_regex(cells, r"[^0-9.,eE+-]|-$")).as_py():
        for pattern, replacement in _FORMATTING:
            cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells
