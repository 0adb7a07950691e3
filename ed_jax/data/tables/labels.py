"""Reads a table's label columns as classes, as values, or as sets of tags."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ed_jax.core.errors import InputError
from ed_jax.data import missing
from ed_jax.data.classes import TRUTH
from ed_jax.data.label_encoder import (
    LabelEncoder,
    refuse_measurements,
    sorted_keys,
    untrained_label_error,
)
from ed_jax.data.sources import few
from ed_jax.data.spec import DataSpec
from ed_jax.data.tables.categories import distinct, label_key
from ed_jax.data.tables.spellings import LabelCells, Spellings
from ed_jax.data.tables.table import Table, plain
from ed_jax.data.tables.tags import has_separators, tags_in
from ed_jax.data.targets import MAX_TAGS

USUAL_NAMES = ("label", "labels", "goldlabel", "class", "target", "category", "sentiment")

# A table, and the positions of its label columns.
LabelledTable = tuple[Table, Sequence[int]]
# Such a table for each split.
Labelled = Mapping[str, LabelledTable]


class Labels(NamedTuple):
    """The labels of a data set's tables.

    Attributes:
      targets: each split's targets.
      names: the name of each of the model's outputs.
      notes: what was chosen or changed in reading them, to be shown.
      spaced: whether spaces part the tags in a cell.
    """

    targets: dict[str, np.ndarray]
    names: tuple[str, ...]
    notes: Sequence[str] = ()
    spaced: bool = False


def listed(text: str, names: Sequence[str] = ()) -> list[str]:
    """Splits a config key's value at its commas, unless the whole is one of `names`."""
    parts = [text] if text in names else text.split(",")
    return [part.strip() for part in parts if part.strip()]


def find_labels(table: Table, given: str, usual: Sequence[str] = USUAL_NAMES) -> list[int]:
    """Finds the columns that are `given` in `data.label_column`, or the one with a usual name."""
    names = listed(given, table.names) or [name for name in table.names if plain(name) in usual]
    if not given and len(names) != 1:
        raise InputError(
            f"In {table.origin}, the label could be {' or '.join(names or table.names)[:300]}; "
            "name it in data.label_column."
        )
    return [table.find(name, "data.label_column") for name in names]


def are_withheld(held_out: LabelledTable, train: LabelledTable) -> bool:
    """Returns whether every held-out label marks a missing one.

    A mark such as −1 counts only if the training file does not use it as a label.
    """
    train_table, train_indices = train
    trained_keys = _label_keys(train_table, train_indices[0]) - {""}
    marks = set(missing.WITHHELD_IN_TABLES) - trained_keys
    table, indices = held_out
    return all(_label_keys(table, index) <= marks for index in indices)


def _label_keys(table: Table, index: int) -> set[str]:
    cells, _ = distinct(table, index)
    return {label_key(cell) for cell in cells}


def read_labels(splits: Labelled, spec: DataSpec) -> Labels:
    """Reads the targets of each split, in the form that the task takes."""
    first_table, first_indices = splits.get("train") or next(iter(splits.values()))
    names = tuple(first_table.names[i] for i in first_indices)
    if spec.task == "classification":
        if len(names) > 1:
            raise InputError(
                f"data.label_column names {len(names)} columns, and a classifier takes one; set "
                "task=regression or task=multilabel."
            )
        return _read_classes(splits, spec.num_classes, of_texts=bool(spec.tokenizer))
    if spec.task == "multilabel" and len(names) == 1:
        return _read_tags(splits, spec.stored)
    read_column = _read_values if spec.task == "regression" else _read_truths
    targets = {
        split: np.stack([read_column(table, index) for index in indices], axis=1)
        for split, (table, indices) in splits.items()
    }
    return Labels(targets, names)


def _refuse_rows(table: Table, index: int, wrong: np.ndarray, ending: str) -> None:
    """Names the first `wrong` row and its label, if there is one. `ending` ends that sentence."""
    if not wrong.any():
        return
    row = int(wrong.argmax())
    cell = table.texts(index)[row].as_py()[:40] or "empty"
    more = f" ({wrong.sum():,} rows in all)" if wrong.sum() > 1 else ""
    raise InputError(f"{table.at(row)}: the label is {cell}{more}{ending}")


def _read_values(table: Table, index: int) -> np.ndarray:
    values = table.finite_numbers(index, "for classes set task=classification")
    _refuse_rows(table, index, np.isnan(values), "; fill it in, or remove the row.")
    return values


def _read_truths(table: Table, index: int) -> np.ndarray:
    cells, cell_of_row = distinct(table, index)
    truths = np.array([TRUTH.get(label_key(cell), -1) for cell in cells], np.float32)[cell_of_row]
    _refuse_rows(table, index, truths < 0, f", but {table.names[index]} must be 0 or 1; mend it.")
    return truths


