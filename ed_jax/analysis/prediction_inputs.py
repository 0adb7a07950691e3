"""Reads unlabelled photos, texts, tables or arrays a part at a time, as a run takes them."""

import itertools
import math
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np
from etils import epath

from ed_jax.config.load import resolve
from ed_jax.core.errors import InputError
from ed_jax.data import sources
from ed_jax.data.readers import arrays, folders, rows, texts
from ed_jax.data.sources import ArraySource
from ed_jax.data.tables import labels
from ed_jax.data.tables.files import stream_table, table_suffix
from ed_jax.data.tables.headers import Header, find_encoding, open_text
from ed_jax.data.tables.roles import is_id_name
from ed_jax.data.tables.schema import Column, Reader
from ed_jax.data.tables.table import Table, plain
from ed_jax.training.trained import TrainedRun

_PART_SIZE = 256


class Part(NamedTuple):
    """Some consecutive inputs.

    Attributes:
      id_columns: the columns that say which input each is, such as its file or its line.
      inputs: the inputs, as `TrainedRun.predict` takes them.
      encoded: whether they are instead already encoded, as `TrainedRun.outputs` takes them.
    """

    id_columns: dict[str, Any]
    inputs: Any
    encoded: bool = False


def stream_inputs(run: TrainedRun, path: epath.Path) -> Iterator[Part]:
    """Reads what lies at a path, which must be the kind of data that the run was trained on."""
    if not path.exists():
        raise InputError(f"--data {path} does not exist; check its spelling.")
    suffix = path.suffix.lower()
    is_table = not path.is_dir() and table_suffix(path)

    if run.config.model.name == "bert":
        if is_table:
            return _text_table_parts(run, path)
        if suffix == ".txt":
            return _text_line_parts(path)
        raise _wrong_kind(path, "a table of texts, or a .txt file")
    if suffix in (".npz", ".npy"):
        return _array_parts(run, path)
    if "columns" in run.encoding:
        if is_table:
            return _table_parts(run, path)
        raise _wrong_kind(path, "a table with its columns")
    if len(run.input_shape) != 3:
        raise _wrong_kind(path, "an .npy or .npz array")
    if path.is_dir() or folders.is_image(path.name):
        return _photo_parts(path)
    raise _wrong_kind(path, "a photo, a folder of them, or an .npy or .npz array")


def _wrong_kind(path: epath.Path, wanted: str) -> InputError:
    return InputError(f"This run takes {wanted}, and {path} is none; give such a --data.")


def _batched(items: Iterator[Any]) -> Iterator[list[Any]]:
    while batch := list(itertools.islice(items, _PART_SIZE)):
        yield batch


def _photo_parts(path: epath.Path) -> Iterator[Part]:
    """Yields the paths of one photo, or of all photos in a folder and below it."""
    if path.is_dir():
        root = path
        file_names = folders.walk(root, [])
    else:
        root = path.parent
        file_names = iter([path.name])
    num_skipped = 0
    for batch in _batched(file_names):
        photos = [name for name in batch if folders.is_image(name)]
        num_skipped += len(batch) - len(photos)
        if photos:
            id_columns = {"file": [sources.printable(name) for name in photos]}
            yield Part(id_columns, [root / name for name in photos])
    if num_skipped:
        print(f"{num_skipped:,} file(s) in {root} are no images, and have no row.", file=sys.stderr)


def _text_line_parts(path: epath.Path) -> Iterator[Part]:
    """Yields each line of a text file that is not blank."""
    with open_text(path, find_encoding(path)) as file:
        numbered = ((number, line.strip()) for number, line in enumerate(file, 1) if line.strip())
        for batch in _batched(numbered):
            numbers, lines = zip(*batch, strict=True)
            yield Part({"line": numbers}, lines)


def _text_table_parts(run: TrainedRun, path: epath.Path) -> Iterator[Part]:
    """Yields a table's texts, from the columns that the run was trained on or from usual ones."""
    trained_columns = labels.listed(run.config.data.text_columns) or run.encoding.get("texts", [])
    candidates: list[tuple[str, ...]] = list(rows.TEXT_COLUMNS)
    if trained_columns:
        equally_many = [names for names in candidates if len(names) == len(trained_columns)]
        candidates = [tuple(map(plain, trained_columns)), *equally_many]

    def text_positions(cells: Any, first: bool = True) -> list[int] | None:
        """Finds the first candidate whose names each occur exactly once in a header."""
        names = [plain(cell) for cell in cells]
        for candidate in candidates:
            if all(names.count(name) == 1 for name in candidate):
                return [names.index(name) for name in candidate]
        return None

    header = Header(
        text_positions,
        f"the column(s) {', '.join(trained_columns) or 'text'}",
        "Name them in --config.data.text_columns.",
    )
    for table in stream_table(path, header):
        positions = text_positions(table.names) or []
        yield Part(_id_columns(table, is_id_name), list(texts.read_columns(table, positions)))


