"""How a run reads a table's columns: inferred once from its training rows, and then stored."""

import collections
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.data.classes import TRUTH
from ed_jax.data.sources import few
from ed_jax.data.tables.labels import category_keys
from ed_jax.data.tables.table import Table
from ed_jax.data.targets import varies

MAX_CATEGORIES = 100
_REMEDY = "name the column in data.categorical_columns or data.ignore_columns"


class Column(NamedTuple):
    """What is done with a column: it is `standardised`, `one-hot` or left out for some reason.

    Attributes:
      categories: their keys. Any other value is all zeros.
      flagged: whether one more input says that the value is missing.
      unit: what follows its numbers, such as `kg` or `%`; or the type of durations.
    """

    name: str
    use: str
    mean: float = 0.0
    scale: float = 1.0
    categories: Sequence[str] = ()
    flagged: bool = False
    unit: str = ""

    @property
    def width(self) -> int:
        return (self.use == "standardised") + len(self.categories) + self.flagged


def fit_numbers(table: Table, index: int, rows: np.ndarray) -> Column:
    """The mean and the scale of a column, in the training `rows`."""
    name, unit = table.names[index], table.unit_of(index)
    values = table.finite_numbers(index, _REMEDY, unit)[rows]
    known = values[~np.isnan(values)]
    flagged, varying = len(known) < len(values), len(known) and varies(known)
    if not (varying or (flagged and len(known))):
        return Column(name, "left out as constant")
    scale = float(known.std()) if varying else 1.0
    return Column(name, "standardised", float(known.mean()), scale, flagged=flagged, unit=unit)


def fit_categories(table: Table, index: int, rows: np.ndarray) -> Column:
    """The commonest categories of a column, in the training `rows`."""
    name, (keys, codes) = table.names[index], category_keys(table, index)
    seen, first, counts = np.unique(codes[rows], return_index=True, return_counts=True)
    filled = keys[seen] != ""
    seen, first, counts = seen[filled], first[filled], counts[filled]
    if len(seen) + (not filled.all()) < 2:
        return Column(name, "left out as constant")
    kept = np.lexsort((first, -counts))[:MAX_CATEGORIES]
    use = "one-hot" if len(kept) == len(seen) else f"one-hot in its {len(kept)} commonest values"
    return Column(name, use, categories=keys[seen[kept]].tolist(), flagged=not filled.all())


class Reader:
    """Reads tables through a run's columns, and counts the values that those do not know."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = [column for column in columns if column.width]
        self._rows = 0
        self._unknown = {column.name: collections.Counter[str]() for column in self._columns}

    def encode(self, table: Table, parts: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The inputs of some sets of rows. A missing number is filled with the training mean."""
        width, count = sum(c.width for c in self._columns), sum(map(len, parts.values()))
        if 4 * width * count > storage.memory_share():
            raise InputError(
                f"{table.origin} gives {count:,} rows of {width:,} inputs, over a quarter of "
                "memory; use fewer rows, or name columns in data.ignore_columns."
            )
        inputs = {k: np.zeros((len(rows), width), np.float32) for k, rows in parts.items()}
        start, self._rows, every = 0, self._rows + count, np.concatenate(list(parts.values()))
        for column in self._columns:
            index, unknown = (
                table.find(column.name, "the model's inputs"),
                self._unknown[column.name],
            )
            if column.categories:
                keys, codes = category_keys(table, index)
                places = _places(keys, column)
                counts = np.bincount(codes[every], minlength=len(keys))
                if column.use == "one-hot":  # Otherwise training too had values without an input.
                    unknown += dict(zip(keys[places < 0], counts[places < 0], strict=True))
                for part, rows in parts.items():
                    (known,) = np.nonzero((hot := places[codes[rows]]) >= 0)
                    inputs[part][known, start + hot[known]] = 1
            else:
                values = (self._numbers(table, index, column) - column.mean) / column.scale
                missing = np.isnan(values)
                values = np.where(missing, 0, values).astype(np.float32)
                unknown += {"": 0 if column.flagged else missing[every].sum()}
                for part, rows in parts.items():
                    inputs[part][:, start] = values[rows]
                    if column.flagged:
                        inputs[part][:, start + 1] = missing[rows]
            start += column.width
        return inputs

    def _numbers(self, table: Table, index: int, column: Column) -> np.ndarray:
        if 0 < column.mean < 1 and table.numbers(index)[1].any():
            keys, codes = category_keys(table, index)
            if set(keys) <= {*TRUTH, ""}:
                return np.array([TRUTH.get(key, np.nan) for key in keys])[codes]
        values = table.finite_numbers(index, _REMEDY, column.unit)
        if (column.unit == "%") != (table.unit_of(index) == "%") and not np.isnan(values).all():
            raise InputError(
                f"{table.origin} and the training data differ in whether {column.name} has percent "
                "signs, so 0.4 could be 0.4% or 40%. Write it as in training, or train with the "
                "column in data.ignore_columns."
            )
        return values

    def notes(self, origin: str) -> list[str]:
        """Names what was unknown, and refuses a column that mostly was."""
        notes = []
        for name, unknown in self._unknown.items():
            values = few([key or "(missing)" for key, _ in unknown.most_common()], 5)
            share = f"{unknown.total():,} of {self._rows:,} rows"
            text = f"{name} has values that training lacks in {share}: {values}."
            if self._rows >= 5 and 2 * unknown.total() > self._rows:
                raise InputError(
                    f"In {origin}, {text} Spell them as in training, or train with the column in "
                    "data.ignore_columns."
                )
            notes += [text] * bool(unknown)
        return notes


def _places(keys: np.ndarray, column: Column) -> np.ndarray:
    """Each key's input or −1, also if another type has respelt it: as `1` does `True`."""

    def loose(key: str) -> object:
        if re.fullmatch(r"[-+]?\d*[.,]?\d+", key):
            return float(key.replace(",", "."))
        return "" if key in ("none", "na") else TRUTH.get(key, re.sub(r"[ t]00:00:00.*", "", key))

    exact = {key: i for i, key in enumerate([*column.categories, *[""] * column.flagged])}
    near = {loose(key): i for key, i in reversed(exact.items())}
    return np.array([exact.get(key, near.get(loose(key), -1)) for key in keys], int)


def describe(columns: Sequence[Column]) -> list[str]:
    """What was done with each column."""
    groups: dict[str, list[str]] = {}
    for column in columns:
        groups.setdefault(column.use, []).append(column.name or "(no name)")
    if flagged := [column.name for column in columns if column.flagged]:
        groups["missing values filled and flagged"] = flagged
    return [f"{use.capitalize()}: {few(names, 60)}." for use, names in groups.items()]
