"""Reads CSV, TSV, JSON, JSON lines, Parquet and `.xlsx`, gzipped or not, into Arrow."""

import concurrent.futures
import csv
import dataclasses
import gzip
import io
import math
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from etils import epath

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.data.sources import standard_split_name
from ed_jax.data.tables.delimited import read_delimited
from ed_jax.data.tables.headers import (
    Header,
    as_text,
    count_filled,
    find_header,
    from_values,
    open_bytes,
)
from ed_jax.data.tables.json_rows import read_json
from ed_jax.data.tables.table import Table

_PLAIN_TEXT = (".csv", ".tsv", ".jsonl", ".ndjson")
_JSON = (".json", ".jsonl", ".ndjson")
_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", *_JSON)
_MAX_WORKBOOK_BYTES = 2**28


def table_suffix(path: epath.Path) -> str:
    """Returns a table's suffix without `.gz`, or "" for any other file."""
    name = path.name.lower().removesuffix(".gz")
    return next((suffix for suffix in _SUFFIXES if name.endswith(suffix)), "")


def find_splits(root: epath.Path) -> dict[str, epath.Path]:
    """Finds the file of each split. A lone file is all the data."""
    files = [root]
    if root.is_dir():
        files = [file for file in storage.visible_children(root) if table_suffix(file)]
    if len(files) > 1:
        files = _without_companions(files)
    if len(files) == 1:
        return {"train": files[0]}
    splits: dict[str, epath.Path] = {}
    for file in files:
        names = _splits_in(file)
        if len(names) != 1 or names <= set(splits):
            raise InputError(
                f"Cannot tell which split {file} is. Keep one file each with train, val (or dev) "
                "and test in its name, or set data.path to a single file."
            )
        splits[names.pop()] = file
    return splits


def _without_companions(files: list[epath.Path]) -> list[epath.Path]:
    """Drops the files that only accompany the data, such as `train.xlsx` beside `train.csv`.

    Beside plain text files, others count only if they add a split. That always holds for `.json`.
    """
    plain_files = [file for file in files if file.suffix.lower() in _PLAIN_TEXT]
    covered = {split for file in plain_files for split in _splits_in(file)}
    kept = []
    for file in files:
        optional = file not in plain_files and (bool(plain_files) or table_suffix(file) == ".json")
        if not optional or _splits_in(file) - covered:
            kept.append(file)
    return kept


def _splits_in(file: epath.Path) -> set[str]:
    """Returns the splits that words in a file's name stand for."""
    splits = (standard_split_name(word) for word in re.split(r"[\W_]", file.name))
    return {split for split in splits if split}


def open_table(
    path: epath.Path,
    header: Header,
    numbers: bool = False,
    *,
    decimal: str = "",
    remembered: Mapping[str, str] | None = None,
) -> Table:
    """Reads every row of a file. Only blank rows, and lines above the header, are passed over.

    Args:
      path: the file.
      header: how to recognise its header.
      numbers: whether columns that begin with decimal fractions are parsed as they are read.
      decimal: `point` or `comma`, if the user has named the decimal mark.
      remembered: the decimal marks of the table that a run trained on.
    """
    blocks: list[Table] = []
    first_marks: dict[int, str] = {}
    size = 0
    for block in _read_ahead(stream_table(path, header, decimal=decimal, remembered=remembered)):
        if not blocks:
            first_marks = block.shown_marks
        if numbers and decimal != "comma":
            with_points = [index for index, mark in first_marks.items() if mark == "."]
            blocks.append(_parse_columns(block, with_points))
        else:
            blocks.append(block)
        size += sum(column.nbytes for column in blocks[-1].columns)
        if size > storage.max_data_bytes():
            raise InputError(f"{path} unpacks to over a quarter of memory; use a part of it.")
    columns = [_join_column(blocks, index) for index in range(len(blocks[-1].names))]
    return blocks[-1].having(columns, lines=np.concatenate([block.lines for block in blocks]))


def _read_ahead(blocks: Iterator[Table]) -> Iterator[Table]:
    """Reads the next block on another core while one is used."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, blocks, None)
        while block := coming.result():
            coming = pool.submit(next, blocks, None)
            yield block


def _parse_columns(block: Table, indices: list[int]) -> Table:
    """Replaces these columns by floats, where all their cells are numbers with a decimal point."""
    columns = list(block.columns)
    with_point = dataclasses.replace(block, decimal="point")
    for index in indices:
        values, invalid = with_point.numbers(index)
        # Percentages stay texts, so that their unit still shows.
        has_percent = "%" in str(columns[index][:20].to_pylist())
        if not invalid.any() and not has_percent:
            columns[index] = pa.chunked_array([values])
    return block.having(columns)


def _join_column(blocks: list[Table], index: int) -> pa.ChunkedArray:
    """Joins a column's blocks, as texts if they differ in type."""
    parts = []
    for block in blocks:
        if index < len(block.names):
            parts.append(block.columns[index])
        else:  # In JSON, a column can appear late.
            parts.append(pa.chunked_array([pa.nulls(len(block))]))
    if len({part.type for part in parts}) > 1:
        parts = [part.cast(pa.string()) for part in parts]
    return pa.chunked_array([chunk for part in parts for chunk in part.chunks], parts[0].type)


