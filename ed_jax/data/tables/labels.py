"""A table's label columns as classes, as values, or as sets of tags."""

import ast
import collections
import contextlib
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ed_jax.core.errors import InputError
from ed_jax.data import targets
from ed_jax.data.classes import TRUTH
from ed_jax.data.sources import few
from ed_jax.data.spec import DataSpec
from ed_jax.data.tables.table import MISSING, MISSING_NUMBER, Table, plain

USUAL_NAMES = ("label", "labels", "goldlabel", "class", "target", "category", "sentiment")
# Among the words of a text's labels these can be classes. The run lists them with the others.
_WORDS = ("null", "n/a")

# For each split, its table and the positions of its label columns.
Labelled = Mapping[str, tuple[Table, Sequence[int]]]


class Labels(NamedTuple):
    """Each split's targets, the outputs' names, and whether spaces part tags."""

    targets: dict[str, np.ndarray]
    names: tuple[str, ...]
    notes: Sequence[str] = ()
    spaced: bool = False


def label_key(label: str) -> str:
    """One key for the spellings of a label: `Yes` and `yes`, or `1`, `1.0`, `1,0` and `1e+00`."""
    whole = re.fullmatch(r"([+-]?\d+)([.,]0*)?([eE]\+?0+)?", label)
    return str(int(whole[1])) if whole else " ".join(label.casefold().split())


def listed(text: str, names: Sequence[str] = ()) -> list[str]:
    """The names in a config key, parted by commas unless the whole is one of `names`."""
    parts = [text] if text.strip() and text in names else text.split(",")
    return [part.strip() for part in parts if part.strip()]


def find_labels(table: Table, given: str, usual: Sequence[str] = USUAL_NAMES) -> list[int]:
    """The positions of the columns in `data.label_column`, or of the one with a usual name."""
    names = listed(given, table.names) or [name for name in table.names if plain(name) in usual]
    if not given and len(names) != 1:
        raise InputError(
            f"In {table.origin}, the label could be {' or '.join(names or table.names)[:300]}; "
            "name it in data.label_column."
        )
    return [table.find(name, "data.label_column") for name in names]


def distinct(table: Table, index: int) -> tuple[list[str], np.ndarray]:
    """A column's distinct cells, in the order of their first rows, and each row's among them."""
    coded = table.texts(index).combine_chunks().dictionary_encode()
    return coded.dictionary.to_pylist(), coded.indices.to_numpy()


def category_keys(table: Table, index: int) -> tuple[np.ndarray, np.ndarray]:
    """The same by `label_key`, with an empty key for a missing value."""
    cells, rows = distinct(table, index)
    keys: dict[str, int] = {}
    own = (label_key(unicodedata.normalize("NFKC", cell)) for cell in cells)
    codes = np.array([keys.setdefault("" if key in MISSING else key, len(keys)) for key in own])
    return np.array(list(keys), object), codes[rows]


def hidden(table: Table, indices: Sequence[int], train: tuple[Table, Sequence[int]]) -> bool:
    """Whether each label is a mark for none, such as a −1 that the training file does not use."""
    used = set(map(label_key, distinct(train[0], train[1][0])[0]))
    marks = {*MISSING_NUMBER, "-1", "-100", "unknown"} - (used - {""})
    return all(set(map(label_key, distinct(table, i)[0])) <= marks for i in indices)


def read_labels(splits: Labelled, spec: DataSpec) -> Labels:
    """The targets of each split, for the task."""
    task = spec.task
    table, indices = splits.get("train") or next(iter(splits.values()))
    names = tuple(table.names[i] for i in indices)
    if task == "classification" and len(names) > 1:
        raise InputError(
            f"data.label_column names {len(names)} columns, and a classifier takes one; set "
            "task=regression or task=multilabel."
        )
    if task == "classification":
        return _classes(splits, spec.num_classes, bool(spec.tokenizer))
    if task == "multilabel" and len(names) == 1:
        return _tags(splits, spec.stored)
    read = _values if task == "regression" else _truths
    stacked = {s: np.stack([read(t, i) for i in own], axis=1) for s, (t, own) in splits.items()}
    return Labels(stacked, names)


def _refuse(table: Table, wrong: np.ndarray, index: int, why: str) -> None:
    if wrong.any():
        row = int(wrong.argmax())
        cell = table.texts(index)[row].as_py()[:40] or "empty"
        more = f" ({wrong.sum():,} rows in all)" if wrong.sum() > 1 else ""
        raise InputError(f"{table.at(row)}: the label is {cell}{more}{why}")


def _values(table: Table, index: int) -> np.ndarray:
    values = table.finite_numbers(index, "for classes set task=classification")
    _refuse(table, np.isnan(values), index, "; fill it in, or remove the row.")
    return values


def _truths(table: Table, index: int) -> np.ndarray:
    cells, rows = distinct(table, index)
    values = np.array([TRUTH.get(label_key(cell), -1) for cell in cells], np.float32)[rows]
    _refuse(table, values < 0, index, f", but {table.names[index]} must be 0 or 1; mend it.")
    return values


