"""Reads CSV and TSV files as people really save them."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from etils import epath
from pyarrow import csv as arrow

from ed_jax.core.errors import InputError
from ed_jax.data.tables import headers
from ed_jax.data.tables.table import Table

_DELIMITERS = "\t,;|"
_QUOTED_CELL = re.compile(r'(?:^|(?<=[\t,;|]))"(?:[^"]++|"")*+"(?=[\t,;|]|$)', re.MULTILINE)


class _Layout(NamedTuple):
    """What a file's header shows. `header_lines` counts it and all lines above it."""

    names: list[str]
    delimiter: str
    header_lines: int


def read_delimited(path: epath.Path, header: headers.Header) -> Iterator[Table]:
    """Yields a file's rows in blocks, with every cell as text."""
    encoding = headers.find_encoding(path)
    names, delimiter, header_lines = _find_layout(path, encoding, header)
    may_quote = True
    if delimiter == "\t" and (len(names) > 1 or ".tsv" in path.name.lower()):
        with headers.open_text(path, encoding) as text:
            may_quote = _tsv_quotes_cells(itertools.islice(text, header_lines, None), names)

    with headers.open_text(path, encoding) as text:
        skipped = list(itertools.islice(text, header_lines))
        first_line = len(skipped) + 1
        while lines := headers.read_block(text):
            quoted = may_quote and any('"' in line for line in lines)
            if quoted:
                starts = np.array(_row_starts(path, lines, text, delimiter, first_line))
            else:
                starts = np.arange(len(lines))
            empty = Table(str(path), names, [], first_line + starts, delimiter=delimiter)
            yield _parse("".join(lines).encode(), empty, quoted)
            first_line += len(lines)


def _find_layout(path: epath.Path, encoding: str, header: headers.Header) -> _Layout:
    """Finds the header, and takes as the delimiter the one that splits it."""
    with headers.open_text(path, encoding) as text:
        top = [line.rstrip("\n") for line in itertools.islice(text, 100)]
    row_texts, last_lines = _join_wrapped_lines(top)
    rows = [{mark: _cells_or_whole(row, mark) for mark in _DELIMITERS} for row in row_texts]
    match = headers.find_header(rows, header)
    if match:
        position, delimiter = match
        names = [name.strip() for name in rows[position][delimiter]]
        return _Layout(names, delimiter, last_lines[position])
    for number, line in enumerate(top, 1):
        if line.strip():
            raise header.absent(f"{path}, line {number}", line)
    raise InputError(f"{path} is empty; add a header, and rows below it.")


def _join_wrapped_lines(lines: list[str]) -> tuple[list[str], list[int]]:
    """Joins the lines of each quoted cell, as in a wrapped header.

    Returns:
      The text of each row, and the number of the line on which it ends.
    """
    # A NUL stands for each line end within quotes, so that those can be counted.
    text = _QUOTED_CELL.sub(lambda cell: cell[0].replace("\n", "\0"), "\n".join(lines))
    rows = text.split("\n")
    last_lines = itertools.accumulate(1 + row.count("\0") for row in rows)
    return [row.replace("\0", " ") for row in rows], list(last_lines)


def _cells(line: str, delimiter: str, strict: bool = False) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=strict), [])


def _cells_or_whole(line: str, delimiter: str) -> list[str]:
    """Splits a line at a character that may not be its delimiter."""
    try:
        return _cells(line, delimiter)
    except csv.Error:  # A wide table's row, left in one piece, is past csv's limit for a cell.
        return [line]


def _width(names: Sequence[str]) -> int:
    """Counts the columns up to the last that has a name."""
    return max(i for i, name in enumerate(names) if name) + 1


def _fits(cells: list[str], width: int) -> bool:
    """Returns whether a row has `width` cells and only blank ones after them, or is all blank."""
    must_be_blank = cells[width:] if len(cells) >= width else cells
    return not "".join(must_be_blank).strip()


def _tsv_quotes_cells(lines: Iterator[str], names: list[str]) -> bool:
    """Returns whether quotes in a TSV file enclose cells, and are not ordinary characters.

    Many TSVs do not quote, and a text that opens with " would swallow the rows after it.
    """
    width = _width(names)
    well_quoted = True
    for line in lines:
        needs_quotes = line.count("\t") != width - 1 and not _fits(line.split("\t"), width)
        if needs_quotes:
            return True
        if well_quoted and '"' in line:
            try:
                well_quoted = len(_cells(line, "\t", strict=True)) == line.count("\t") + 1
            except csv.Error:
                well_quoted = False
    return well_quoted