def stream_table(
    path: epath.Path,
    header: Header,
    *,
    decimal: str = "",
    remembered: Mapping[str, str] | None = None,
) -> Iterator[Table]:
    """Yields a file's rows in blocks, none of which is empty. See `open_table` for arguments."""
    storage.check_file(path, math.inf)
    count = 0
    try:
        for block in _read_blocks(path, header):
            filled = _without_blank_rows(block)
            if len(filled):
                count += len(filled)
                yield dataclasses.replace(filled, decimal=decimal, remembered=remembered or {})
    except UnicodeError:
        raise InputError(f"{path} is not readable as text; save the file as UTF-8.") from None
    except (pa.ArrowException, gzip.BadGzipFile, EOFError, zlib.error, csv.Error) as error:
        raise InputError(f"Cannot read {path} ({str(error)[:200]}); save it again.") from None
    if not count:
        raise InputError(f"{path} holds no examples; add rows below its header.")


def _read_blocks(path: epath.Path, header: Header) -> Iterator[Table]:
    suffix = table_suffix(path)
    if suffix == ".parquet":
        return _read_parquet(path, header)
    if suffix == ".xlsx":
        return _read_workbook(path, header)
    if suffix in _JSON:
        return read_json(path, header)
    return read_delimited(path, header)


def _read_parquet(path: epath.Path, header: Header) -> Iterator[Table]:
    from pyarrow import parquet

    with (
        open_bytes(path) as stream,
        parquet.ParquetFile(stream, buffer_size=2**16, pre_buffer=False) as file,
    ):
        names = file.schema_arrow.names
        if not header.fits(names, True):
            raise header.absent(str(path), ", ".join(names))
        first_row = 1
        for batch in file.iter_batches(2**14, use_threads=False):
            columns = [pa.chunked_array([column]) for column in batch.columns]
            yield Table(str(path), names, columns, first_row + np.arange(len(batch)), "row")
            first_row += len(batch)


def _read_workbook(path: epath.Path, header: Header) -> Iterator[Table]:
    """Yields the rows of the one sheet that has the header, as one block."""
    matching_sheets = {}
    first_row_text = ""  # It is shown if no sheet has the header.
    for sheet_name, sheet in _load_sheets(path).items():
        rows = sheet.to_python(skip_empty_area=False)
        top = [[as_text(value) for value in row] for row in rows[:100]]
        if not first_row_text:
            first_row_text = next((", ".join(row) for row in top if count_filled(row) > 1), "")
        match = find_header([{"": cells} for cells in top], header)  # A sheet has no delimiter.
        if match:
            header_row, _ = match
            matching_sheets[sheet_name] = rows, header_row
    if not matching_sheets:
        raise header.absent(str(path), first_row_text)
    if len(matching_sheets) > 1:
        raise InputError(
            f"{path} has such a table in the sheets {', '.join(matching_sheets)}; keep one."
        )
    rows, header_row = next(iter(matching_sheets.values()))
    names = [as_text(value).strip() for value in rows[header_row]]
    body = rows[header_row + 1 :]
    columns = ([None if row[i] == "" else row[i] for row in body] for i in range(len(names)))
    row_numbers = range(header_row + 2, len(rows) + 1)  # A spreadsheet counts from 1.
    yield from_values(str(path), names, columns, row_numbers)


def _load_sheets(path: epath.Path) -> dict[str, Any]:
    import python_calamine

    storage.check_file(path, _MAX_WORKBOOK_BYTES)
    with open_bytes(path) as stream:
        try:
            book = python_calamine.load_workbook(io.BytesIO(stream.read()))
            return {
                name: book.get_sheet_by_name(name, load_merged_cells=False)
                for name in book.sheet_names
            }
        except python_calamine.CalamineError as error:
            raise InputError(f"Cannot read {path} ({error}); save it again.") from None


def _without_blank_rows(table: Table) -> Table:
    """Drops blank rows, and refuses a header that comes again."""
    blank = np.ones(len(table), bool)
    repeats_header = np.ones(len(table), bool)
    for index, name in enumerate(table.names):
        if not blank.any() and not repeats_header.any():
            break
        cells = pc.utf8_lower(table.texts(index))
        blank &= pc.equal(cells, "").to_numpy()
        repeats_header &= pc.equal(cells, name.lower()).to_numpy()
    # A row can equal a header of numbers by chance, but not one of words.
    header_has_words = any(name.isidentifier() or " " in name for name in table.names)
    if repeats_header.any() and header_has_words:
        where = table.at(int(repeats_header.argmax()))
        raise InputError(f"{where}: the header is repeated; remove that {table.unit}.")
    if not blank.any():
        return table
    columns = [column.filter(~blank) for column in table.columns]
    return table.having(columns, lines=table.lines[~blank])
