"""Reads CSV, TSV, JSON, JSON lines, Parquet and `.xlsx`, gzipped or not, into Arrow."""

import contextlib
import csv
import dataclasses
import gzip
import io
import json
import re
import zlib
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from etils import epath

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.data.readers._delimited import read_delimited
from ed_jax.data.readers._table import Table
from ed_jax.data.readers._table_parts import (
    Header,
    as_text,
    count_filled,
    find_encoding,
    find_header,
    from_values,
    open_bytes,
    open_text,
)
from ed_jax.data.sources import standard_split_name

_JSON = (".json", ".jsonl", ".ndjson")
_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", *_JSON)


def table_suffix(path: epath.Path) -> str:
    """A table's suffix without `.gz`, or nothing for any other file."""
    return next((s for s in _SUFFIXES if path.name.lower().removesuffix(".gz").endswith(s)), "")


def find_splits(root: epath.Path) -> dict[str, epath.Path]:
    """The file of each split. A lone file is all the data."""
    files = list(filter(table_suffix, storage.visible_children(root))) if root.is_dir() else [root]
    if len(files) > 1:  # Such as a `dataset_info.json`.
        files = [f for f in files if table_suffix(f) != ".json" or _splits_in(f)]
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


def open_table(path: epath.Path, header: Header, decimal: str = "") -> Table:
    """Every row of a file. Only blank rows, and lines above the header, are passed over."""
    storage._check_file(path, storage._memory_share())
    readers = {".parquet": _parquet, ".xlsx": _workbook} | dict.fromkeys(_JSON, _json)
    try:
        table = readers.get(table_suffix(path), read_delimited)(path, header)
    except UnicodeError:
        raise InputError(f"{path} is not readable as text; save the file as UTF-8.") from None
    except (pa.ArrowException, gzip.BadGzipFile, EOFError, zlib.error, csv.Error) as error:
        raise InputError(f"Cannot read {path} ({str(error)[:200]}); save it again.") from None
    table = _without_blanks(table)
    if not len(table):
        raise InputError(f"{path} holds no examples; add rows below its header.")
    return dataclasses.replace(table, decimal=decimal)


def _parquet(path: epath.Path, header: Header) -> Table:
    from pyarrow import parquet

    with open_bytes(path) as stream, parquet.ParquetFile(stream) as file:
        names = file.schema_arrow.names
        if not header.fits(names, True):
            raise header.absent(str(path), ", ".join(names))
        if 4 * file.metadata.num_rows * len(names) > storage._memory_share():
            raise InputError(f"{path} unpacks to over a quarter of memory; use a part of it.")
        columns = [column for name in dict.fromkeys(names) for column in file.read([name]).columns]
    return Table(str(path), sorted(names, key=names.index), columns, _count(columns[0]), "row")


def _count(rows: Any) -> np.ndarray:
    return np.arange(1, len(rows) + 1)


def _workbook(path: epath.Path, header: Header) -> Table:
    import python_calamine

    with open_bytes(path) as stream:
        try:
            book = python_calamine.load_workbook(io.BytesIO(stream.read()))
            sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names}
        except python_calamine.CalamineError as error:
            raise InputError(f"Cannot read {path} ({error}); save it again.") from None
    found, first = {}, ""
    for name, sheet in sheets.items():
        values = sheet.to_python(skip_empty_area=False)
        top = [{"": [as_text(value) for value in row]} for row in values[:100]]
        first = first or next((", ".join(row[""]) for row in top if count_filled(row[""]) > 1), "")
        if start := find_header(top, header):
            found[name] = [cell.strip() for cell in top[start[0]][""]], values, start[0] + 1
    if not found:
        raise header.absent(str(path), first)
    if len(found) > 1:
        raise InputError(f"{path} has such a table in the sheets {', '.join(found)}; keep one.")
    ((names, values, skip),) = found.values()
    return from_values(str(path), names, values[skip:], _count(values)[skip:], "row")


def _json(path: epath.Path, header: Header) -> Table:
    with open_text(path, find_encoding(path)) as text:
        if path.stat().length > storage.MAX_TEXT_BYTES / 4:
            raise InputError(f"{path} is over the limit of 256 MiB for JSON; use CSV or Parquet.")
        content = text.read()
    records, unit = None, "record"
    if table_suffix(path) == ".json":
        with contextlib.suppress(ValueError):  # Otherwise it may hold JSON lines.
            records = list(enumerate(_records(json.loads(content)), 1))
    if records is None:
        lines = enumerate(content.split("\n"), 1)
        records, unit = [(n, _decoded(line)) for n, line in lines if line.strip()], "line"
    names: dict[str, str] = {}  # Each spelling of a key, and its first.
    shapes = set()
    for number, record in records:
        if not isinstance(record, dict):
            raise InputError(
                f"{path}, {unit} {number}: not a JSON object; write one on each line, or a list "
                "of them in a .json file."
            )
        if (keys := tuple(record)) not in shapes:
            if not header.fits(list(keys), True):
                raise header.absent(f"{path}, {unit} {number}", ", ".join(keys))
            shapes.add(keys)
            absent = {name.casefold(): name for name in names.values() if name not in keys}
            names = {key: absent.get(key.casefold(), key) for key in keys} | names
    columns = list(dict.fromkeys(names[key] for _, record in records for key in record))
    named = ({names[key]: value for key, value in record.items()} for _, record in records)
    rows = [list(map(record.get, columns)) for record in named]
    return from_values(str(path), columns, rows, [number for number, _ in records], unit)


def _decoded(line: str) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(line)


def _records(value: Any) -> list[Any]:
    """From a list of objects, or from the other layouts of pandas."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    if {"columns", "data"} <= set(value):
        return [dict(zip(value["columns"], row, strict=True)) for row in value["data"]]
    lists = [x for x in value.values() if isinstance(x, list) and x and isinstance(x[0], dict)]
    if len(lists) == 1:
        return lists[0]
    if all(isinstance(x, list) for x in value.values()):
        return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    if not all(isinstance(x, dict) for x in value.values()):
        return [value]
    if all(map(str.isdigit, value)):
        return list(value.values())
    index = dict.fromkeys(key for column in value.values() for key in column)
    return [{name: column.get(key) for name, column in value.items()} for key in index]


def _without_blanks(table: Table) -> Table:
    """Drops empty rows, and refuses a header that comes again."""
    blank, repeated = np.ones(len(table), bool), np.ones(len(table), bool)
    for i, name in enumerate(table.names):
        if blank.any() or repeated.any():
            cells = pc.utf8_lower(table.texts(i))
            blank &= pc.equal(cells, "").to_numpy()
            repeated &= pc.equal(cells, name.lower()).to_numpy()
    if repeated.any():
        where = table.at(int(repeated.argmax()))
        raise InputError(f"{where}: the header is repeated; remove that {table.unit}.")
    columns: Any = table.columns
    for i in range(len(columns)) if blank.any() else ():
        columns[i] = columns[i].filter(~blank)  # In place, so that no second table is held.
    return dataclasses.replace(table, lines=table.lines[~blank])
