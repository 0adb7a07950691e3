"""Labelled tables of features. Their rows are split first, and encoded afterwards."""

import functools
from collections.abc import Callable, Mapping, Sequence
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
    LabelledTable,
    Labels,
    are_withheld,
    find_labels,
    listed,
    read_labels,
)
from ed_jax.data.tables.schema import Column
from ed_jax.data.tables.table import Table, plain

_USUAL_NAMES = (*USUAL_NAMES, "y")
_TOTALS = ("total", "totals", "grandtotal", "sum", "summe", "gesamt", "mean", "average")
_ID_NAMES = ("id", "idx", "index")


def open_labelled(
    root: epath.Path, read: Callable[[epath.Path], LabelledTable]
) -> tuple[Labelled, tuple[str, ...]]:
    """Reads each split's table and label columns with `read`, the training split first.

    Returns:
      The splits that have labels, and notes on the files that are not used.
    """
    files = find_splits(root)
    first_split = "train" if "train" in files else next(iter(files))
    notes = []
    if root.is_dir():
        unread = [x.name for x in storage.visible_children(root) if x not in files.values()]
        if unread:
            notes.append(f"Beside the tables, these are not read: {few(unread)}.")

    train = read(files.pop(first_split))
    splits = {first_split: train}
    for split, file in files.items():
        held_out = _read_if_labelled(file, read, train)
        if held_out:
            splits[split] = held_out
        else:
            table, label_indices = train
            label_name = table.names[label_indices[0]]
            notes.append(f"{file.name} has no labels in {label_name}, and is not used.")
    return splits, tuple(notes)


def _read_if_labelled(
    file: epath.Path, read: Callable[[epath.Path], LabelledTable], train: LabelledTable
) -> LabelledTable | None:
    """Reads a held-out file, or returns None if its labels are absent or withheld."""
    try:
        held_out = read(file)
    except NoHeaderError:
        if _lacks_only_labels(file, train):
            return None
        raise
    return None if are_withheld(held_out, train) else held_out


def _lacks_only_labels(file: epath.Path, train: LabelledTable) -> bool:
    """Returns whether a file has a header with no other names than ids and training's inputs."""
    table, label_indices = train
    input_names = {plain(name) for i, name in enumerate(table.names) if i not in label_indices}
    allowed = {*input_names, *_ID_NAMES, ""}

    def fits(cells: list[str], first: bool) -> bool:
        return count_filled(cells) > 0 and all(plain(cell) in allowed for cell in cells)

    try:
        next(stream_table(file, Header(fits, wanted="", remedy="", sparse=True)))
    except NoHeaderError:
        return False
    return True


def open_features(root: epath.Path, spec: DataSpec) -> Catalog:
    """Opens a table, or a folder with a table for each split.

    Until the catalog's `encode` is called, an example's input is the number of its row.
    """
    splits, notes = open_labelled(root, functools.partial(_read_table, spec=spec))
    labels = read_labels(splits, spec)
    row_numbers = {
        split: ArraySource(np.arange(len(table)), labels.targets[split], table.origin)
        for split, (table, _) in splits.items()
    }
    features = {split: Features(table, indices, spec) for split, (table, indices) in splits.items()}
    return Catalog(
        str(root),
        tuple(row_numbers),
        row_numbers.__getitem__,
        labels.names,
        notes=(*notes, *labels.notes),
        encode=functools.partial(
            _encode_splits, files=splits, features=features, labels=labels, spec=spec
        ),
        links=lambda split: features[split].links,
        hashes=lambda split: column_hashes(features[split].values),
    )


def _read_table(file: epath.Path, spec: DataSpec) -> LabelledTable:
    """Reads a file, and finds its labels: as given, as in a stored run, or by a usual name."""
    trained_labels = tuple(plain(name) for name in spec.stored.get("labels", ()))

    def fits(cells: list[str], first: bool) -> bool:
        names = {plain(cell) for cell in cells}
        given = listed(spec.label_column, cells)
        if given:
            has_labels = all(plain(name) in names for name in given)
        else:
            has_labels = not names.isdisjoint((*_USUAL_NAMES, *trained_labels))
        return has_labels and count_filled(cells) > 1

    header = Header(
        fits,
        wanted=f"features and the column {spec.label_column or 'label or target'}",
        remedy="Set data.label_column to the column to predict.",
        sparse=True,
    )
    table = open_table(file, header, numbers=True, **spec.marks)
    _refuse_totals(table)
    has_trained_labels = any(plain(name) in trained_labels for name in table.names)
    usual_names = trained_labels if has_trained_labels else _USUAL_NAMES
    return table, find_labels(table, spec.label_column, usual_names)


def _encode_splits(
    sources: Mapping[str, ArraySource],
    *,
    files: Labelled,
    features: Mapping[str, Features],
    labels: Labels,
    spec: DataSpec,
) -> tuple[dict[str, ArraySource], dict[str, Any], list[str]]:
    """Replaces the row numbers in the final splits by inputs.

    Args:
      sources: the final splits, training first. Several may be rows of one file.
      files: the table of each file, by the split in its name.
      features: the columns of each of those tables.
      labels: the labels of those tables.
      spec: the data's config. If it holds a stored run's columns, those are used.

    Returns:
      The encoded splits, their `Dataset.encoding`, and notes.
    """
    file_of_origin = {table.origin: name for name, (table, _) in files.items()}
    train = next(iter(sources.values()))
    train_file = file_of_origin[train.origin]
    train_table, label_indices = files[train_file]
    label_names = [train_table.names[i] for i in label_indices]

    notes = [f"Label: {', '.join(label_names)}."]
    columns = [Column(**column) for column in spec.stored.get("columns", ())]
    if columns:
        notes += _note_new_columns(train_table, [column.name for column in columns] + label_names)
    else:
        columns = features[train_file].fit(train.inputs)
        notes += schema.describe(columns)

    inputs: dict[str, np.ndarray] = {}
    for table, _ in files.values():
        rows = {split: x.inputs for split, x in sources.items() if x.origin == table.origin}
        if rows:
            reader = schema.Reader(columns)
            inputs |= reader.encode(table, rows)
            notes += reader.notes(table.origin)
    encoded = {
        split: ArraySource(inputs[split], source.labels, source.origin)
        for split, source in sources.items()
    }
    encoding = {
        "columns": [column._asdict() for column in columns],
        **remembered(train_table, label_indices, labels),
    }
    return encoded, encoding, notes


def _note_new_columns(table: Table, known_names: Sequence[str]) -> list[str]:
    known = {plain(name) for name in known_names}
    new = [name for name in table.names if name and plain(name) not in known]
    return [f"Columns that the model has no input for: {few(new)}."] if new else []


def remembered(table: Table, indices: Sequence[int], labels: Labels) -> dict[str, Any]:
    """Returns the part of a `Dataset.encoding` that says how a labelled table was read."""
    return {
        "labels": [table.names[i] for i in indices],
        "marks": {**table.remembered, **table.marks},
        "spaced_tags": labels.spaced,
    }


def _refuse_totals(table: Table) -> None:
    """Refuses a last row with a word such as `Total`, if no other row has it in that column."""
    last_row = table.having([column[-1:] for column in table.columns])
    for index in range(len(table.names)):
        cell = last_row.texts(index)[0].as_py()
        if plain(cell) not in _TOTALS:
            continue
        occurrences = pc.sum(pc.equal(table.texts(index), cell)).as_py()
        if occurrences == 1:
            raise InputError(
                f"{table.at(-1)}: {cell!r} marks a summary, and no example; remove it."
            )
