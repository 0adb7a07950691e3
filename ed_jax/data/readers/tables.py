"""Reads labelled texts from tables."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from etils import epath

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.data.readers._labels import USUAL_NAMES
from ed_jax.data.readers._table import Table, plain
from ed_jax.data.readers._table_files import open_table
from ed_jax.data.readers._table_parts import Header

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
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


def read_table(path: epath.Path, columns: Columns = Columns()) -> list[Row]:
    """Every row of a file. Only blank rows, and lines above the header, are passed over."""
    table, positions = _open(path, columns)
    cells = zip(*(table.texts(i).to_pylist() for i in positions), strict=True)
    return [make_row(path, int(n), row) for n, row in zip(table.lines, cells, strict=True)]


def _open(path: epath.Path, columns: Columns, decimal: str = "") -> tuple[Table, list[int]]:
    storage._check_file(path, storage.MAX_TEXT_BYTES)
    wanted = ", ".join([*(columns.texts or ["text (or text1, text2)"]), columns.label or "label"])
    header = Header(
        lambda cells, first: columns.locate(cells, guess=first),
        f"the columns {wanted}, once each",
        "Add such a header, or set data.text_columns and data.label_column.",
    )
    table = open_table(path, header, decimal)
    if not (positions := columns.locate(table.names)):
        raise header.absent(str(path), ", ".join(table.names))
    return table, positions


def make_row(path: epath.Path, line: int, cells: Sequence[str]) -> Row:
    """A row from its texts and, last, its label."""
    *texts, label = (unicodedata.normalize("NFC", cell).strip() for cell in cells)
    if not label or not all(texts):
        missing = "a text" if label else "the label"
        raise InputError(f"{path}, line {line}: {missing} is empty; fill it in, or remove the row.")
    return Row(line, tuple(texts), label)


def split_lines(text: str, delimiter: str, first_line: int = 1) -> list[Record]:
    """One row for each line that is not blank, with quotes as ordinary characters."""
    lines = enumerate(text.split("\n"), first_line)
    return [(n, line.split(delimiter)) for n, line in lines if line.replace(delimiter, "").strip()]
