"""A column's cells as categories, which are the same however they are spelt."""

import re
import unicodedata

import numpy as np

from ed_jax.data import missing
from ed_jax.data.tables.table import Table


def label_key(label: str) -> str:
    """Returns one key for `Yes` and `yes`, or for `1`, `1.0`, `1,0` and `1e+00`."""
    whole_number = re.fullmatch(r"([+-]?\d+)([.,]0*)?([eE]\+?0+)?", label)
    if whole_number:
        return str(int(whole_number[1]))
    return " ".join(label.casefold().split())


def distinct(table: Table, index: int) -> tuple[list[str], np.ndarray]:
    """Returns a column's distinct cells, and for each row the position of its cell among them.

    The cells are in the order in which they first occur.
    """
    coded = table.texts(index).combine_chunks().dictionary_encode()
    return coded.dictionary.to_pylist(), coded.indices.to_numpy()


def category_keys(table: Table, index: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns a column's distinct keys, and for each row the position of its key among them.

    The key of a cell is its `label_key`, or empty for a missing value.
    """
    cells, cell_of_row = distinct(table, index)
    code_of_key: dict[str, int] = {}
    codes = []
    for cell in cells:
        key = label_key(unicodedata.normalize("NFKC", cell))
        if key in missing.IN_CELLS:
            key = ""
        codes.append(code_of_key.setdefault(key, len(code_of_key)))
    return np.array(list(code_of_key), object), np.array(codes)[cell_of_row]
