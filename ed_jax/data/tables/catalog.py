"""Labelled tables of features. Their rows are split first, and encoded afterwards."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc
from etils import epath

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.data.links import column_hashes
from ed_jax.data.sources import ArraySource, Catalog, few
from ed_jax.data.spec import DataSpec
from ed_jax.data.tables import schema
from ed_jax.data.tables.features import Features
from ed_jax.data.tables.files import find_splits, open_table, stream_table
from ed_jax.data.tables.headers import Header, NoHeaderError, count_filled
from ed_jax.data.tables.labels import (
    USUAL_NAMES,
    Labelled,
    Labels,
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
    trained = tuple(map(plain, spec.stored.get("labels", ())))

    def fits(cells: list[str], first: bool) -> bool:
        names, given = set(map(plain, cells)), listed(spec.label_column, cells)
        labelled = set(map(plain, given)) <= names if given else names & {*_USUAL_NAMES, *trained}
        return bool(labelled) and count_filled(cells) > 1

    def read(file: epath.Path) -> tuple[Table, Sequence[int]]:
        wanted = f"features and the column {spec.label_column or 'label or target'}"
        header = Header(fits, wanted, "Set data.label_column to the column to predict.", True)
        table = open_table(file, header, numbers=True, **spec.marks)
        _refuse_totals(table)
        usual = trained if {*trained} & {*map(plain, table.names)} else _USUAL_NAMES
        return table, find_labels(table, spec.label_column, usual)

    splits, notes = open_labelled(root, read)
    labels = read_labels(splits, spec)
    rows = {
        s: ArraySource(np.arange(len(t)), labels.targets[s], t.origin)
        for s, (t, _) in splits.items()
    }
    named = {source.origin: name for name, source in rows.items()}
    features = {name: Features(*labelled, spec) for name, labelled in splits.items()}

    def encode(sources: Any) -> tuple[Any, dict[str, Any], list[str]]:
        train = next(iter(sources.values()))
        table, indices = splits[named[train.origin]]
        columns = [Column(**column) for column in spec.stored.get("columns", ())]
        said = [f"Label: {', '.join(table.names[i] for i in indices)}."]
        if columns:
            known = {
                plain(name)
                for name in (*(c.name for c in columns), *(table.names[i] for i in indices))
            }
            new = [name for name in table.names if name and plain(name) not in known]
            said += [f"Columns that the model has no input for: {few(new)}."] * bool(new)
        else:
            columns = features[named[train.origin]].fit(train.inputs)
            said += schema.describe(columns)
        inputs: dict[str, np.ndarray] = {}
        for origin, name in named.items():
            if parts := {k: x.inputs for k, x in sources.items() if x.origin == origin}:
                inputs |= (reader := schema.Reader(columns)).encode(splits[name][0], parts)
                said += reader.notes(origin)
        encoded = {k: ArraySource(inputs[k], x.labels, x.origin) for k, x in sources.items()}
        encoding = {"columns": [c._asdict() for c in columns], **remembered(table, indices, labels)}
        return encoded, encoding, said

    return Catalog(
        str(root),
        tuple(rows),
        rows.__getitem__,
        labels.names,
        notes=(*notes, *labels.notes),
        encode=encode,
        links=lambda split: features[split].links,
        hashes=lambda split: column_hashes(features[split].values),
    )


def remembered(table: Table, indices: Sequence[int], labels: Labels) -> dict[str, Any]:
    """The part of a `Dataset.encoding` that says how a labelled table was read."""
    names, marks = [table.names[i] for i in indices], {**table.remembered, **table.marks}
    return {"labels": names, "marks": marks, "spaced_tags": labels.spaced}


def _refuse_totals(table: Table) -> None:
    last = table.having([column[-1:] for column in table.columns])
    for i in range(len(table.names)):
        cell = last.texts(i)[0].as_py()
        if plain(cell) in _TOTALS and pc.sum(pc.equal(table.texts(i), cell)).as_py() == 1:
            raise InputError(
                f"{table.at(-1)}: {cell!r} marks a summary, and no example; remove it."
            )
