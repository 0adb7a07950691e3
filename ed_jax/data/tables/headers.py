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
_LONG_LINES_PER_BLOCK = 512
_MAX_TITLE_LINES = 20


class NoHeaderError(InputError):
    """A file lacks the columns that were asked for."""


class Header(NamedTuple):
    """Says how to recognise a table's header.

    Attributes:
      fits: `fits(cells, first)` is true if a row's cells are the header. `first` says that
        nothing above them looks like a row.
      wanted: the columns that are expected, for the message if no line fits.
      remedy: the sentence that ends that message.
      sparse: whether a JSON object may leave out keys.
    """

    fits: Callable[[list[str], bool], Any]
    wanted: str
    remedy: str
    sparse: bool = False

    def absent(self, where: str, seen: str) -> InputError:
        """Returns the error for a file that has the text `seen` in place of this header."""
        return NoHeaderError(
            f"{where}: expected {self.wanted}, but found {seen[:300]!r}. {self.remedy}"
        )


@contextlib.contextmanager
def open_bytes(path: epath.Path) -> Iterator[Any]:
    """Opens a file as bytes, and unpacks it if it is gzipped."""
    with path.open("rb") as stream:
        yield gzip.GzipFile(fileobj=stream) if path.suffix.lower() == ".gz" else stream


def find_encoding(path: epath.Path) -> str:
    """Detects a file's encoding from its first block, and the first few that are not ASCII.

    Blocks of ASCII could not tell UTF-8 from Windows-1252.
    """
    samples: list[bytes] = []
    with open_bytes(path) as stream:
        while len(samples) < 16:
            block = _read_whole_characters(stream)
            if not block:
                break
            if not samples or not block.isascii():
                samples.append(block)
    return storage.encoding_of(b"".join(samples), path)


def _read_whole_characters(stream: IO[bytes]) -> bytes:
    """Reads a block, and reads on until it ends in ASCII, so that no character is cut."""
    block = stream.read(2**16)
    while block and block[-1] > 127:
        more = stream.read(2)
        if not more:
            break
        block += more
    return block


@contextlib.contextmanager
def open_text(path: epath.Path, encoding: str) -> Iterator[IO[str]]:
    """Opens a file as text, and unpacks it if it is gzipped."""
    with open_bytes(path) as stream:
        yield io.TextIOWrapper(stream, encoding)


def read_block(text: IO[str]) -> list[str]:
    """Reads the next block of lines, which is empty at the end of the file.

    Each column of a block costs a fixed time, so a wide table's blocks are up to 16 times as big.
    """
    lines = text.readlines(BLOCK)
    size = sum(map(len, lines))
    missing = _LONG_LINES_PER_BLOCK - len(lines)
    if lines and missing > 0:
        lines += text.readlines(min(missing * size // len(lines), 15 * BLOCK))
    return lines


def count_filled(cells: Iterable[str]) -> int:
    """Counts the cells that are not blank."""
    return sum(bool(cell.strip()) for cell in cells)


def find_header(rows: Sequence[dict[str, list[str]]], header: Header) -> tuple[int, str] | None:
    """Finds the header among a file's first rows.

    Args:
      rows: for each row, its cells as each possible delimiter splits it.
      header: how to recognise the header.

    Returns:
      The header's position and the delimiter, or None. A title can fit too, but it is narrower
      than the row below it, so the first row that fits and is as wide as the next is preferred.
    """
    filled = [i for i, row in enumerate(rows) if any(map(count_filled, row.values()))]
    filled += filled[-1:]  # The last row has none below it, and is compared with itself.
    first_fitting = None
    for i, below in itertools.pairwise(filled[: _MAX_TITLE_LINES + 1]):
        for delimiter, cells in rows[i].items():
            first = not any(count_filled(above[delimiter]) > 1 for above in rows[:i])
            if not header.fits([cell.strip() for cell in cells], first):
                continue
            if len(cells) == len(rows[below][delimiter]):
                return i, delimiter
            first_fitting = first_fitting or (i, delimiter)
    return first_fitting


def as_text(value: Any) -> str:
    """Spells a cell's value as its file would. A missing value is empty."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    is_nan = (value != value) is True  # pandas' NA has no truth value.
    return "" if value is None or is_nan else str(value)


def from_values(
    origin: str, names: Sequence[str], columns: Iterable[Any], lines: Any, unit: str = "row"
) -> Table:
    """Makes a table of Python's values. Numbers stay numbers, so no decimal mark is in doubt."""
    return Table(
        origin, names, [_as_column(values) for values in columns], np.array(lines, int), unit
    )


def _as_column(values: Sequence[Any]) -> pa.ChunkedArray:
    if set(map(type, values)) <= {int, float, type(None)}:
        with contextlib.suppress(pa.ArrowInvalid, OverflowError):  # Past 2⁵³, digits would be lost.
            return pa.chunked_array([pa.array(values, pa.float64(), from_pandas=True)])
    # Half of a surrogate pair, as a text that was cut to a length has, becomes `?`.
    cells = [as_text(value).encode(errors="replace") for value in values]
    return pa.chunked_array([cells], pa.string())
