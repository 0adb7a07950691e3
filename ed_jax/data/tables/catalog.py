"""Labelled tables of features. Their rows are split first, and encoded afterwards."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc
from etils import epath

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.data.sources import ArraySource, Catalog, few
from ed_jax.data.spec import DataSpec
from ed_jax.data.tables import schema
from ed_jax.data.tables.files import find_splits, open_table, stream_table
from ed_jax.data.tables.headers import Header, NoHeaderError, count_filled
from ed_jax.data.tables.labels import (
    USUAL_NAMES,
    Labelled,
    find_labels,
    hidden,
    listed,
    read_labels,
)
from ed_jax.data.tables.schema import Column
from ed_jax.data.tables.table import Table, plain

_USUAL_NAMES = (*USUAL_NAMES, "y")
_TOTALS = ("total", "totals", "grandtotal", "sum", "summe", "gesamt", "mean", "average")


def open_labelled(
    root: epath.Path, read: Callable[[epath.Path], tuple[Table, Sequence[int]]]
) -> tuple[Labelled, tuple[str, ...]]:
    """Each split's table and label columns, and a note on each file that has no labels."""
    files = find_splits(root)
    first = "train" if "train" in files else next(iter(files))
    others = (
        [c.name for c in storage.visible_children(root) if c not in files.values()]
        if root.is_dir()
        else []
    )
    notes = [f"Beside the tables, these are not read: {few(others)}."] if others else []
    splits = {first: read(files.pop(first))}
    for split, file in files.items():
        table, indices = splits[first]
        try:
            if not hidden(*(found := read(file)), splits[first]):
                splits[split] = found
        except NoHeaderError:
            if not _lacks_only_labels(file, table, indices):
                raise
        if split not in splits:
            notes.append(
                f"{file.name} has no labels in {table.names[indices[0]]}, and is not used."
            )
    return splits, tuple(notes)


def _lacks_only_labels(file: epath.Path, train: Table, labels: Sequence[int]) -> bool:
    others = {plain(name) for i, name in enumerate(train.names) if i not in labels} - {""}
    header = Header(
        lambda cells, _: (
            {*map(plain, cells)} - {"", "id", "idx", "index"} <= others and count_filled(cells)
        ),
        "",
        "",
        True,
    )
    try:
        return bool(next(stream_table(file, header)))
    except NoHeaderError:
        return False


def open_features(root: epath.Path, spec: DataSpec) -> Catalog:
    """A table, or a folder with one for each split. Until `encode`, an input is a row's number."""

    def fits(cells: list[str], first: bool) -> bool:
        names, given = set(map(plain, cells)), listed(spec.label_column, cells)
        labelled = set(map(plain, given)) <= names if given else names & set(_USUAL_NAMES)
        return bool(labelled) and count_filled(cells) > 1

    def read(file: epath.Path) -> tuple[Table, Sequence[int]]:
        wanted = f"features and the column {spec.label_column or 'label or target'}"
        header = Header(fits, wanted, "Set data.label_column to the column to predict.", True)
        table = open_table(file, header, spec.decimal, numbers=True)
        _refuse_totals(table)
        return table, find_labels(table, spec.label_column, _USUAL_NAMES)

    splits, notes = open_labelled(root, read)
    labels, names = read_labels(splits, spec.task, spec.num_classes)
    tables = {table.origin: (table, indices) for table, indices in splits.values()}
    rows = {s: ArraySource(np.arange(len(t)), labels[s], t.origin) for s, (t, _) in splits.items()}

    def encode(sources: Any, stored: Any) -> tuple[Any, dict[str, Any], list[str]]:
        train = next(iter(sources.values()))
        table, indices = tables[train.origin]
        columns = [Column(**column) for column in stored.get("columns", ())]
        columns = columns or _fit(table, indices, train.inputs, spec)
        inputs: dict[str, np.ndarray] = {}
        for origin, (own, _) in tables.items():
            parts = {name: x.inputs for name, x in sources.items() if x.origin == origin}
            inputs |= schema.encode(own, columns, parts) if parts else {}
        encoded = {
            name: ArraySource(inputs[name], x.labels, x.origin) for name, x in sources.items()
        }
        said = [f"Label: {', '.join(table.names[i] for i in indices)}."]
        return (
            encoded,
            {"columns": [c._asdict() for c in columns]},
            said + schema.describe(columns),
        )

    return Catalog(str(root), tuple(rows), rows.__getitem__, names, notes=notes, encode=encode)


def _refuse_totals(table: Table) -> None:
    last = table.having([column[-1:] for column in table.columns])
    for i in range(len(table.names)):
        cell = last.texts(i)[0].as_py()
        if plain(cell) in _TOTALS and pc.sum(pc.equal(table.texts(i), cell)).as_py() == 1:
            raise InputError(
                f"{table.at(-1)}: {cell!r} marks a summary, and no example; remove it."
            )


def _fit(table: Table, labels: Sequence[int], rows: np.ndarray, spec: DataSpec) -> list[Column]:
    wanted, ignored, categorical = (
        {table.find(name, f"data.{key}") for name in listed(getattr(spec, key), table.names)}
        for key in ("feature_columns", "ignore_columns", "categorical_columns")
    )
    columns = []
    for i, name in enumerate(table.names):
        kind = "categorical" if i in categorical else "wanted" if i in wanted else ""
        if i in labels:
            continue
        if i in ignored or (wanted and not kind):
            columns.append(Column(name, "left out as asked"))
        elif (column := schema.fit_column(table, i, rows, kind)).width and not name:
            raise InputError(f"Column {i + 1} of {table.origin} has no name; give it one.")
        elif name or "constant" not in column.use:
            columns.append(column)
    if not any(column.width for column in columns):
        raise InputError(
            f"{table.origin} has no column to learn from. {' '.join(schema.describe(columns))} "
            "For texts, use --config=glue_bert; to keep a column, name it in data.feature_columns."
        )
    return columns
