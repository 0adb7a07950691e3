"""Labelled texts by row, and the usual names of their columns."""

import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from etils import epath

from ed_jax.core.errors import InputError
from ed_jax.data.tables.headers import Header
from ed_jax.data.tables.labels import USUAL_NAMES
from ed_jax.data.tables.table import Table, plain

# The usual names of the columns of a pair of texts, or of one text, in order of preference.
TEXT_COLUMNS = (
    ("sentence1", "sentence2"), ("text1", "text2"), ("texta", "textb"), ("sentencea", "sentenceb"),
    ("premise", "hypothesis"), ("question1", "question2"), ("question", "sentence"),
    ("1string", "2string"), ("text",), ("sentence",),
)  # fmt: skip
_ID_COLUMNS = ("", "id", "idx", "index", "unnamed0")
_ROWS_AT_A_TIME = 4096

Record = tuple[int, list[str]]  # The line on which a row starts, and its cells.


class Row(NamedTuple):
    """One example of a table, with its line in the file."""

    line: int
    texts: tuple[str, ...]
    label: str


class Columns(NamedTuple):
    """The names of the columns to read. Empty ones are found by their usual names."""

    texts: tuple[str, ...] = ()
    label: str = ""

    def locate(self, header: Sequence[str], *, guess: bool = True) -> list[int] | None:
        """Returns the positions of the texts and then of the label, or None if any is missing.

        With `guess`, a lone other column is the text, whatever its name.
        """
        names = [plain(name) for name in header]
        label_options = [plain(self.label)] if self.label else USUAL_NAMES
        label = next((name for name in label_options if name in names), None)
        if not label:
            return None
        for texts in self._text_options(names, label, guess):
            wanted = (*texts, label)
            if all(names.count(name) == 1 for name in wanted):
                return [names.index(name) for name in wanted]
        return None

    def _text_options(self, names: list[str], label: str, guess: bool) -> list[tuple[str, ...]]:
        """Lists the names that the texts' columns may have, in order of preference."""
        if self.texts:
            return [tuple(map(plain, self.texts))]
        options: list[tuple[str, ...]] = list(TEXT_COLUMNS)
        others = tuple(name for name in names if name != label and name not in _ID_COLUMNS)
        if guess and len(others) == 1:
            options.append(others)
        return options


def usual_texts(names: Iterable[str]) -> tuple[str, ...]:
    """Returns the first entry of `TEXT_COLUMNS` that is among these names, or an empty tuple."""
    present = set(names)
    return next((texts for texts in TEXT_COLUMNS if set(texts) <= present), ())


def _clean(cell: str) -> str:
    return unicodedata.normalize("NFC", cell).strip()


class Cells(Sequence[tuple[str, ...]]):
    """Some columns' texts by row. They become Python's strings only when they are asked for."""

    def __init__(self, table: Table, positions: Sequence[int]) -> None:
        self._table = table
        self._positions = positions

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return self[index : index + 1][0]
        part = self._table.having([column[index] for column in self._table.columns])
        columns = [part.texts(position).to_pylist() for position in self._positions]
        return [tuple(map(_clean, row)) for row in zip(*columns, strict=True)]

    def __iter__(self) -> Iterator[tuple[str, ...]]:
        for start in range(0, len(self), _ROWS_AT_A_TIME):
            yield from self[start : start + _ROWS_AT_A_TIME]


def text_header(columns: Columns) -> Header:
    """Describes the header of a table of texts: how to recognise it, and what to say without it."""
    texts = ", ".join(columns.texts) if columns.texts else "text (or text1, text2)"
    label = columns.label or "label"
    return Header(
        lambda cells, first: columns.locate(cells, guess=first),
        f"the columns {texts}, {label}, once each",
        "Add such a header, or set data.text_columns and data.label_column.",
    )


def locate_columns(table: Table, columns: Columns) -> list[int]:
    """Returns the positions of a table's texts and then of its label, or says what is expected."""
    positions = columns.locate(table.names)
    if not positions:
        raise text_header(columns).absent(table.origin, ", ".join(table.names))
    return positions


def make_row(path: epath.Path, line: int, cells: Sequence[str]) -> Row:
    """Makes a row from cells that hold its texts and, last, its label. None may be empty."""
    *texts, label = map(_clean, cells)
    if not label or not all(texts):
        missing = "a text" if label else "the label"
        raise InputError(f"{path}, line {line}: {missing} is empty; fill it in, or remove the row.")
    return Row(line, tuple(texts), sys.intern(label))


def split_lines(text: str, delimiter: str, first_line: int = 1) -> list[Record]:
    """Splits each line that is not blank into cells, with quotes as ordinary characters."""
    records = []
    for number, line in enumerate(text.split("\n"), first_line):
        if line.replace(delimiter, "").strip():
            records.append((number, line.split(delimiter)))
    return records
