"""Which of a table's columns become inputs, and which decide its split."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow.compute as pc

from ed_jax.core.errors import InputError
from ed_jax.data.links import Links
from ed_jax.data.spec import DataSpec
from ed_jax.data.tables import schema
from ed_jax.data.tables.categories import category_keys
from ed_jax.data.tables.labels import listed
from ed_jax.data.tables.roles import Role, find_links, role_of
from ed_jax.data.tables.schema import CONSTANT, ONE_HOT, STANDARDISED, Column
from ed_jax.data.tables.table import Table, plain

_COLUMN_KEYS = ("feature_columns", "ignore_columns", "categorical_columns")


class Features:
    """The columns of a table other than its labels, used as the config and their values say."""

    def __init__(self, table: Table, labels: Sequence[int], spec: DataSpec) -> None:
        self._table = table
        self._spec = spec
        self._indices = [i for i in range(len(table.names)) if i not in labels]

    @functools.cached_property
    def links(self) -> Links:
        """The ids that rows share, and their order in time."""
        return find_links(self._table, self._roles, self._spec)

    def values(self) -> Iterator[np.ndarray]:
        """Yields a number for each cell of each column that is an input, to tell equal rows."""
        yield np.zeros(len(self._table))  # Even a table without inputs shows its length.
        for index, use in self._uses.items():
            if use == STANDARDISED:
                numbers = self._table.numbers(index)
                if not numbers.invalid.any():
                    yield numbers.values
                    continue
            if use in (STANDARDISED, ONE_HOT):
                _, codes = category_keys(self._table, index)
                yield codes

    def fit(self, rows: np.ndarray) -> list[Column]:
        """Infers from the training `rows` how each column becomes inputs."""
        table = self._table
        for key in _COLUMN_KEYS:
            for name in self._names_in(key):
                table.find(name, f"data.{key}")  # It refuses a name that the file lacks.
        columns = []
        for index, use in self._uses.items():
            column = self._fit_column(index, use, rows)
            if column.width and not column.name:
                raise InputError(f"Column {index + 1} of {table.origin} has no name; give it one.")
            if column.name or column.use != CONSTANT:
                columns.append(column)
        if not any(column.width for column in columns):
            raise InputError(
                f"{table.origin} has no column to learn from. {' '.join(schema.describe(columns))} "
                "For texts, use --config=glue_bert; to keep a column, name it in "
                "data.feature_columns."
            )
        return columns

    def _fit_column(self, index: int, use: str, rows: np.ndarray) -> Column:
        if use not in (STANDARDISED, ONE_HOT):
            return Column(self._table.names[index], use)
        fit = schema.fit_numbers if use == STANDARDISED else schema.fit_categories
        column = fit(self._table, index, rows)
        if not self._spec.folds:
            return column
        # All rows decide which inputs there are, so that all folds share a compiled step.
        of_all_rows = fit(self._table, index, np.arange(len(self._table)))
        if not column.width:
            return of_all_rows
        return of_all_rows._replace(mean=column.mean, scale=column.scale)

    def _names_in(self, key: str) -> list[str]:
        return listed(getattr(self._spec, key), self._table.names)

    def _columns_in(self, key: str) -> set[int]:
        """Finds the columns that a config key names, and passes over those that the file lacks.

        A held-out file may lack them. `fit` requires them of the training file.
        """
        present = {plain(name) for name in self._table.names}
        names = [name for name in self._names_in(key) if plain(name) in present]
        return {self._table.find(name, f"data.{key}") for name in names}

    @functools.cached_property
    def _roles(self) -> dict[int, Role]:
        """The role of each column, without the ids that the user has made inputs.

        An id that the user has left out is among them, so it still links rows.
        """
        chosen = self._columns_in("feature_columns") | self._columns_in("categorical_columns")
        roles = {index: role_of(self._table, index) for index in self._indices}
        return {index: role for index, role in roles.items() if index not in chosen or role != "id"}

    @functools.cached_property
    def _uses(self) -> dict[int, str]:
        """The `Column.use` of each column: what the user asks for, or else a guess."""
        wanted = self._columns_in("feature_columns")
        ignored = self._columns_in("ignore_columns")
        categorical = self._columns_in("categorical_columns")
        uses = {}
        for index in self._indices:
            role = self._roles.get(index)
            unwanted = bool(wanted) and index not in wanted | categorical
            if index in ignored or unwanted:
                uses[index] = "left out as asked"
            elif index in categorical:
                uses[index] = ONE_HOT
            elif index in wanted:
                has_words = role != "number" and self._table.numbers(index).invalid.any()
                uses[index] = ONE_HOT if has_words else STANDARDISED
            else:
                uses[index] = self._guess_use(index, role)
        return uses

    def _guess_use(self, index: int, role: Role | None) -> str:
        name = self._table.names[index]
        if name in self.links.by:
            return "left out as an id"
        if role == "number":
            return STANDARDISED
        is_clock = name != "" and name == self.links.clock
        if role != "row number" and not is_clock and self._has_few_values(index, role):
            return ONE_HOT
        if role == "date":
            return "left out as dates"
        if role == "words":
            return "left out as an id or free text"
        return "left out as an id"

    def _has_few_values(self, index: int, role: Role | None) -> bool:
        """Returns whether values occur twice on average or, unless they are ids, are at most 10."""
        cells = self._table.texts(index)
        num_filled = pc.sum(pc.not_equal(cells, "")).as_py()
        num_distinct = pc.count_distinct(cells).as_py()
        return num_distinct <= num_filled / 2 or (role != "id" and num_distinct <= 10)
