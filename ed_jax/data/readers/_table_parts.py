"""What the readers of all table formats share: opening a file, and finding its header."""

import contextlib
import gzip
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
from etils import epath

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.data.readers._table import Table

_MAX_TITLE_LINES = 20


class NoHeaderError(InputError):
    """A file lacks the columns that were asked for."""


class Header(NamedTuple):
    """How to know the header: by `fits(cells, nothing like a row is above)`. And what it lacks."""

    fits: Callable[[list[str], bool], Any]
    wanted: str
    remedy: str

    def absent(self, where: str, found: str) -> InputError:
        return NoHeaderError(
            f"{where}: expected {self.wanted}, but found {found[:300]!r}. {self.remedy}"
        )


@contextlib.contextmanager
def open_bytes(path: epath.Path) -> Iterator[Any]:
    with path.open("rb") as stream:
        yield gzip.GzipFile(fileobj=stream) if path.suffix.lower() == ".gz" else stream


def find_encoding(path: epath.Path) -> str:
    """From the first block, and the first few that are not ASCII, which alone could tell."""
    telling, size = [], 0
    with open_bytes(path) as stream:
        while block := stream.read(2**16):
            while block[-1] > 127 and (more := stream.read(2)):  # No character is cut.
                block += more
            if not size or (len(telling) < 16 and not block.isascii()):
                telling.append(block)
            if (size := size + len(block)) > storage._memory_share():
                raise InputError(f"{path} unpacks to over a quarter of memory; use a part of it.")
    return storage._encoding_of(b"".join(telling), path)


@contextlib.contextmanager
def open_text(path: epath.Path, encoding: str) -> Iterator[IO[str]]:
    with open_bytes(path) as stream:
        yield io.TextIOWrapper(stream, encoding)


def count_filled(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def find_header(rows: Sequence[dict[str, list[str]]], header: Header) -> tuple[int, str] | None:
    """Of rows as each delimiter splits them. A title is narrower than the row below it."""
    found = []
    filled = [i for i, row in enumerate(rows) if any(map(count_filled, row.values()))]
    for i, below in itertools.pairwise([*filled, *filled[-1:]][: _MAX_TITLE_LINES + 1]):
        for delimiter, cells in rows[i].items():
            first = not any(count_filled(above[delimiter]) > 1 for above in rows[:i])
            if header.fits([cell.strip() for cell in cells], first):
                found.append((len(cells) != len(rows[below][delimiter]), i, delimiter))
    return min(found, key=lambda entry: entry[0])[1:] if found else None


def as_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return "" if value is None or value != value else str(value)


def from_values(origin: str, names: list[str], rows: list[Any], lines: Any, unit: str) -> Table:
    """From Python's values. Numbers stay numbers, whose decimal mark is in no doubt."""
    columns = []
    for i in range(len(names)):
        values = [None if row[i] == "" else row[i] for row in rows]
        kinds = set(map(type, values)) - {type(None)}
        if kinds <= {int, float} and not any(isinstance(x, int) and abs(x) > 2**53 for x in values):
            columns.append(pa.chunked_array([pa.array(values, pa.float64(), from_pandas=True)]))
        else:  # Half of a surrogate pair, as a text cut to a length has, becomes `?`.
            cells = [as_text(value).encode(errors="replace") for value in values]
            columns.append(pa.chunked_array([cells], pa.string()))
    return Table(origin, names, columns, np.array(lines, int), unit)
