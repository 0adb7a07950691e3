"""A table of texts, by the product's own readers."""

from ed_jax.data.readers.rows import Cells, Columns, locate_columns, text_header
from ed_jax.data.tables.files import open_table


def read_rows(path):
    table = open_table(path, text_header(Columns()))
    return list(Cells(table, locate_columns(table, Columns())))