def _table_parts(run: TrainedRun, path: epath.Path) -> Iterator[Part]:
    """Yields a table's rows, encoded as they were for training."""
    columns = [Column(**fields) for fields in run.encoding["columns"]]
    used_names = [column.name for column in columns if column.width]
    id_names = {
        plain(column.name) for column in columns if column.use.startswith("left out as an id")
    }
    id_names.discard("")

    def is_header(cells: list[str], first: bool) -> bool:
        # Half of the columns are enough. Those that it lacks are named in a later error.
        present = set(map(plain, cells)) & set(map(plain, used_names))
        return 2 * len(present) >= len(used_names)

    def is_id(name: str) -> bool:
        return plain(name) in id_names or is_id_name(name)

    reader = Reader(columns)
    wanted = f"the columns {sources.few(used_names)}"
    header = Header(is_header, wanted, "Add such a header.", sparse=True)
    marks = run.encoding.get("marks", {})
    for table in stream_table(path, header, decimal=run.config.data.decimal, remembered=marks):
        one_split = {"": np.arange(len(table))}
        inputs = reader.encode(table, one_split)[""]
        yield Part(_id_columns(table, is_id), inputs, encoded=True)
    for note in reader.notes(str(path)):
        print(note, file=sys.stderr)


def _id_columns(table: Table, is_id: Callable[[str], bool]) -> dict[str, Any]:
    """Returns each row's place in its file, and the table's columns that hold ids."""
    ids = {name: table.texts(i).to_pylist() for i, name in enumerate(table.names) if is_id(name)}
    return {table.unit: table.lines, **ids}


def _array_parts(run: TrainedRun, path: epath.Path) -> Iterator[Part]:
    """Yields an `.npy` or `.npz` file in batches, each with the numbers of its rows.

    Images are converted to the pixels that the run was trained on. Other arrays stay as they are.
    """
    data = resolve(run.config).data
    holds_pixels = len(run.input_shape) == 3
    if holds_pixels and data.name == "custom":
        # This run got its data as `data=`, where floats go to the model unchanged. So for such a
        # run, the file holds pixels only if its type is uint8.
        holds_pixels = next(_read_checked_images(path, data.layout)).dtype == np.uint8
    batches = _read_pixels(run, path, data) if holds_pixels else _read_array(path)
    start = 0
    for batch in batches:
        yield Part({"index": range(start, start + len(batch))}, batch)
        start += len(batch)


def _read_pixels(run: TrainedRun, path: epath.Path, data: Any) -> Iterator[np.ndarray]:
    """Yields batches of images as the run's pipeline reads them, for the config's `data`."""
    # A first pass finds one range of pixels for the whole file.
    pixel_range = max(
        arrays.pixel_ranges([batch], [str(path)], data.pixel_range)[0]
        for batch in _read_checked_images(path, data.layout)
    )
    for batch in _read_checked_images(path, data.layout):
        (images,) = arrays.unify_inputs([batch], [str(path)], pixel_range)
        source = ArraySource(images, np.zeros(len(images), int), str(path))
        yield np.stack([run.pipeline.read(source, i)[0] for i in range(len(images))])


def _read_checked_images(path: epath.Path, layout: str) -> Iterator[np.ndarray]:
    for batch in _read_array(path):
        placeholder_labels = np.zeros(len(batch))
        yield arrays.check_pair(batch, placeholder_labels, str(path), layout)[0]


def _read_array(path: epath.Path) -> Iterator[np.ndarray]:
    """Yields batches of the rows of an `.npy` file, or of the inputs in an `.npz` file."""
    if path.suffix.lower() == ".npy":
        with path.open("rb") as stream:
            yield from _read_npy(stream, path)
        return
    with arrays.open_archive(path) as archive:
        keys = [key for key in archive.files if arrays.role_of(key) == "inputs" or key == "arr_0"]
        keys = keys or archive.files
        if len(keys) != 1:
            raise InputError(
                f"{path} holds {sources.few(keys) or 'nothing'}; save the inputs alone."
            )
        with archive.zip.open(f"{keys[0]}.npy") as stream:
            yield from _read_npy(stream, path)


def _read_npy(stream: IO[bytes], path: epath.Path) -> Iterator[np.ndarray]:
    try:
        shape, fortran_order, dtype = _read_npy_header(stream)
        holds_numbers = dtype.kind in "biuf" and math.prod(shape) > 0
        if not holds_numbers or len(shape) < 2:
            raise ValueError(f"it is {dtype}{list(shape)}, and not numbers with a row an example")
        num_rows = shape[0]
        # In Fortran's order, a row is all over the file, which must then be read whole.
        batch_size = num_rows if fortran_order else _PART_SIZE
        for start in range(0, num_rows, batch_size):
            batch_shape = (min(batch_size, num_rows - start), *shape[1:])
            values = np.frombuffer(stream.read(math.prod(batch_shape) * dtype.itemsize), dtype)
            batch = values.reshape(batch_shape, order="F" if fortran_order else "C")
            yield batch.astype(dtype.newbyteorder("="))
    except ValueError as error:
        raise InputError(f"Cannot read {path} ({error}); save it again with numpy.save.") from None


def _read_npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Returns the array's shape, whether it is in Fortran's order, and its type."""
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)
