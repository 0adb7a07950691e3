"""How a run reads a table's columns: inferred once from its training rows, and then stored."""

import collections
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.data import missing
from ed_jax.data.classes import TRUTH
from ed_jax.data.sources import few
from ed_jax.data.tables.categories import category_keys
from ed_jax.data.tables.table import Table
from ed_jax.data.targets import varies

MAX_CATEGORIES = 100

# Runs store these values of `Column.use`, and show them to the user.
STANDARDISED = "standardised"
ONE_HOT = "one-hot"
CONSTANT = "left out as constant"

_REMEDY = "name the column in data.categorical_columns or data.ignore_columns"


class Column(NamedTuple):
    """Says how one column becomes inputs.

    Attributes:
      name: the column's name in the training file.
      use: `standardised`, `one-hot`, `one-hot in its 100 commonest values`, or `left out as …`.
      mean: what is subtracted from a standardised column.
      scale: what a standardised column is then divided by.
      categories: the keys of the values that have an input each. Any other value is all zeros.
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
        """The number of inputs that the column gives."""
        return int(self.use == STANDARDISED) + len(self.categories) + int(self.flagged)


def fit_numbers(table: Table, index: int, rows: np.ndarray) -> Column:
    """Measures the mean and the scale of a column, in the training `rows`."""
    name = table.names[index]
    unit = table.unit_of(index)
    values = table.finite_numbers(index, _REMEDY, unit)[rows]
    known = values[~np.isnan(values)]
    if len(known) == 0:
        return Column(name, CONSTANT)
    has_missing = len(known) < len(values)
    varying = varies(known)
    if not varying and not has_missing:
        return Column(name, CONSTANT)
    scale = float(known.std()) if varying else 1.0
    return Column(name, STANDARDISED, float(known.mean()), scale, flagged=has_missing, unit=unit)


def fit_categories(table: Table, index: int, rows: np.ndarray) -> Column:
    """Finds the commonest categories of a column, in the training `rows`."""
    name = table.names[index]
    keys, codes = category_keys(table, index)
    seen, first_rows, counts = np.unique(codes[rows], return_index=True, return_counts=True)
    if len(seen) < 2:
        return Column(name, CONSTANT)
    filled = keys[seen] != ""
    commonest_first = np.lexsort((first_rows[filled], -counts[filled]))
    categories = keys[seen[filled][commonest_first]].tolist()
    use = ONE_HOT
    if len(categories) > MAX_CATEGORIES:
        use = f"one-hot in its {MAX_CATEGORIES} commonest values"
    return Column(name, use, categories=categories[:MAX_CATEGORIES], flagged=not filled.all())


class Reader:
    """Reads tables through a run's columns, and counts the values that those do not know."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = [column for column in columns if column.width]
        self._rows_read = 0
        self._unknown = {column.name: collections.Counter[str]() for column in self._columns}

    def encode(self, table: Table, parts: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns the inputs of each named set of rows in `parts`."""
        width = sum(column.width for column in self._columns)
        count = sum(len(rows) for rows in parts.values())
        if 4 * width * count > storage.max_data_bytes():
            raise InputError(
                f"{table.origin} gives {count:,} rows of {width:,} inputs, over a quarter of "
                "memory; use fewer rows, or name columns in data.ignore_columns."
            )
        inputs = {part: np.zeros((len(rows), width), np.float32) for part, rows in parts.items()}
        self._rows_read += count
        all_rows = np.concatenate(list(parts.values()))
        start = 0
        for column in self._columns:
            index = table.find(column.name, "the model's inputs")
            if column.categories:
                positions = self._read_categories(table, index, column, all_rows)
                for part, rows in parts.items():
                    _set_one_hot(inputs[part], start, positions[rows])
            else:
                values, is_missing = self._read_numbers(table, index, column, all_rows)
                for part, rows in parts.items():
                    inputs[part][:, start] = values[rows]
                    if column.flagged:
                        inputs[part][:, start + 1] = is_missing[rows]
            start += column.width
        return inputs

    def _read_categories(
        self, table: Table, index: int, column: Column, counted_rows: np.ndarray
    ) -> np.ndarray:
        """Returns for each row the position of its input among the column's, or −1 for none."""
        keys, codes = category_keys(table, index)
        positions = _positions_of(keys, column)
        if column.use == ONE_HOT:  # Otherwise training too had values without an input.
            counts = np.bincount(codes[counted_rows], minlength=len(keys))
            unknown = positions < 0
            self._unknown[column.name] += dict(zip(keys[unknown], counts[unknown], strict=True))
        return positions[codes]

    def _read_numbers(
        self, table: Table, index: int, column: Column, counted_rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns a standardised column, and which values are missing. Those get the mean, 0."""
        values = (_numbers_as_trained(table, index, column) - column.mean) / column.scale
        is_missing = np.isnan(values)
        if not column.flagged:
            self._unknown[column.name] += {"": is_missing[counted_rows].sum()}
        return np.where(is_missing, 0, values).astype(np.float32), is_missing

    def notes(self, origin: str) -> list[str]:
        """Names the values that training lacked, and refuses a column that mostly had such."""
        notes = []
        for name, unknown in self._unknown.items():
            if not unknown:
                continue
            values = few([key or "(missing)" for key, _ in unknown.most_common()], 5)
            share = f"{unknown.total():,} of {self._rows_read:,} rows"
            note = f"{name} has values that training lacks in {share}: {values}."
            if self._rows_read >= 5 and 2 * unknown.total() > self._rows_read:
                raise InputError(
                    f"In {origin}, {note} Spell them as in training, or train with the column in "
                    "data.ignore_columns."
                )
            notes.append(note)
        return notes


def _set_one_hot(inputs: np.ndarray, start: int, positions: np.ndarray) -> None:
    rows = np.flatnonzero(positions >= 0)
    inputs[rows, start + positions[rows]] = 1


def _numbers_as_trained(table: Table, index: int, column: Column) -> np.ndarray:
    """Reads a column in the unit that it had in training."""
    # A column of 0s and 1s may come back as `yes` and `no`.
    may_be_binary = 0 < column.mean < 1
    if may_be_binary and table.numbers(index).invalid.any():
        keys, codes = category_keys(table, index)
        if set(keys) <= {*TRUTH, ""}:
            return np.array([TRUTH.get(key, np.nan) for key in keys])[codes]
    values = table.finite_numbers(index, _REMEDY, column.unit)
    had_percent = column.unit == "%"
    has_percent = table.unit_of(index) == "%"
    if had_percent != has_percent and not np.isnan(values).all():
        raise InputError(
            f"{table.origin} and the training data differ in whether {column.name} has percent "
            "signs, so 0.4 could be 0.4% or 40%. Write it as in training, or train with the "
            "column in data.ignore_columns."
        )
    return values


def _positions_of(keys: np.ndarray, column: Column) -> np.ndarray:
    """Returns the position of each key's input among the column's, or −1 if it has none."""
    trained_keys = list(column.categories)
    if column.flagged:
        trained_keys.append("")
    exact = {key: position for position, key in enumerate(trained_keys)}
    loose: dict[object, int] = {}
    for key, position in exact.items():
        loose.setdefault(_loose_key(key), position)
    return np.array([exact.get(key, loose.get(_loose_key(key), -1)) for key in keys], int)


def _loose_key(key: str) -> object:
    """Returns what a key still is when another file format respells it, as `True` to `1`."""
    if re.fullmatch(r"[-+]?\d*[.,]?\d+", key):
        return float(key.replace(",", "."))
    if key in missing.NONE_WORDS:
        return ""
    if key in TRUTH:
        return TRUTH[key]
    return re.sub(r"[ t]00:00:00.*", "", key)  # A date may have gained a time of midnight.


def describe(columns: Sequence[Column]) -> list[str]:
    """Returns notes that say what is done with each column."""
    names_by_use: dict[str, list[str]] = {}
    for column in columns:
        names_by_use.setdefault(column.use, []).append(column.name or "(no name)")
    flagged = [column.name for column in columns if column.flagged]
    if flagged:
        names_by_use["missing values filled and flagged"] = flagged
    return [f"{use.capitalize()}: {few(names, 60)}." for use, names in names_by_use.items()]
