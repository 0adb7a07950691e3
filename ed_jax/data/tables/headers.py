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
from ed_jax.data.tables.table import Table

BLOCK = 2**21  # The characters that are read at once.
_MAX_TITLE_LINES = 20


class NoHeaderError(InputError):
    """A file lacks the columns that were asked for."""


class Header(NamedTuple):
    """How to know the header.

    Attributes:
      fits: of its cells, and of whether nothing like a row is above them.
      wanted, remedy: for the message if no line fits.
      sparse: whether a JSON object may leave out keys.
    """

    fits: Callable[[list[str], bool], Any]
    wanted: str
    remedy: str
    sparse: bool = False

    def absent(self, where: str, found: str) -> InputError:
        return NoHeaderError(
            f"{where}: expected {self.wanted}, but found {found[:300]!r}. {self.remedy}"
        )


@contextlib.contextmanager
def open_bytes(path: epath.Path) -> Iterator[Any]:
    """A file's bytes, unpacked if it is gzipped."""
    with path.open("rb") as stream:
        yield gzip.GzipFile(fileobj=stream) if path.suffix.lower() == ".gz" else stream


def find_encoding(path: epath.Path) -> str:
    """From the first block, and the first few that are not ASCII, which alone could tell."""
    telling: list[bytes] = []
    with open_bytes(path) as stream:
        while len(telling) < 16 and (block := stream.read(2**16)):
            while block[-1] > 127 and (more := stream.read(2)):  # No character is cut.
                block += more
            if not telling or not block.isascii():
                telling.append(block)
    return storage.encoding_of(b"".join(telling), path)


@contextlib.contextmanager
def open_text(path: epath.Path, encoding: str) -> Iterator[IO[str]]:
    """The same as text."""
    with open_bytes(path) as stream:
        yield io.TextIOWrapper(stream, encoding)


def count_filled(cells: Iterable[str]) -> int:
    """How many cells are not blank."""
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
    """A cell's value as its file would spell it. A missing one is empty."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    missing = value is None or (value != value) is True  # pandas' NA has no truth value.
    return "" if missing else str(value)


def from_values(
    origin: str, names: Sequence[str], columns: Iterable[Any], lines: Any, unit: str = "row"
) -> Table:
    """From Python's values. Numbers stay numbers, whose decimal mark is in no doubt."""
    return Table(origin, names, list(map(_column, columns)), np.array(lines, int), unit)


def _column(values: Sequence[Any]) -> pa.ChunkedArray:
    if set(map(type, values)) <= {int, float, type(None)}:
        with contextlib.suppress(pa.ArrowInvalid, OverflowError):  # Past 2⁵³, digits would be lost.
            return pa.chunked_array([pa.array(values, pa.float64(), from_pandas=True)])
    # Half of a surrogate pair, as a text that was cut to a length has, becomes `?`.
    return pa.chunked_array([[as_text(x).encode(errors="replace") for x in values]], pa.string())
