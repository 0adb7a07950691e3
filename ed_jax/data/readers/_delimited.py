"""CSV and TSV files as people really save them."""

import contextlib
import csv
import functools
import io
import itertools
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from etils import epath

from ed_jax.core.errors import InputError
from ed_jax.data.readers._table import Table
from ed_jax.data.readers._table_parts import (
    Header,
    count_filled,
    find_encoding,
    find_header,
    from_values,
    open_text,
)

_DELIMITERS = "\t,;|"
_BLOCK = 2**22


def read_delimited(path: epath.Path, header: Header) -> Table:
    """Every cell as text. The delimiter is the one that splits the header."""
    opened = functools.partial(open_text, path, find_encoding(path))
    with opened() as text:
        top = [line.rstrip("\n")[:100_000] for line in itertools.islice(text, 100)]
    rows = [{d: _cells(line, d) for d in _DELIMITERS} for line in top]
    if not (found := find_header(rows, header)):
        for number, line in enumerate(top, 1):
            if line.strip():
                raise header.absent(f"{path}, line {number}", line)
        raise InputError(f"{path} is empty; add a header, and rows below it.")
    above, delimiter = found
    names = [name.strip() for name in rows[above][delimiter]]
    parse = functools.partial(_parse, str(path), opened, names, delimiter, above + 1)
    with opened() as text:
        quotes = any('"' in block for block in iter(functools.partial(text.read, _BLOCK), ""))
    if not quotes:
        return parse(None)
    # Arrow lets a stray quote swallow the rows after it, and cannot say where a row starts.
    try:
        lines = _first_lines(str(path), opened, delimiter, above + 1)
    except InputError:
        if delimiter != "\t":
            raise
        with contextlib.suppress(InputError):  # Many TSVs do not quote.
            return parse(None)
        raise
    if delimiter == "\t" and (np.diff(lines) > 1).any():
        with contextlib.suppress(InputError):
            return parse(None)
    return parse(lines[:-1])


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _first_lines(origin: str, opened: Any, delimiter: str, skip: int) -> np.ndarray:
    """The line on which each row starts, and then the one after the last."""
    starts = [skip + 1]
    with opened() as text:
        body = itertools.islice(text, skip, None)
        reader = csv.reader(body, delimiter=delimiter, strict=True, skipinitialspace=True)
        try:
            starts.extend(skip + 1 + reader.line_num for _ in reader)
        except csv.Error as error:
            raise InputError(
                f"{origin}, line {starts[-1]}: {error}. Close each quote, write a quote inside a "
                f'quoted text as "", and keep a cell under {csv.field_size_limit():,} characters.'
            ) from None
    return np.array(starts)


class _Utf8(io.RawIOBase):
    def __init__(self, first: str, rest: IO[str]) -> None:
        self._first, self._rest = first, rest

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        first, self._first = self._first, ""
        return (first + self._rest.read(size // 5)).encode()


def _parse(
    origin: str, opened: Any, names: list[str], delimiter: str, skip: int, lines: np.ndarray | None
) -> Table:
    """With `lines`, from `_first_lines`, cells may be quoted."""
    from pyarrow import csv as arrow

    keys, quoted, odd = [str(i) for i in range(len(names))], lines is not None, {}

    def set_aside(row: Any) -> str:
        odd[row.number - 1] = row.text
        return "skip"

    with opened() as text:
        for _ in range(skip):
            text.readline()
        if not (first := text.readline()):
            return from_values(origin, names, [], [], "line")
        table = arrow.read_csv(
            _Utf8(first, text),
            arrow.ReadOptions(column_names=keys, use_threads=False, block_size=_BLOCK),
            arrow.ParseOptions(
                delimiter=delimiter,
                quote_char=quoted and '"',
                newlines_in_values=quoted,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            arrow.ConvertOptions(column_types=dict.fromkeys(keys, pa.string()), check_utf8=False),
        )
    count = len(table) + len(odd)
    lines = np.arange(count) + skip + 1 if lines is None else lines
    if len(lines) != count:
        raise InputError(f"{origin} has a space before a quoted cell of several lines; remove it.")
    width, mended = max(i for i, name in enumerate(names) if name) + 1, {}
    for row, line in odd.items():
        cells = _cells(line, delimiter) if quoted else line.split(delimiter)
        if count_filled(cells) and (len(cells) < width or count_filled(cells[width:])):
            raise InputError(
                f"{origin}, line {lines[row]}: {len(cells)} cells, but the header names {width}. "
                f"Mend the row; a text that holds {delimiter!r} needs double quotes around it."
            )
        mended[row] = [*cells, *[""] * len(names)][: len(names)]
    columns = [_unquoted(column) if quoted else column for column in table.columns]
    if mended:
        order = np.argsort(np.r_[np.delete(np.arange(count), list(mended)), list(mended)])
        for i, cells in enumerate(zip(*mended.values(), strict=True)):
            columns[i] = pa.chunked_array([*columns[i].chunks, pa.array(cells)]).take(order)
    found = Table(origin, names, columns, lines, delimiter=delimiter)
    for i in range(width, len(names)):
        if (row := pc.index(pc.not_equal(found.texts(i), ""), True).as_py()) >= 0:
            raise InputError(
                f"{found.at(row)}: {i + 1} cells, but the header names {width}. Name that column; "
                f"a text that holds {delimiter!r} needs double quotes around it."
            )
    return found


def _unquoted(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Arrow keeps the quotes of a cell that has a space before them."""
    if not pc.any(spaced := pc.starts_with(column, ' "')).as_py():
        return column
    inner = pc.replace_substring_regex(column, r'^ "((?:[^"]|"")*)"$', r"\1")
    spaced = pc.and_(spaced, pc.not_equal(inner, column))
    return pc.if_else(spaced, pc.replace_substring(inner, '""', '"'), column)
