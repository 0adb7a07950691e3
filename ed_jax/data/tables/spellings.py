"""Tells which cells of a label column are spellings of one class, such as `Cat` and `cat.`."""

import collections
import dataclasses
import re
import unicodedata

import numpy as np

from ed_jax.data import missing
from ed_jax.data.classes import TRUTH
from ed_jax.data.tables.categories import distinct, label_key
from ed_jax.data.tables.table import Table

_NUMBER = re.compile(r"[-+.,e]*\d[-+.,\de]*")


@dataclasses.dataclass(frozen=True)
class LabelCells:
    """The distinct cells of one file's label column.

    Attributes:
      cells: their texts, with single spaces between words.
      keys: for each cell, a key that its other spellings share.
      counts: for each cell, the number of rows that hold it.
      cell_of_row: for each row, the position of its cell.
      numeric: whether all cells are numbers or missing.
    """

    cells: list[str]
    keys: list[str]
    counts: np.ndarray
    cell_of_row: np.ndarray
    numeric: bool

    @classmethod
    def read(cls, table: Table, index: int) -> "LabelCells":
        cells, cell_of_row = distinct(table, index)
        cells = [" ".join(unicodedata.normalize("NFC", cell).split()) for cell in cells]
        keys = [label_key(unicodedata.normalize("NFKC", cell)) for cell in cells]
        # `dog.` is `dog`, but only if the column has that too.
        without_stop = {f"{key}.": key for key in keys if key.isalpha()}
        keys = [without_stop.get(key, key) for key in keys]
        numeric = all(_NUMBER.fullmatch(key) for key in set(keys).difference(missing.IN_NUMBERS))
        return cls(cells, keys, np.bincount(cell_of_row), cell_of_row, numeric)

    def rows_where(self, flags: list[bool]) -> np.ndarray:
        """Turns a flag for each distinct cell into a flag for each row."""
        return np.array(flags)[self.cell_of_row]


class Spellings:
    """The classes of a data set's files, which are added one by one, the training file first.

    Attributes:
      names_by_key: the classes that share each key, the commonest first. Most keys have one.
      joined: for each pair of a spelling and the class that it was read as, `cat as Cat`.
    """

    def __init__(self) -> None:
        self.names_by_key: dict[str, list[str]] = {}
        self.joined: list[str] = []

    def add(self, column: LabelCells) -> list[str]:
        """Adds a file's labels, and returns the name of the class of each distinct cell."""
        earlier_keys = set(self.names_by_key)
        rows_by_key = collections.Counter[str]()
        for key, count in zip(column.keys, column.counts, strict=True):
            rows_by_key[key] += count

        class_names = list(column.cells)
        for i in np.argsort(-column.counts, kind="stable"):
            cell = column.cells[i]
            key = column.keys[i]
            # `1.0` is named `1`, but `007` keeps its zeros.
            first_name = key if column.numeric and not cell.isdecimal() else cell
            names = self.names_by_key.setdefault(key, [first_name])
            if cell in names:
                continue
            # Short codes such as `Aa` and `AA` are two classes, unless one of them is rare or is
            # new in a later file.
            is_code = not column.numeric and key not in TRUTH and len(set(key)) <= 2
            is_common = 10 * column.counts[i] > rows_by_key[key]
            if is_code and is_common and key not in earlier_keys:
                names.append(cell)
                continue
            class_names[i] = names[0]
            if not column.numeric:
                self.joined.append(f"{cell} as {names[0]}")
        return class_names
