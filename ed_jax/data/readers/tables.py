"""Reads labelled texts from CSV, TSV and JSON Lines files, as people really save them."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from etils import epath

from ed_jax import storage
from ed_jax.core.errors import InputError

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
TEXT_COLUMNS = (
    ("sentence1", "sentence2"), ("text1", "text2"), ("texta", "textb"), ("sentencea", "sentenceb"),
    ("premise", "hypothesis"), ("question1", "question2"), ("question", "sentence"),
    ("1string", "2string"), ("text",), ("sentence",),
)  # fmt: skip
_LABEL_COLUMNS = ("label", "labels", "goldlabel", "class", "target", "category", "sentiment")
_ID_COLUMNS = ("", "id", "idx", "index", "unnamed0")
_DELIMITERS = "\t,;|"
_MAX_TITLE_LINES = 20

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
        names = [_plain(name) for name in header]
        labels = [_plain(self.label)] if self.label else _LABEL_COLUMNS
        label = next((name for name in labels if name in names), None)
        others = tuple(name for name in names if name != label and name not in _ID_COLUMNS)
        options = [*TEXT_COLUMNS, others[:1] if guess and len(others) == 1 else ()]
        for texts in [tuple(map(_plain, self.texts))] if self.texts else options:
            if label and texts and all(names.count(name) == 1 for name in (*texts, label)):
                return [names.index(name) for name in (*texts, label)]
        return None


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", name).casefold())


def read_table(path: epath.Path, columns: Columns = Columns()) -> list[Row]:
    """Every row of a file. Only blank rows, and lines above the header, are passed over."""
    text = storage.read_text(path)
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        rows = list(_json_rows(path, text, columns))
    else:
        rows = _delimited_rows(path, text, columns)
    if not rows:
        raise InputError(f"{path} holds no examples; add rows with a text and a label.")
    return rows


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


def _delimited_rows(path: epath.Path, text: str, columns: Columns) -> list[Row]:
    lines = text.split("\n")
    number, delimiter, header, positions = _find_header(path, lines, columns)
    width = max(i for i, name in enumerate(header) if name.strip() or i in positions) + 1

    def fits(cells: list[str]) -> bool:
        return len(cells) >= width and not "".join(cells[width:]).strip()

    body = "\n".join(lines[number:])
    literal = split_lines(body, delimiter, number + 1) if delimiter == "\t" else []
    # Many TSVs do not quote, and a text that opens with " would swallow the rows after it.
    unquoted = bool(literal) and all(fits(cells) for _, cells in literal)
    try:
        records = _split_quoted(path, body, delimiter, number + 1)
    except InputError:
        if not unquoted:
            raise
        records = literal
    if unquoted and [len(cells) for _, cells in records] != [len(cells) for _, cells in literal]:
        records = literal

    rows = []
    for line, cells in records:
        if not fits(cells):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells, but the header names {width}. Mend the "
                f"row; a text that holds {delimiter!r} needs double quotes around it."
            )
        if all(_plain(cells[i]) == _plain(header[i]) for i in positions):
            raise InputError(f"{path}, line {line}: the header is repeated; remove that line.")
        rows.append(make_row(path, line, [cells[i] for i in positions]))
    return rows


def _find_header(
    path: epath.Path, lines: Sequence[str], columns: Columns
) -> tuple[int, str, list[str], list[int]]:
    """The header's line number, the delimiter, the header and the columns' positions."""
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    first = None
    for _, (number, line) in zip(range(_MAX_TITLE_LINES), filled, strict=False):
        first = first or (number, line)
        for delimiter in _DELIMITERS:
            header = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))
            # Below other rows, a guess could take an example for the header.
            guess = not any(_width(above, delimiter) > 1 for above in lines[: number - 1])
            if positions := columns.locate(header, guess=guess):
                return number, delimiter, header, positions
    if first is None:
        raise InputError(f"{path} is empty; add a header, and rows with a text and a label.")
    raise _no_columns(path, *first, columns)


def _width(line: str, delimiter: str) -> int:
    return sum(bool(cell.strip()) for cell in line.split(delimiter))


def _no_columns(path: epath.Path, line: int, found: str, columns: Columns) -> InputError:
    wanted = ", ".join([*(columns.texts or ["text (or text1, text2)"]), columns.label or "label"])
    return InputError(
        f"{path}, line {line}: expected the columns {wanted}, once each, but found "
        f"{found[:100]!r}. Add such a header, or set data.text_columns and data.label_column."
    )


def _split_quoted(path: epath.Path, text: str, delimiter: str, first_line: int) -> list[Record]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True)
    records, line = [], first_line
    try:
        for cells in reader:
            if "".join(cells).strip():
                records.append((line, cells))
            line = first_line + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: {error}. Close each quote, write a quote inside a quoted text "
            f'as "", and keep a cell under {csv.field_size_limit():,} characters.'
        ) from None
    return records


def _json_rows(path: epath.Path, text: str, columns: Columns) -> Iterator[Row]:
    expected = None
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if not isinstance(record, dict):
            raise InputError(f"{path}, line {number}: not a JSON object; write one on each line.")
        keys = list(record)
        positions = (expected or columns).locate(keys)
        if positions is None:
            raise _no_columns(path, number, ", ".join(keys), expected or columns)
        *texts, label = names = [keys[i] for i in positions]
        expected = Columns(tuple(texts), label)
        yield make_row(path, number, [_json_cell(path, number, record[key]) for key in names])


def _json_cell(path: epath.Path, line: int, value: Any) -> str:
    if isinstance(value, dict | list):
        raise InputError(f"{path}, line {line}: a text or a label must be one value, not several.")
    return "" if value is None or value != value else str(value)
