"""Reads CSV, TSV, JSON, JSON lines, Parquet and `.xlsx`, gzipped or not, into Arrow."""

import concurrent.futures
import csv
import dataclasses
import gzip
import io
import math
import re
import zlib
from collections.abc import Iterator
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

_SIMPLE = (".csv", ".tsv", ".jsonl", ".ndjson")
_MAX_WORKBOOK = 2**28
_JSON = (".json", ".jsonl", ".ndjson")
_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", *_JSON)


def table_suffix(path: epath.Path) -> str:
    """A table's suffix without `.gz`, or nothing for any other file."""
    return next((s for s in _SUFFIXES if path.name.lower().removesuffix(".gz").endswith(s)), "")


def find_splits(root: epath.Path) -> dict[str, epath.Path]:
    """The file of each split. A lone file is all the data."""
    files = list(filter(table_suffix, storage.visible_children(root))) if root.is_dir() else [root]
    if len(files) > 1:  # Beside plain files, others count only if they add a split.
        simple = [file for file in files if file.suffix.lower() in _SIMPLE]
        taken = {split for file in simple for split in _splits_in(file)}
        needless = (f for f in files if simple or table_suffix(f) == ".json")
        dropped = {f for f in needless if f not in simple and _splits_in(f) <= taken}
        files = [file for file in files if file not in dropped]
    if len(files) == 1:
        return {"train": files[0]}
    found: dict[str, epath.Path] = {}
    for file in files:
        if len(names := _splits_in(file)) != 1 or names <= set(found):
            raise InputError(
                f"Cannot tell which split {file} is. Keep one file each with train, val (or dev) "
                "and test in its name, or set data.path to a single file."
            )
        found[names.pop()] = file
    return found


def _splits_in(file: epath.Path) -> set[str]:
    return set(filter(None, map(standard_split_name, re.split(r"[\W_]", file.name))))


def open_table(path: epath.Path, header: Header, numbers: bool = False, **marks: Any) -> Table:
    """Every row of a file. Only blank rows, and lines above the header, are passed over.

    With `numbers`, columns that begin with decimal fractions are parsed as they come. `marks`
    are `Table`'s `decimal` and `remembered`.
    """
    blocks, size, shown = [], 0, None
    for block in _ahead(stream_table(path, header, **marks)):
        shown = block._marks if shown is None else shown
        if numbers and block.decimal != "comma":
            block = _parsed(block, [i for i, mark in shown.items() if mark == "."])
        blocks.append(block)
        if (size := size + sum(x.nbytes for x in block.columns)) > storage.memory_share():
            raise InputError(f"{path} unpacks to over a quarter of memory; use a part of it.")
    columns = [_joined(blocks, i) for i in range(len(blocks[-1].names))]
    return blocks[-1].having(columns, lines=np.concatenate([block.lines for block in blocks]))


def _ahead(blocks: Iterator[Table]) -> Iterator[Table]:
    """Reads the next block on another core while one is used."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, blocks, None)
        while block := coming.result():
            coming = pool.submit(next, blocks, None)
            yield block


def _parsed(block: Table, indices: list[int]) -> Table:
    columns, reading = list(block.columns), dataclasses.replace(block, decimal="point")
    for i in indices:
        values, wrong = reading.numbers(i)
        if not (wrong.any() or "%" in str(columns[i][:20].to_pylist())):  # Its unit must show.
            columns[i] = pa.chunked_array([values])
    return block.having(columns)


def _joined(blocks: list[Table], index: int) -> pa.ChunkedArray:
    """A column can change its type, and in JSON appear late."""
    own = [
        b.columns[index] if index < len(b.names) else pa.chunked_array([pa.nulls(len(b))])
        for b in blocks
    ]
    own = [x.cast(pa.string()) for x in own] if len({x.type for x in own}) > 1 else own
    return pa.chunked_array([chunk for x in own for chunk in x.chunks], own[0].type)


def stream_table(path: epath.Path, header: Header, **marks: Any) -> Iterator[Table]:
    """The same in blocks, none of which is empty."""
    storage.check_file(path, math.inf)
    readers = {".parquet": _parquet, ".xlsx": _workbook} | dict.fromkeys(_JSON, read_json)
    count = 0
    try:
        for block in readers.get(table_suffix(path), read_delimited)(path, header):
            if len(block := _without_blanks(block)):
                count += len(block)
                yield dataclasses.replace(block, **marks)
    except UnicodeError:
        raise InputError(f"{path} is not readable as text; save the file as UTF-8.") from None
    except (pa.ArrowException, gzip.BadGzipFile, EOFError, zlib.error, csv.Error) as error:
        raise InputError(f"Cannot read {path} ({str(error)[:200]}); save it again.") from None
    if not count:
        raise InputError(f"{path} holds no examples; add rows below its header.")


def _parquet(path: epath.Path, header: Header) -> Iterator[Table]:
    from pyarrow import parquet

    with (
        open_bytes(path) as stream,
        parquet.ParquetFile(stream, buffer_size=2**16, pre_buffer=False) as file,
    ):
        names, first = file.schema_arrow.names, 1
        if not header.fits(names, True):
            raise header.absent(str(path), ", ".join(names))
        for batch in file.iter_batches(2**14, use_threads=False):
            columns = [pa.chunked_array([column]) for column in batch.columns]
            yield Table(str(path), names, columns, first + np.arange(len(batch)), "row")
            first += len(batch)


def _workbook(path: epath.Path, header: Header) -> Iterator[Table]:
    import python_calamine

    storage.check_file(path, _MAX_WORKBOOK)
    with open_bytes(path) as stream:
        try:
            book = python_calamine.load_workbook(io.BytesIO(stream.read()))
            sheets = {
                name: book.get_sheet_by_name(name, load_merged_cells=False)
                for name in book.sheet_names
            }
        except python_calamine.CalamineError as error:
            raise InputError(f"Cannot read {path} ({error}); save it again.") from None
    found, first = {}, ""
    for name, sheet in sheets.items():
        rows = sheet.to_python(skip_empty_area=False)
        top = [{"": [as_text(value) for value in row]} for row in rows[:100]]
        first = first or next((", ".join(r[""]) for r in top if count_filled(r[""]) > 1), "")
        if start := find_header(top, header):
            found[name] = [cell.strip() for cell in top[start[0]][""]], rows, start[0] + 1
    if not found:
        raise header.absent(str(path), first)
    if len(found) > 1:
        raise InputError(f"{path} has such a table in the sheets {', '.join(found)}; keep one.")
    ((names, rows, skip),) = found.values()
    columns = ([None if row[i] == "" else row[i] for row in rows[skip:]] for i in range(len(names)))
    yield from_values(str(path), names, columns, range(skip + 1, len(rows) + 1))


def _without_blanks(table: Table) -> Table:
    """Drops empty rows, and refuses a header that comes again."""
    blank, repeated = np.ones(len(table), bool), np.ones(len(table), bool)
    for i, name in enumerate(table.names):
        if blank.any() or repeated.any():
            cells = pc.utf8_lower(table.texts(i))
            blank &= pc.equal(cells, "").to_numpy()
            repeated &= pc.equal(cells, name.lower()).to_numpy()
    if repeated.any() and any(name.isidentifier() or " " in name for name in table.names):
        where = table.at(int(repeated.argmax()))
        raise InputError(f"{where}: the header is repeated; remove that {table.unit}.")
    if not blank.any():
        return table
    return table.having([x.filter(~blank) for x in table.columns], lines=table.lines[~blank])
