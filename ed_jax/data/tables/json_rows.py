"""Reads JSON lines, and JSON in the layouts that pandas and most programs write."""

import json
from collections.abc import Iterator
from typing import Any

from etils import epath

from ed_jax.core.errors import InputError
from ed_jax.data.tables import headers
from ed_jax.data.tables.table import Table

MAX_DOCUMENT = 2**28  # The most characters in a file that is one JSON value, and cannot stream.


def read_json(path: epath.Path, header: headers.Header) -> Iterator[Table]:
    """Yields a JSON file's rows in blocks.

    Arrow's own reader is not used, as it refuses a column that mixes numbers and texts.
    """
    column_of_key: dict[str, str] = {}  # A column is named by the first spelling of its key.
    seen_keys = set()
    for unit, records in _blocks(path):
        for number, record in records.items():
            if not isinstance(record, dict):
                raise InputError(
                    f"{path}, {unit} {number}: not a JSON object; write one on each line, or a "
                    "list of them in a .json file."
                )
            keys = tuple(record)
            if keys in seen_keys:
                continue
            seen_keys.add(keys)
            column_of_key |= _columns_for_new_keys(keys, column_of_key)
            if not (header.sparse or header.fits(list(keys), True)):
                raise header.absent(f"{path}, {unit} {number}", ", ".join(keys))

        names = list(dict.fromkeys(column_of_key.values()))
        if records and not header.fits(names, True):
            raise header.absent(f"{path}, {unit} {min(records)}", ", ".join(names))
        rows = list(records.values())
        if len(names) < len(column_of_key):
            rows = [{column_of_key[key]: value for key, value in row.items()} for row in rows]
        columns = [[row.get(name) for row in rows] for name in names]
        yield headers.from_values(str(path), names, columns, list(records), unit)


def _columns_for_new_keys(keys: tuple[str, ...], column_of_key: dict[str, str]) -> dict[str, str]:
    """Names the column of each new key. `Age` joins a column `age` if the record lacks that."""
    lacking = {name.casefold(): name for name in column_of_key.values() if name not in keys}
    return {key: lacking.get(key.casefold(), key) for key in keys if key not in column_of_key}


def _blocks(path: epath.Path) -> Iterator[tuple[str, dict[int, Any]]]:
    """Yields what the file is counted in, `line` or `record`, and some records by their number."""
    with headers.open_text(path, headers.find_encoding(path)) as text:
        lines = headers.read_block(text)
        if _is_one_document(path, lines):
            content = "".join(lines) + text.read(MAX_DOCUMENT)
            yield "record", dict(enumerate(_parse_document(content, path), 1))
            return
        first_line = 1
        while lines:
            numbered = enumerate(lines, first_line)
            yield "line", {number: _parse_line(line) for number, line in numbered if line.strip()}
            first_line += len(lines)
            lines = headers.read_block(text)


def _is_one_document(path: epath.Path, first_lines: list[str]) -> bool:
    """Tells one JSON value from JSON lines, which are often saved as `.json` too."""
    filled = [line for line in first_lines if line.strip()]
    named_json = path.name.lower().removesuffix(".gz").endswith(".json")
    has_lines = len(filled) > 1 and isinstance(_parse_line(filled[0]), dict)
    return named_json and bool(filled) and not has_lines


def _parse_line(line: str) -> Any:
    """Returns a line's JSON value, or None if it is not valid."""
    try:
        return json.loads(line)
    except ValueError:
        return None


def _parse_document(content: str, path: epath.Path) -> list[Any]:
    if len(content) > MAX_DOCUMENT:
        raise InputError(f"{path} is over the limit of 256 MiB; save it as JSON lines.")
    try:
        return _records(json.loads(content))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is no table in JSON ({error}); mend it.") from None


def _records(document: Any) -> list[Any]:
    """Turns a table in any of the usual layouts into a list of records."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        return [document]
    parts = list(document.values())

    # {"columns": ["a", "b"], "data": [[1, 2], …]}
    if "columns" in document and "data" in document:
        return [dict(zip(document["columns"], row, strict=True)) for row in document["data"]]
    # {"version": 1, "rows": [{"a": 1, "b": 2}, …]}
    record_lists = [x for x in parts if isinstance(x, list) and x and isinstance(x[0], dict)]
    if len(record_lists) == 1:
        return record_lists[0]
    # {"a": [1, …], "b": [2, …]}
    if all(isinstance(part, list) for part in parts):
        return [dict(zip(document, row, strict=True)) for row in zip(*parts, strict=True)]
    # {"a": 1, "b": 2}
    if not all(isinstance(part, dict) for part in parts):
        return [document]
    # {"0": {"a": 1, "b": 2}, …}
    if all(key.isdigit() for key in document):
        return parts
    # {"a": {"0": 1, …}, "b": {"0": 2, …}}
    row_keys = dict.fromkeys(key for column in parts for key in column)
    return [{name: column.get(key) for name, column in document.items()} for key in row_keys]
