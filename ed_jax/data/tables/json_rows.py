"""JSON lines, and JSON in the layouts that pandas and most programs write."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from etils import epath

from ed_jax.core.errors import InputError
from ed_jax.data.tables import headers
from ed_jax.data.tables.table import Table

MAX_DOCUMENT = 2**28  # Characters of a file that is one JSON value, which cannot stream.


def read_json(path: epath.Path, header: headers.Header) -> Iterator[Table]:
    """Blocks of rows. Arrow's own reader refuses a column that mixes numbers and texts."""
    names: dict[str, str] = {}  # Each spelling of a key, and its first.
    shapes = set()
    for unit, records in _blocks(path):
        for number, record in records.items():
            if not isinstance(record, dict):
                raise InputError(
                    f"{path}, {unit} {number}: not a JSON object; write one on each line, or a "
                    "list of them in a .json file."
                )
            if (keys := tuple(record)) not in shapes:
                absent = {name.casefold(): name for name in names.values() if name not in keys}
                names |= {k: absent.get(k.casefold(), k) for k in keys if k not in names}
                shapes.add(keys)
                if not (header.sparse or header.fits(list(keys), True)):
                    raise header.absent(f"{path}, {unit} {number}", ", ".join(keys))
        columns, rows = list(dict.fromkeys(names.values())), list(records.values())
        if records and not header.fits(columns, True):
            raise header.absent(f"{path}, {unit} {min(records)}", ", ".join(columns))
        if len(columns) < len(names):
            rows = [{names[key]: value for key, value in row.items()} for row in rows]
        values = [[row.get(name) for row in rows] for name in columns]
        yield headers.from_values(str(path), columns, values, list(records), unit)


def _blocks(path: epath.Path) -> Iterator[tuple[str, dict[int, Any]]]:
    with headers.open_text(path, headers.find_encoding(path)) as text:
        lines, first = text.readlines(headers.BLOCK), 1
        filled = [line for line in lines if line.strip()]
        several = len(filled) > 1 and isinstance(_decoded(filled[0]), dict)
        if path.name.lower().removesuffix(".gz").endswith(".json") and filled and not several:
            if len(content := "".join(lines) + text.read(MAX_DOCUMENT)) > MAX_DOCUMENT:
                raise InputError(f"{path} is over the limit of 256 MiB; save it as JSON lines.")
            try:
                yield "record", dict(enumerate(_records(json.loads(content)), 1))
            except (ValueError, TypeError) as error:
                raise InputError(f"{path} is no table in JSON ({error}); mend it.") from None
            return
        while lines:
            yield "line", {n: _decoded(line) for n, line in enumerate(lines, first) if line.strip()}
            first, lines = first + len(lines), text.readlines(headers.BLOCK)


def _decoded(line: str) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(line)


def _records(value: Any) -> list[Any]:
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
