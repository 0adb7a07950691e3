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

TEXT_COLUMNS = (
    ("sentence1", "sentence2"), ("text1", "text2"), ("texta", "textb"), ("sentencea", "sentenceb"),
    ("premise", "hypothesis"), ("question1", "question2"), ("question", "sentence"),
    ("1string", "2string"), ("text",), ("sentence",),
)  # fmt: skip
_ID_COLUMNS = ("", "id", "idx", "index", "unnamed0")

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
        """The positions of the texts and then of the label, or None if they are not all there.

        With `guess`, a lone other column is the text, whatever its name.
        """
        names = [plain(name) for name in header]
        labels = [plain(self.label)] if self.label else USUAL_NAMES
        label = next((name for name in labels if name in names), None)
        others = tuple(name for name in names if name != label and name not in _ID_COLUMNS)
        options = [*TEXT_COLUMNS, others[:1] if guess and len(others) == 1 else ()]
        for texts in [tuple(map(plain, self.texts))] if self.texts else options:
            if label and texts and all(names.count(name) == 1 for name in (*texts, label)):
                return [names.index(name) for name in (*texts, label)]
        return None


def usual_texts(names: Iterable[str]) -> tuple[str, ...]:
    """The first entry of `TEXT_COLUMNS` that is among these names, or nothing."""
    present = set(names)
    return next((own for own in TEXT_COLUMNS if set(own) <= present), ())


class Cells(Sequence[tuple[str, ...]]):
    """Some columns' texts by row. They become Python's strings only when they are asked for."""

    def __init__(self, table: Table, positions: Sequence[int]) -> None:
        self._table, self._positions = table, positions

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return self[index : index + 1][0]
        part = self._table.having([column[index] for column in self._table.columns])
        cells = zip(*(part.texts(i).to_pylist() for i in self._positions), strict=True)
        return [tuple(unicodedata.normalize("NFC", x).strip() for x in row) for row in cells]

    def __iter__(self) -> Iterator[tuple[str, ...]]:
        for start in range(0, len(self), 4096):
            yield from self[start : start + 4096]


def text_header(columns: Columns) -> Header:
    """How to know the header of a table of texts."""
    wanted = ", ".join([*(columns.texts or ["text (or text1, text2)"]), columns.label or "label"])
    return Header(
        lambda cells, first: columns.locate(cells, guess=first),
        f"the columns {wanted}, once each",
        "Add such a header, or set data.text_columns and data.label_column.",
    )


def locate_columns(table: Table, columns: Columns) -> list[int]:
    """`Columns.locate` in a table, or an error that says what is expected."""
    if not (positions := columns.locate(table.names)):
        raise text_header(columns).absent(table.origin, ", ".join(table.names))
    return positions


def make_row(path: epath.Path, line: int, cells: Sequence[str]) -> Row:
    """A row from its texts and, last, its label."""
    *texts, label = (unicodedata.normalize("NFC", cell).strip() for cell in cells)
    if not label or not all(texts):
        missing = "a text" if label else "the label"
        raise InputError(f"{path}, line {line}: {missing} is empty; fill it in, or remove the row.")
    return Row(line, tuple(texts), sys.intern(label))


def split_lines(text: str, delimiter: str, first_line: int = 1) -> list[Record]:
    """One row for each line that is not blank, with quotes as ordinary characters."""
    lines = enumerate(text.split("\n"), first_line)
    return [(n, line.split(delimiter)) for n, line in lines if line.replace(delimiter, "").strip()]
