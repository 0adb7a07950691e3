"""Turns a table's columns into a model's inputs, by what the training rows hold."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.data.tables.labels import distinct, label_key
from ed_jax.data.tables.table import MISSING, Table, plain

MAX_CATEGORIES = 100
_ID = re.compile(r"(?i:(.*[\W_])?(id|uuid)|idx|index|key|row|no\.?|nr\.?|#)|.*[a-z](Id|ID)")
_UNNAMED = re.compile(r"(unnamed\d+|indexlevel\d+)?")
_DATE = re.compile(r"\d{1,4}[-./]\d\d?[-./]\d{1,4}\b.*")
_REMEDY = "name the column in data.categorical_columns or data.ignore_columns"


class Column(NamedTuple):
    """What is done with a column: it is `standardised`, `one-hot` or left out for some reason.

    Attributes:
      categories: their keys. Any other value is all zeros.
      flagged: whether one more input says that the value is missing.
    """

    name: str
    use: str
    mean: float = 0.0
    scale: float = 1.0
    categories: Sequence[str] = ()
    flagged: bool = False

    @property
    def width(self) -> int:
        return (self.use == "standardised") + len(self.categories) + self.flagged


def fit_column(table: Table, index: int, rows: np.ndarray, kind: str = "") -> Column:
    """From the training `rows`. A `kind` of `wanted` or `categorical` overrules the guesses."""
    name = table.names[index]
    if kind != "categorical":
        values, wrong = table.numbers(index)
        numbers = values[~np.isnan(values)]
        if not wrong.any() or (4 * wrong.sum() < len(numbers) and len(np.unique(numbers)) > 10):
            if not kind and _is_id(name, numbers, len(table)):
                return Column(name, "left out as an id")
            if wrong.any() or np.isinf(numbers).any():
                table.finite_numbers(index, _REMEDY)
            if kind or not _ID.fullmatch(name):
                return _numeric(name, values[rows])
    keys, codes = _keys(table, index)
    seen, first, counts = np.unique(codes[rows], return_index=True, return_counts=True)
    filled = keys[seen] != ""
    seen, first, counts = seen[filled], first[filled], counts[filled]
    if not kind and len(seen) > max(counts.sum() / 2, 10):
        dates = _DATE.fullmatch(keys[seen[0]])
        return Column(name, "left out as dates" if dates else "left out as an id or free text")
    if len(seen) + (not filled.all()) < 2:
        return Column(name, "left out as constant")
    kept = np.lexsort((first, -counts))[:MAX_CATEGORIES]
    use = "one-hot" if len(kept) == len(seen) else f"one-hot in its {len(kept)} commonest values"
    return Column(name, use, categories=keys[seen[kept]].tolist(), flagged=not filled.all())


def _is_id(name: str, numbers: np.ndarray, count: int) -> bool:
    if _UNNAMED.fullmatch(plain(name)) or _ID.fullmatch(name):
        return len(np.unique(numbers)) > count / 2
    return len(numbers) == count > 20 and bool((np.diff(numbers) == 1).all())


def _numeric(name: str, values: np.ndarray) -> Column:
    known = values[~np.isnan(values)]
    flagged, varies = len(known) < len(values), len(known) and np.ptp(known) > 0
    if not (varies or (flagged and len(known))):
        return Column(name, "left out as constant")
    scale = float(known.std()) if varies else 1.0
    return Column(name, "standardised", float(known.mean()), scale, flagged=flagged)


def _keys(table: Table, index: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct keys, with an empty one for a missing value, and each row's among them."""
    cells, rows = distinct(table, index)
    keys: dict[str, int] = {}
    own = (
        "" if key in MISSING else key
        for key in (label_key(unicodedata.normalize("NFKC", cell)) for cell in cells)
    )
    codes = np.array([keys.setdefault(key, len(keys)) for key in own])
    return np.array(list(keys), object), codes[rows]


def encode(
    table: Table, columns: Sequence[Column], parts: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The inputs of some sets of rows. A missing number is filled with the training mean."""
    width, count = sum(column.width for column in columns), sum(map(len, parts.values()))
    if 4 * width * count > storage.memory_share():
        raise InputError(
            f"{table.origin} gives {count:,} rows of {width:,} inputs, over a quarter of memory; "
            "use fewer rows, or name columns in data.ignore_columns."
        )
    inputs, start = {k: np.zeros((len(rows), width), np.float32) for k, rows in parts.items()}, 0
    for column in (column for column in columns if column.width):
        index = table.find(column.name, "the model's inputs")
        if column.categories:
            keys, codes = _keys(table, index)
            places = {key: i for i, key in enumerate([*column.categories, *[""] * column.flagged])}
            hot = np.array([places.get(key, -1) for key in keys])[codes]
            for part, rows in parts.items():
                (known,) = np.nonzero(hot[rows] >= 0)
                inputs[part][known, start + hot[rows][known]] = 1
        else:
            values = (table.finite_numbers(index, _REMEDY) - column.mean) / column.scale
            missing = np.isnan(values)
            values = np.where(missing, 0, values).astype(np.float32)
            for part, rows in parts.items():
                inputs[part][:, start] = values[rows]
                if column.flagged:
                    inputs[part][:, start + 1] = missing[rows]
        start += column.width
    return inputs


def describe(columns: Sequence[Column]) -> list[str]:
    """What was done with each column."""
    groups: dict[str, list[str]] = {}
    for column in columns:
        groups.setdefault(column.use, []).append(column.name or "(no name)")
    if flagged := [column.name for column in columns if column.flagged]:
        groups["missing values filled and flagged"] = flagged
    return [
        f"{use.capitalize()}: {', '.join(names[:60])}"
        + (f", and {len(names) - 60:,} more (see config.json)." if len(names) > 60 else ".")
        for use, names in groups.items()
    ]