def _row_starts(
    path: epath.Path, lines: list[str], rest: IO[str], delimiter: str, first_line: int
) -> list[int]:
    """Finds where among `lines` each row starts, and appends those that the last row still needs.

    Arrow cannot tell where rows start, and it lets a stray quote swallow rows in silence.
    """

    def further_lines() -> Iterator[str]:
        while line := rest.readline():
            lines.append(line)
            yield line

    source = itertools.chain(lines.copy(), further_lines())
    reader = csv.reader(source, delimiter=delimiter, strict=True, skipinitialspace=True)
    starts = [0]
    try:
        while starts[-1] < len(lines):
            next(reader)
            starts.append(reader.line_num)
    except csv.Error as error:
        raise InputError(
            f"{path}, line {first_line + starts[-1]}: {error}. Close each quote, write a quote "
            'inside a quoted text as "", and keep a cell under '
            f"{csv.field_size_limit():,} characters."
        ) from None
    return starts[:-1]


def _parse(content: bytes, empty: Table, quoted: bool) -> Table:
    """Fills the columns of a table that has only its names and lines."""
    columns, odd_lines = _read_with_arrow(content, empty, quoted)
    odd_rows = {
        row: _cells(line, empty.delimiter) if quoted else line.split(empty.delimiter)
        for row, line in odd_lines.items()
    }
    regular_rows = np.delete(np.arange(len(empty)), list(odd_rows))
    _check_widths(empty, columns, regular_rows, odd_rows)
    if not odd_rows:
        return empty.having(columns)

    # The odd rows are blank, or differ from the others only in empty cells, so they are put back.
    file_order = np.argsort([*regular_rows, *odd_rows])
    merged = []
    for i, column in enumerate(columns):
        odd_cells = pa.array([cells[i] if i < len(cells) else "" for cells in odd_rows.values()])
        merged.append(pa.chunked_array([*column.chunks, odd_cells]).take(file_order))
    return empty.having(merged)


def _read_with_arrow(
    content: bytes, empty: Table, quoted: bool
) -> tuple[list[pa.ChunkedArray], dict[int, str]]:
    """Returns the columns of the rows that are as wide as the header, and the other rows' texts."""
    odd_lines = {}

    def set_aside(row: Any) -> str:
        odd_lines[row.number - 1] = row.text
        return "skip"

    keys = [str(i) for i in range(len(empty.names))]
    parsed = arrow.read_csv(
        pa.BufferReader(content),
        arrow.ReadOptions(column_names=keys, use_threads=False, block_size=len(content) + 1),
        arrow.ParseOptions(
            delimiter=empty.delimiter,
            quote_char='"' if quoted else False,
            newlines_in_values=quoted,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        arrow.ConvertOptions(column_types=dict.fromkeys(keys, pa.string()), check_utf8=False),
    )
    if len(parsed) + len(odd_lines) != len(empty):
        raise InputError(
            f"{empty.origin} has a space before a quoted cell of several lines; remove it."
        )
    if quoted:
        return [_unquoted(column) for column in parsed.columns], odd_lines
    return parsed.columns, odd_lines


def _check_widths(
    empty: Table,
    columns: list[pa.ChunkedArray],
    regular_rows: np.ndarray,
    odd_rows: dict[int, list[str]],
) -> None:
    """Refuses the first row that lacks cells, or fills one after the last column with a name."""
    width = _width(empty.names)
    wrong_widths = {row: len(cells) for row, cells in odd_rows.items() if not _fits(cells, width)}
    for i in range(width, len(columns)):
        filled = pc.not_equal(pc.utf8_trim_whitespace(columns[i]), "").to_numpy()
        if filled.any():
            wrong_widths[int(regular_rows[filled][0])] = i + 1
    if wrong_widths:
        row = min(wrong_widths)
        raise InputError(
            f"{empty.at(row)}: {wrong_widths[row]} cells, but the header names {width}. "
            f"Mend the row; a text that holds {empty.delimiter!r} needs double quotes around it."
        )


def _unquoted(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Removes the quotes that Arrow keeps when a cell has a space before them."""
    if not pc.any(pc.starts_with(column, " ")).as_py():
        return column
    inner = pc.replace_substring_regex(column, r'^ +"((?:[^"]|"")*)"$', r"\1")
    return pc.if_else(pc.equal(inner, column), column, pc.replace_substring(inner, '""', '"'))
