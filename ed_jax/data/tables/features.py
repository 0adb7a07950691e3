"""Which of a table's columns become inputs, and which decide its split."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow.compute as pc

from ed_jax.core.errors import InputError
from ed_jax.data.links import Links
from ed_jax.data.spec import DataSpec
from ed_jax.data.tables import schema
from ed_jax.data.tables.labels import category_keys, listed
from ed_jax.data.tables.roles import find_links, role_of
from ed_jax.data.tables.schema import Column
from ed_jax.data.tables.table import Table, plain

_KEYS = ("feature_columns", "ignore_columns", "categorical_columns")
_REASONS = {"date": "dates", "words": "an id or free text"}


class Features:
    """A table's columns but its labels, as `data.*` and their values say."""

    def __init__(self, table: Table, labels: Sequence[int], spec: DataSpec) -> None:
        self._table, self._spec = table, spec
        self._indices = [i for i in range(len(table.names)) if i not in labels]

    def _named(self, key: str) -> set[int]:
        """A held-out file may lack such a column. `fit` requires them of the training file."""
        present = set(map(plain, self._table.names))
        names = (name for name in self._listed(key) if plain(name) in present)
        return {self._table.find(name, f"data.{key}") for name in names}

    def _listed(self, key: str) -> list[str]:
        return listed(getattr(self._spec, key), self._table.names)

    @functools.cached_property
    def _roles(self) -> dict[int, str]:
        """Of the columns that the user has not made inputs. One that is left out still links."""
        chosen = self._named("feature_columns") | self._named("categorical_columns")
        roles = {i: role_of(self._table, i) for i in self._indices}
        return {i: role for i, role in roles.items() if i not in chosen or role != "id"}

    @functools.cached_property
    def links(self) -> Links:
        return find_links(self._table, self._roles, self._spec)

    @functools.cached_property
    def _uses(self) -> dict[int, str]:
        table, uses = self._table, {}
        wanted, ignored, categorical = map(self._named, _KEYS)
        for i in self._indices:
            role, name = self._roles.get(i), table.names[i]
            if i in ignored or (wanted and i not in wanted | categorical):
                uses[i] = "left out as asked"
            elif i in categorical or (
                i in wanted and role != "number" and table.numbers(i)[1].any()
            ):
                uses[i] = "one-hot"
            elif i not in wanted and name in self.links.by:
                uses[i] = "left out as an id"
            elif i in wanted or role == "number":
                uses[i] = "standardised"
            else:
                cells = table.texts(i)
                filled = pc.sum(pc.not_equal(cells, "")).as_py()
                many = pc.count_distinct(cells).as_py() > max(filled / 2, 10 * (role != "id"))
                gone = many or role == "row number" or name == self.links.clock != ""
                uses[i] = f"left out as {_REASONS.get(str(role), 'an id')}" if gone else "one-hot"
        return uses

    def values(self) -> Iterator[np.ndarray]:
        """A number for each cell of each column that is an input."""
        yield np.zeros(len(self._table))
        for i, use in self._uses.items():
            if use == "standardised" and not (read := self._table.numbers(i))[1].any():
                yield read[0]
            elif not use.startswith("left out"):
                yield category_keys(self._table, i)[1]

    def fit(self, rows: np.ndarray) -> list[Column]:
        """From the training `rows`."""
        table, columns = self._table, []
        for key in _KEYS:
            for name in self._listed(key):
                table.find(name, f"data.{key}")
        for i, use in self._uses.items():
            fit = {"standardised": schema.fit_numbers, "one-hot": schema.fit_categories}.get(use)
            column = fit(table, i, rows) if fit else Column(table.names[i], use)
            if fit and self._spec.folds:  # With the same inputs, all folds share a compiled step.
                whole = fit(table, i, np.arange(len(table)))
                column = (
                    whole._replace(mean=column.mean, scale=column.scale) if column.width else whole
                )
            if column.width and not column.name:
                raise InputError(f"Column {i + 1} of {table.origin} has no name; give it one.")
            if column.name or "constant" not in column.use:
                columns.append(column)
        if not any(column.width for column in columns):
            raise InputError(
                f"{table.origin} has no column to learn from. {' '.join(schema.describe(columns))} "
                "For texts, use --config=glue_bert; to keep a column, name it in "
                "data.feature_columns."
            )
        return columns
