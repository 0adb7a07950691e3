"""A table in memory, whose cells are read as texts or as numbers."""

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
from ed_jax.data.tables import numerals
from ed_jax.data.tables.numerals import Numbers

_NAMED_MARKS = {"point": ".", "comma": ","}


def plain(name: str) -> str:
    """Returns one key for the spellings of a column's name, such as `Unit price`, `unit_price`."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", name).casefold())


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """The rows of one file, without blank ones.

    Attributes:
      origin: the file, for messages.
      names: the name of each column.
      columns: the cells of each column, as texts or in the type that the file gave them.
      lines: where each row starts in the file, counted in `unit`s.
      unit: what the file is counted in: `line`, `row` or `record`.
      delimiter: what parts the cells of a CSV or TSV file. It is empty for other formats.
      decimal: `point` or `comma`, if the user has named the decimal mark.
      remembered: the `marks` of the table that a run trained on, for columns that show none.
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
        """Returns a copy with other columns, and with any other `fields` replaced."""
        return dataclasses.replace(self, columns=columns, **fields)

    def at(self, row: int) -> str:
        """Names a row, for a message."""
        return f"{self.origin}, {self.unit} {self.lines[row]}"

    def find(self, name: str, key: str) -> int:
        """Returns a column's position. `key` is the config key that names it, for the message."""
        alike = self._positions_by_plain_name.get(plain(name), [])
        matches = [i for i in alike if self.names[i] == name] or alike
        if len(matches) != 1:
            raise InputError(
                f"{self.origin} needs one column {name!r}, for {key}, and has {len(matches)}. Its "
                f"columns are: {', '.join(self.names)[:400]}."
            )
        return matches[0]

    @functools.cached_property
    def _positions_by_plain_name(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            positions.setdefault(plain(name), []).append(index)
        return positions

    def texts(self, index: int) -> pa.ChunkedArray:
        """Returns a column's cells without the space around them. An absent value is empty."""
        column = self.columns[index]
        if not pa.types.is_string(column.type):
            try:
                column = column.cast(pa.string())
            except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
                cells = ["" if x is None else repr(x) for x in column.to_pylist()]
                column = pa.chunked_array([cells], pa.string())
        return pc.utf8_trim_whitespace(column.fill_null(""))

    def numbers(self, index: int) -> Numbers:
        """Returns a column as float64, and which of its cells are no number."""
        column = self.columns[index]
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            values = column.cast(pa.float64(), safe=False).to_numpy()
            return Numbers(values, np.zeros(len(self), bool))
        mark = self._mark_of(index)
        cells = column if pa.types.is_string(column.type) else self.texts(index)
        numbers = numerals.parse_plain(cells, mark)
        if numbers is None:
            return numerals.parse_formatted(self.texts(index), mark)
        return numbers

    def unit_of(self, index: int) -> str:
        """Returns what follows a column's numbers, such as `kg` or `%`, or its type of duration.

        A column in which some numbers are bare, as with `5k` and `800`, has the unit "".
        """
        column = self.columns[index]
        if pa.types.is_duration(column.type):
            return str(column.type)
        if not pa.types.is_string(column.type):
            return ""
        if "" in numerals.units_in(column[:100]):  # This spares most columns the full search.
            return ""
        units = numerals.units_in(column)
        return units[0] if units and "" not in units else ""

    def finite_numbers(self, index: int, remedy: str, unit: str = "") -> np.ndarray:
        """Returns a column as float64 in `unit`s, with NaN for a missing value.

        Any other cell is refused, with the `remedy` as the end of the message.
        """
        values, invalid = (
            self._without_unit(index, unit).numbers(0) if unit else self.numbers(index)
        )
        wrong = invalid | np.isinf(values)
        if wrong.any():
            row = int(wrong.argmax())
            raise InputError(
                f"{self.at(row)}: {self.names[index]} is {self.texts(index)[row].as_py()[:40]!r}, "
                f"which is no finite number. Mend the cell, or {remedy}."
            )
        return values

    def _without_unit(self, index: int, unit: str) -> "Table":
        """Returns a table of this column alone, which keeps the decimal mark of the others."""
        column = self.columns[index]
        if unit.startswith("duration") and pa.types.is_duration(column.type):
            column = column.cast(unit, safe=False)
        elif pa.types.is_string(column.type):
            column = pc.replace_substring_regex(column, rf"(\d)\s?\Q{unit}\E\s*$", r"\1")
        name = plain(self.names[index])
        mark = self.marks.get(name) or self.remembered.get(name, "")
        return self.having([column], names=[self.names[index]], remembered={name: mark})

    @functools.cached_property
    def shown_marks(self) -> dict[int, str]:
        """The decimal mark of each column whose first cells show it, by the column's position."""
        marks = {
            index: numerals.shown_mark(column[:1000])
            for index, column in enumerate(self.columns)
            if pa.types.is_string(column.type)
        }
        return {index: mark for index, mark in marks.items() if mark}

    @functools.cached_property
    def marks(self) -> dict[str, str]:
        """The decimal mark of each column, by its plain name, as far as the file shows it.

        A column that shows none takes that of the others, if they all agree.
        """
        if self.decimal in _NAMED_MARKS:
            return dict.fromkeys(map(plain, self.names), _NAMED_MARKS[self.decimal])
        shown = dict(self.shown_marks)
        if self.delimiter:  # In a text file, floats are columns that were parsed with a point.
            for index, column in enumerate(self.columns):
                if pa.types.is_floating(column.type):
                    shown[index] = "."
        different = set(shown.values())
        if len(different) == 1:
            return dict.fromkeys(map(plain, self.names), different.pop())
        return {plain(name): shown[i] for i, name in enumerate(self.names) if i in shown}

    def _mark_of(self, index: int) -> str:
        """Decides a column's decimal mark, by the surest evidence that there is."""
        mark = _NAMED_MARKS.get(self.decimal) or self.shown_marks.get(index)
        if mark:
            return mark
        cells = self.texts(index)
        marked = cells.filter(
            pc.or_(pc.match_substring(cells, ","), pc.match_substring(cells, "."))
        )
        if not len(marked):
            return "."
        name = plain(self.names[index])
        mark = numerals.shown_mark(marked) or self.marks.get(name) or self.remembered.get(name)
        if mark:
            return mark
        self._refuse_doubtful_mark(index, cells)
        return "."

    def _refuse_doubtful_mark(self, index: int, cells: pa.ChunkedArray) -> None:
        # `1,234` is in doubt anywhere, and `1.234` where semicolons suggest decimal commas.
        signs = ",." if self.delimiter == ";" else ","
        doubtful = pc.match_substring_regex(cells, rf"^[+-]?[1-9]\d{{0,2}}[{signs}]\d{{3}}$")
        row = pc.index(doubtful, True).as_py()
        if row >= 0:
            raise InputError(
                f"{self.at(row)}: {self.names[index]} is {cells[row].as_py()}, in which the mark "
                "may part decimals or thousands. Set data.decimal to point or comma."
            )
