"""A table in memory, whose cells are read as texts or as numbers."""

import contextlib
import dataclasses
import functools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ed_jax.core.errors import InputError

_ERRORS = ("#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#nv")
# Marks for a missing value. Those that only numbers have could be a category: `none`, `NA`.
MISSING = ("", "?", "nan", "n/a", "null", "<na>", "\\n", *_ERRORS)
MISSING_NUMBER = (*MISSING, "na", "none", "-", "--", "–", "—", ".")
_UNIT = r"^\s*[-+−]?[\d.,]*\d\s?(?P<unit>(?:[a-zA-Zµμ%°][^\d\s]*)?)\s*$"
_NAMED_MARKS = {"point": ".", "comma": ","}
_GROUPS = {".": ",", ",": "."}


def plain(name: str) -> str:
    """One key for the spellings of a column's name."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", name).casefold())


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """The rows of one file, without blank ones.

    Attributes:
      lines: where each row starts in the file, counted in `unit`s.
      delimiter: that of a text file.
      decimal: `point` or `comma`, if the user has named the decimal mark.
      remembered: a run's `marks`, for columns that do not show their own.
    """

    origin: str
    names: Sequence[str]
    columns: Sequence[pa.ChunkedArray]
    lines: np.ndarray
    unit: str = "line"
    delimiter: str = ""
    decimal: str = ""
    remembered: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.lines)

    def having(self, columns: Sequence[pa.ChunkedArray], **fields: Any) -> "Table":
        return dataclasses.replace(self, columns=columns, **fields)

    def at(self, row: int) -> str:
        """Names a row, for a message."""
        return f"{self.origin}, {self.unit} {self.lines[row]}"

    def find(self, name: str, key: str) -> int:
        """A column's position. `key` is the config key that names it."""
        found = [i for i, own in enumerate(self.names) if own == name]
        found = found or [i for i, own in enumerate(self.names) if plain(own) == plain(name)]
        if len(found) != 1:
            raise InputError(
                f"{self.origin} needs one column {name!r}, for {key}, and has {len(found)}. Its "
                f"columns are: {', '.join(self.names)[:400]}."
            )
        return found[0]

    def texts(self, index: int) -> pa.ChunkedArray:
        """A column's cells without the space around them. An absent value is empty."""
        column = self.columns[index]
        if not pa.types.is_string(column.type):
            try:
                column = column.cast(pa.string())
            except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
                cells = ["" if x is None else repr(x) for x in column.to_pylist()]
                column = pa.chunked_array([cells], pa.string())
        return pc.utf8_trim_whitespace(column.fill_null(""))

    def numbers(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """A column as float64, with NaN for a missing value; and which cells are no number."""
        column = self.columns[index]
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            return column.cast(pa.float64(), safe=False).to_numpy(), np.zeros(len(self), bool)
        mark = self._mark_of(index)
        given = column if pa.types.is_string(column.type) else self.texts(index)
        with contextlib.suppress(pa.ArrowInvalid):  # Plain numbers need no regular expression.
            cells = pc.if_else(pc.is_in(given, pa.array(["", "NA", "?"])), None, given)
            if mark == ",":
                cells = pc.replace_substring(pc.replace_substring(cells, ".", "!"), ",", ".")
            return cells.cast(pa.float64()).to_numpy(), np.zeros(len(self), bool)
        coded = self.texts(index).combine_chunks().dictionary_encode()
        rows, cells = coded.indices.to_numpy(), _bare(coded.dictionary)
        valid = pc.match_substring_regex(cells, _number(mark))
        cells = pc.replace_substring(pc.replace_substring(cells, _GROUPS[mark], ""), ",", ".")
        values = pc.if_else(valid, cells, None).cast(pa.float64()).to_numpy(zero_copy_only=False)
        missing = pc.is_in(pc.utf8_lower(coded.dictionary), pa.array(MISSING_NUMBER))
        return values[rows], ~pc.or_(valid, missing).to_numpy(zero_copy_only=False)[rows]

    def unit_of(self, index: int) -> str:
        """What follows its numbers, such as `kg` or `%`. None if some are bare: `5k` and `800`."""
        if pa.types.is_duration(self.columns[index].type):
            return str(self.columns[index].type)
        for cells in self.columns[index][:100], self.columns[index]:
            if not pa.types.is_string(cells.type):
                return ""
            found = pc.extract_regex(cells, _UNIT).drop_null()
            units = pc.unique(pc.struct_field(found, "unit")).to_pylist()
            if "" in units:
                return ""
        return next(iter(units), "")

    def finite_numbers(self, index: int, remedy: str, unit: str = "") -> np.ndarray:
        """A column as float64, in which every cell must be a number or missing."""
        columns = list(self.columns)
        if unit.startswith("duration") and pa.types.is_duration(columns[index].type):
            columns[index] = columns[index].cast(unit, safe=False)
        elif unit and pa.types.is_string(columns[index].type):
            columns[index] = pc.replace_substring_regex(
                columns[index], rf"(\d)\s?\Q{unit}\E\s*$", r"\1"
            )
        values, wrong = (self.having(columns) if unit else self).numbers(index)
        if (wrong := wrong | np.isinf(values)).any():
            row = int(wrong.argmax())
            raise InputError(
                f"{self.at(row)}: {self.names[index]} is {self.texts(index)[row].as_py()[:40]!r}, "
                f"which is no finite number. Mend the cell, or {remedy}."
            )
        return values

    @functools.cached_property
    def _marks(self) -> dict[int, str]:
        """The decimal mark of each column whose first cells show it."""
        strings = (i for i, column in enumerate(self.columns) if pa.types.is_string(column.type))
        return {i: mark for i in strings if (mark := _shown_mark(self.columns[i][:1000]))}

    @functools.cached_property
    def marks(self) -> dict[str, str]:
        """The decimal mark that the file shows for each column: its own, or else the others'."""
        if mark := _NAMED_MARKS.get(self.decimal):
            return dict.fromkeys(map(plain, self.names), mark)
        parsed = (i for i, x in enumerate(self.columns) if pa.types.is_floating(x.type))
        own = dict.fromkeys(parsed if self.delimiter else (), ".") | self._marks
        shared = set(own.values()).pop() if len(set(own.values())) == 1 else ""
        return {plain(name): m for i, name in enumerate(self.names) if (m := own.get(i, shared))}

    def _mark_of(self, index: int) -> str:
        if mark := _NAMED_MARKS.get(self.decimal) or self._marks.get(index):
            return mark
        cells = self.texts(index)
        marked = cells.filter(pc.or_(*(pc.match_substring(cells, sign) for sign in ",.")))
        if not len(marked) or (mark := _shown_mark(marked)):
            return mark or "."
        if mark := {**self.remembered, **self.marks}.get(plain(self.names[index]), ""):
            return mark
        # `1,234` is in doubt anywhere, and `1.234` where semicolons suggest decimal commas.
        doubtful = rf"^[+-]?[1-9]\d{{0,2}}[,{'.' * (self.delimiter == ';')}]\d{{3}}$"
        if (row := pc.index(pc.match_substring_regex(cells, doubtful), True).as_py()) >= 0:
            raise InputError(
                f"{self.at(row)}: {self.names[index]} is {cells[row].as_py()}, in which the mark "
                "may part decimals or thousands. Set data.decimal to point or comma."
            )
        return "."


def _number(mark: str) -> str:
    whole = rf"[1-9]\d{{0,2}}(\{_GROUPS[mark]}\d{{3}})+|\d+"
    return rf"(?i)^[+-]?((({whole})(\{mark}\d*)?|\{mark}\d+)(e[+-]?\d+)?|inf)$"


def _bare(cells: pa.Array) -> pa.Array:
    """Without what a spreadsheet's format adds to a number."""
    if pc.any(pc.match_substring_regex(cells, r"[^0-9.,eE+-]|-$")).as_py():
        for pattern, rest in (
            (r"\s*[$€£¥%]\s*|^'", ""),
            (r"(\d)[ '’\x{a0}\x{202f}](\d{3})\b", r"\1\2"),
            (r"(\d)[ '’\x{a0}\x{202f}](\d{3})\b", r"\1\2"),
            (r"^\(([\d.,]+)\)$|^([\d.,]+)-$", r"-\1\2"),
            ("−", "-"),
        ):
            cells = pc.replace_substring_regex(cells, pattern, rest)
    return cells


def _shown_mark(cells: pa.ChunkedArray) -> str:
    """The mark under which more of them are numbers, if either."""
    cells = _bare(pc.utf8_trim_whitespace(cells.fill_null("")))
    cells = pc.replace_substring_regex(cells, r"(\d)\s?[a-zA-Zµμ°][^\d\s]*$", r"\1")  # A unit.
    point, comma = (
        pc.sum(pc.match_substring_regex(cells, _number(mark)), min_count=0).as_py() for mark in ".,"
    )
    return "" if point == comma else "." if point > comma else ","