def _read_tags(splits: Labelled, stored: Mapping[str, Any]) -> Labels:
    """Reads one column of tags as a row of 0s and 1s for each example."""
    columns = {split: distinct(table, index) for split, (table, (index,)) in splits.items()}
    may_be_spaced = not stored or stored.get("spaced_tags", False)
    spaced = may_be_spaced and not any(has_separators(cells) for cells, _ in columns.values())

    tags_of_cells = {}
    first_spellings: dict[str, str] = {}
    for split, (table, (index,)) in splits.items():
        cells, cell_of_row = columns[split]
        is_mark = np.array([cell != "" and cell.casefold() in missing.IN_CELLS for cell in cells])
        ending = ", a missing value. A row with no tags is left empty."
        _refuse_rows(table, index, is_mark[cell_of_row], ending)
        tags_of_cells[split] = [tags_in(cell, spaced) for cell in cells]
        for tags in tags_of_cells[split]:
            for key, spelling in tags.items():
                first_spellings.setdefault(key, spelling)
    keys = sorted_keys(first_spellings)
    _check_tags(keys, table.origin)

    targets = {}
    number_of_key = {key: number for number, key in enumerate(keys)}
    for split, (cells, cell_of_row) in columns.items():
        has_tag = np.zeros((len(cells), len(keys)), bool)
        for cell, tags in enumerate(tags_of_cells[split]):
            has_tag[cell, [number_of_key[key] for key in tags]] = True
        targets[split] = has_tag[cell_of_row].astype(np.float32)
    notes = ["Spaces part the tags, as nothing else does."] if spaced else []
    return Labels(targets, tuple(first_spellings[key] for key in keys), notes, spaced)


def _check_tags(keys: Sequence[str], origin: str) -> None:
    only_truths = set(keys) <= set(TRUTH)
    if only_truths or not 2 <= len(keys) <= MAX_TAGS:
        raise InputError(
            f"{origin} has {len(keys):,} different tag(s), such as {', '.join(keys[:3])}. "
            f"task=multilabel takes a column of 2 to {MAX_TAGS:,} tags, as in `a;b`, or "
            "several columns of 0 and 1 in data.label_column."
        )


def _read_classes(splits: Labelled, num_classes: int, of_texts: bool) -> Labels:
    """Reads one column as class numbers. `of_texts` says whether the examples are texts."""
    spellings = Spellings()
    named_cells = {}
    training_first = sorted(splits, key=lambda split: split != "train")
    for split in training_first:
        table, (index,) = splits[split]
        column = LabelCells.read(table, index)
        known_keys = spellings.names_by_key.keys()
        _require_one_label_a_row(table, index, column, known_keys, of_texts)
        if split == training_first[0]:
            _require_classes(table, index, column, num_classes, of_texts)
        elif of_texts:  # A table of features may have classes that training lacks.
            _require_trained_labels(table, column, known_keys)
        class_of_each_cell = spellings.add(column)
        named_cells[split] = class_of_each_cell, column.cell_of_row

    encoder = LabelEncoder.from_groups(spellings.names_by_key)
    targets = {
        split: encoder.encode_names(class_names)[cell_of_row]
        for split, (class_names, cell_of_row) in named_cells.items()
    }
    notes = []
    if spellings.joined:
        joined = list(dict.fromkeys(spellings.joined))
        notes.append(f"Labels that are read in their usual spelling: {few(joined)}.")
    return Labels(targets, encoder.names, notes)


def _require_one_label_a_row(
    table: Table, index: int, column: LabelCells, known_keys: Collection[str], of_texts: bool
) -> None:
    """Refuses a row whose label is missing, or is a list."""
    if column.numeric:
        marks = set(missing.IN_NUMBERS)
    elif of_texts:
        marks = set(missing.IN_LABELS_OF_TEXTS)
    else:
        marks = set(missing.IN_CELLS)
    # A dash that is a class in an earlier file stays one, however rare it is here.
    marks |= missing.rare_dashes(column.keys, column.counts).difference(known_keys)
    is_missing = column.rows_where([key in marks for key in column.keys])
    _refuse_rows(table, index, is_missing, ", a missing value; fill it in, or remove the row.")

    is_list = column.rows_where([key.startswith(("[", "{")) and "," in key for key in column.keys])
    _refuse_rows(table, index, is_list, ". A class must be one value; or set task=multilabel.")


def _require_classes(
    table: Table, index: int, column: LabelCells, num_classes: int, of_texts: bool
) -> None:
    """Refuses a column that holds measurements, ids or free text."""
    if column.numeric and not num_classes:
        where = f"{table.origin} ({table.names[index]})"
        refuse_measurements(table.numbers(index).values, where, sparse=of_texts)
    num_labels = len(set(column.keys))
    if num_labels > max(len(table) / 2, 20, num_classes):
        raise InputError(
            f"{table.origin} has {num_labels:,} different labels in {len(table):,} "
            "rows, so they are not classes; name the right column in data.label_column, "
            "or set task=regression or task=multilabel."
        )


def _require_trained_labels(table: Table, column: LabelCells, known_keys: Collection[str]) -> None:
    is_new = column.rows_where([key not in known_keys for key in column.keys])
    if is_new.any():
        row = int(is_new.argmax())
        raise untrained_label_error(column.cells[column.cell_of_row[row]], table.at(row))
