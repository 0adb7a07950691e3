"""CSV and TSV files as people really save them."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from etils import epath
from pyarrow import csv as arrow

from ed_jax.core.errors import InputError
from ed_jax.data.tables import headers
from ed_jax.data.tables.table import Table

_DELIMITERS = "\t,;|"


def read_delimited(path: epath.Path, header: headers.Header) -> Iterator[Table]:
    """Blocks of rows, with every cell as text. The delimiter is the one that splits the header."""
    encoding = headers.find_encoding(path)
    with headers.open_text(path, encoding) as text:
        top = [line.rstrip("\n")[:100_000] for line in itertools.islice(text, 100)]
    lines, ends = _unwrapped(top)
    rows = [{d: _cells(line, d) for d in _DELIMITERS} for line in lines]
    if not (found := headers.find_header(rows, header)):
        for number, first in enumerate(top, 1):
            if first.strip():
                raise header.absent(f"{path}, line {number}", first)
        raise InputError(f"{path} is empty; add a header, and rows below it.")
    skip, delimiter = ends[found[0]], found[1]
    names = [name.strip() for name in rows[found[0]][delimiter]]
    with headers.open_text(path, encoding) as text:
        tabs = delimiter == "\t" and (len(names) > 1 or ".tsv" in path.name.lower())
        quoting = not tabs or _quotes_cells(itertools.islice(text, skip, None), names)
    with headers.open_text(path, encoding) as text:
        line = 1 + len(list(itertools.islice(text, skip)))
        while lines := text.readlines(headers.BLOCK):
            quoted = quoting and any('"' in own for own in lines)
            starts = _starts(path, lines, text, delimiter, line) if quoted else range(len(lines))
            empty = Table(str(path), names, [], np.array(starts) + line, delimiter=delimiter)
            yield _parse("".join(lines).encode(), empty, quoted)
            line += len(lines)


def _unwrapped(lines: list[str]) -> tuple[list[str], list[int]]:
    """Joins the lines of a quoted cell, as in a wrapped header. Says where each row ends."""
    opened = r"(?:^|(?<=[\t,;|]))" + '"(?:[^"]|"")*"' + r"(?=[\t,;|]|$)"
    text = re.sub(
        opened, lambda cell: cell[0].replace("\n", "\0"), "\n".join(lines), flags=re.MULTILINE
    )
    rows = text.split("\n")
    ends = itertools.accumulate(1 + row.count("\0") for row in rows)
    return [row.replace("\0", " ")[:100_000] for row in rows], list(ends)


def _cells(line: str, delimiter: str, strict: bool = False) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=strict), [])


def _width(names: list[str]) -> int:
    return max(i for i, name in enumerate(names) if name) + 1


def _fits(cells: list[str], width: int) -> bool:
    return not "".join(cells[width:] if len(cells) >= width else cells).strip()


def _quotes_cells(lines: Iterator[str], names: list[str]) -> bool:
    """Many TSVs do not quote, and a text that opens with " would swallow the rows after it."""
    sound, width = True, _width(names)
    for line in lines:
        if line.count("\t") != width - 1 and not _fits(line.split("\t"), width):
            return True
        if sound and '"' in line:
            try:
                sound = len(_cells(line, "\t", strict=True)) == line.count("\t") + 1
            except csv.Error:
                sound = False
    return sound


def _starts(
    path: epath.Path, lines: list[str], rest: IO[str], delimiter: str, first: int
) -> list[int]:
    """Where among `lines` each row starts. Appends the lines that the last one still needs.

    Arrow cannot tell that, and it lets a stray quote swallow rows in silence.
    """

    def more() -> Iterator[str]:
        while line := rest.readline():
            lines.append(line)
            yield line

    source, starts = itertools.chain(lines[:], more()), [0]
    reader = csv.reader(source, delimiter=delimiter, strict=True, skipinitialspace=True)
    try:
        while starts[-1] < len(lines):
            next(reader)
            starts.append(reader.line_num)
    except csv.Error as error:
        raise InputError(
            f"{path}, line {first + starts[-1]}: {error}. Close each quote, write a quote inside "
            f'a quoted text as "", and keep a cell under {csv.field_size_limit():,} characters.'
        ) from None
    return starts[:-1]


def _parse(content: bytes, empty: Table, quoted: bool) -> Table:
    """Fills the columns of a table that has its names and lines."""
    keys, odd = [str(i) for i in range(len(empty.names))], {}

    def set_aside(row: Any) -> str:
        odd[row.number - 1] = row.text
        return "skip"

    syntax = {"quote_char": quoted and '"', "newlines_in_values": quoted}
    read = arrow.read_csv(
        pa.BufferReader(content),
        arrow.ReadOptions(column_names=keys, use_threads=False, block_size=len(content) + 1),
        arrow.ParseOptions(
            delimiter=empty.delimiter,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
            **syntax,
        ),
        arrow.ConvertOptions(column_types=dict.fromkeys(keys, pa.string()), check_utf8=False),
    )
    if len(read) + len(odd) != len(empty):
        raise InputError(
            f"{empty.origin} has a space before a quoted cell of several lines; remove it."
        )
    columns = [_unquoted(x) if quoted else x for x in read.columns]
    width = _width(list(empty.names))
    kept = np.delete(np.arange(len(empty)), list(odd))
    rows = {
        row: _cells(line, empty.delimiter) if quoted else line.split(empty.delimiter)
        for row, line in odd.items()
    }
    wrong = {row: len(cells) for row, cells in rows.items() if not _fits(cells, width)}
    for i in range(width, len(keys)):
        filled = pc.not_equal(pc.utf8_trim_whitespace(columns[i]), "").to_numpy()
        wrong |= dict.fromkeys(kept[filled][:1].tolist(), i + 1)
    if wrong:
        raise InputError(
            f"{empty.at(min(wrong))}: {wrong[min(wrong)]} cells, but the header names {width}. "
            f"Mend the row; a text that holds {empty.delimiter!r} needs double quotes around it."
        )
    for i in range(len(keys)) if rows else ():  # They are blank, or differ only in empty cells.
        cells = pa.array([row[i] if i < len(row) else "" for row in rows.values()])
        columns[i] = pa.chunked_array([*columns[i].chunks, cells]).take(np.argsort([*kept, *rows]))
    return empty.having(columns)


def _unquoted(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Arrow keeps the quotes of a cell that has a space before them."""
    if not pc.any(pc.starts_with(column, " ")).as_py():
        return column
    inner = pc.replace_substring_regex(column, r'^ +"((?:[^"]|"")*)"$', r"\1")
    return pc.if_else(pc.equal(inner, column), column, pc.replace_substring(inner, '""', '"'))