def _tags(splits: Labelled, stored: Mapping[str, Any]) -> Labels:
    found, names = {}, dict[str, str]()
    every = " ".join(cell for t, (i,) in splits.values() for cell in distinct(t, i)[0])
    spaced = (not stored or stored.get("spaced_tags", False)) and not re.search(r"[,;|[]", every)
    for split, (table, (index,)) in splits.items():
        cells, rows = distinct(table, index)
        marks = np.array([bool(cell) and cell.casefold() in MISSING for cell in cells])
        _refuse(table, marks[rows], index, ", a missing value. A row with no tags is left empty.")
        sets = [
            {label_key(tag): tag for tag in (str.split if spaced else _split_tags)(cell)}
            for cell in cells
        ]
        found[split], names = (sets, rows), {k: v for s in sets[::-1] for k, v in s.items()} | names
    keys = _in_order(names)
    if not 2 <= len(keys) <= targets.MAX_TAGS or set(keys) <= set(TRUTH):
        raise InputError(
            f"{table.origin} has {len(keys):,} different tag(s), such as {', '.join(keys[:3])}. "
            f"task=multilabel takes a column of 2 to {targets.MAX_TAGS:,} tags, as in `a;b`, or "
            "several columns of 0 and 1 in data.label_column."
        )
    labels = {
        split: np.array([[key in tags for key in keys] for tags in sets], np.float32)[rows]
        for split, (sets, rows) in found.items()
    }
    notes = ["Spaces part the tags, as nothing else does."] * spaced
    return Labels(labels, tuple(names[key] for key in keys), notes, spaced)


def _split_tags(cell: str) -> list[str]:
    if cell.startswith("["):
        with contextlib.suppress(ValueError, SyntaxError):
            if "," in cell or " " not in cell:  # NumPy prints a list with no commas.
                return [str(tag).strip() for tag in ast.literal_eval(cell)]
        cell = re.sub(r"['\"]\s+['\"]|(?<=\d)\s+(?=\d)", ",", cell[1:-1])
    return [tag for part in re.split(r"[,;|]", cell) if (tag := part.strip(" '\""))]


def _in_order(keys: Mapping[str, Any]) -> list[str]:
    whole = all(re.fullmatch(r"-?\d+", key) for key in keys)
    return sorted(keys, key=int) if whole else sorted(keys)


def _classes(splits: Labelled, num_classes: int, texts: bool) -> Labels:
    found, joined = {}, dict[str, None]()
    spellings: dict[str, list[str]] = {}  # For each key its classes, the commonest first.
    for split in sorted(splits, key=lambda split: split != "train"):
        table, (index,) = splits[split]
        cells, rows = distinct(table, index)
        cells = [" ".join(unicodedata.normalize("NFC", cell).split()) for cell in cells]
        keys = [label_key(unicodedata.normalize("NFKC", cell)) for cell in cells]
        stopped = {f"{key}.": key for key in keys if key.isalpha()}
        keys = [stopped.get(key, key) for key in keys]
        counts = np.bincount(rows)
        numeric = all(
            re.fullmatch(r"[-+.,e]*\d[-+.,\de]*", key) for key in {*keys} - {*MISSING_NUMBER}
        )
        marks = {*MISSING_NUMBER} if numeric else set(MISSING) - set(_WORDS if texts else ())
        marks |= targets.rare_dashes(keys, counts) - set(spellings)
        missing = np.array([key in marks for key in keys])[rows]
        _refuse(table, missing, index, ", a missing value; fill it in, or remove the row.")
        several = np.array([key.startswith(("[", "{")) and "," in key for key in keys])[rows]
        _refuse(table, several, index, ". A class must be one value; or set task=multilabel.")
        if not spellings:
            if numeric and not num_classes:
                where = f"{table.origin} ({table.names[index]})"
                targets.refuse_measurements(table.numbers(index)[0], where, sparse=texts)
            if len(set(keys)) > max(len(rows) / 2, 20, num_classes):
                raise InputError(
                    f"{table.origin} has {len(set(keys)):,} different labels in {len(rows):,} "
                    "rows, so they are not classes; name the right column in data.label_column, "
                    "or set task=regression or task=multilabel."
                )
        elif texts and (new := np.array([key not in spellings for key in keys])[rows]).any():
            row = int(new.argmax())
            raise InputError(
                f"{table.at(row)}: the training split has no label {cells[rows[row]]!r}; mend or "
                "remove the row."
            )
        totals, known = collections.Counter[str](), set(spellings)
        for key, count in zip(keys, counts, strict=True):
            totals[key] += count
        for i in np.argsort(-counts, kind="stable"):
            spelling = (
                keys[i] if numeric and not cells[i].isdecimal() else cells[i]
            )  # 1.0, not 007.
            own = spellings.setdefault(keys[i], [spelling])
            # `Aa` and `AA` can be two classes, unless one is rare or new in a later file.
            word = numeric or keys[i] in TRUTH or len(set(keys[i])) > 2
            slip = word or keys[i] in known or 10 * counts[i] <= totals[keys[i]]
            if cells[i] not in own and slip:
                joined |= {} if numeric else {f"{cells[i]} as {own[0]}": None}
                cells[i] = own[0]
            own += [cells[i]] * (cells[i] not in own)
        found[split] = cells, rows
    names = [name for key in _in_order(spellings) for name in sorted(spellings[key])]
    numbers = {name: number for number, name in enumerate(names)}
    labels = {
        split: np.array([numbers[cell] for cell in cells], np.int32)[rows]
        for split, (cells, rows) in found.items()
    }
    notes = [f"Labels that are read in their usual spelling: {few(list(joined))}."] * bool(joined)
    return Labels(labels, tuple(names), notes)
