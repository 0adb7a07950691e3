"""A run's predictions for unlabelled files, which are read a part at a time, as a CSV file."""

import itertools
import math
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np
from etils import epath

from ed_jax import storage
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

MAX_PROBABILITIES = 100  # With more classes, only the predicted one's is written.


def write_predictions(
    run: TrainedRun, data: epath.Path, out: epath.Path, advance: Callable[[int], Any]
) -> int:
    """Writes a row for each input, and returns their number. `out` appears whole or not at all."""
    if out.is_dir() or out.suffix.lower() != ".csv":
        raise InputError(f"--out={out} is no CSV file; name one, such as predictions.csv.")
    if out.resolve() == data.resolve():
        raise InputError(f"--out={out} is the input, which would be lost; name another file.")
    count, parts = 0, stream_inputs(run, data)
    with storage.replacing_own(out) as file:
        for names, inputs, encoded in parts:
            unchecked = run.config.data.pixel_range
            outputs = (
                run.outputs(inputs) if encoded else run.predict(inputs, check_pixels=not unchecked)
            )
            columns = names | _columns(run, outputs)
            rows = [*[columns] * (not count), *zip(*columns.values(), strict=True)]
            file.write(storage.csv_text(rows).encode())
            count += len(outputs)
            advance(len(outputs))
        if not count:
            raise InputError(f"{data} holds no inputs; check --data.")
    return count


def _columns(run: TrainedRun, outputs: np.ndarray) -> dict[str, Any]:
    names = run.output_names

    def numbers(values: np.ndarray) -> list[str]:
        return [f"{value:.10g}" if values.dtype == np.float64 else str(value) for value in values]

    def each(prefix: str) -> dict[str, Any]:
        return {f"{prefix}_{name}": numbers(outputs[:, i]) for i, name in enumerate(names)}

    if run.config.task == "regression" or not run.class_names:
        return {"prediction": numbers(outputs[:, 0])} | (
            each("prediction") if len(names) > 1 else {}
        )
    if run.config.task == "multilabel":
        chosen = {
            "prediction": [";".join(names[i] for i in np.flatnonzero(row > 0.5)) for row in outputs]
        }
    else:
        chosen = {
            "prediction": [names[i] for i in outputs.argmax(1)],
            "probability": numbers(outputs.max(1)),
        }
    return chosen | (each("probability") if len(names) <= MAX_PROBABILITIES else {})


_PART = 256


class Part(NamedTuple):
    """Some inputs, as `TrainedRun.predict` takes them or `encoded`, and columns that name them."""

    names: dict[str, Any]
    inputs: Any
    encoded: bool = False


def stream_inputs(run: TrainedRun, path: epath.Path) -> Iterator[Part]:
    """What lies at a path, which must be the kind of data that the run was trained on."""
    if not path.exists():
        raise InputError(f"--data {path} does not exist; check its spelling.")
    suffix, table = path.suffix.lower(), not path.is_dir() and table_suffix(path)
    if run.config.model.name == "bert":
        found = _texts(run, path) if table else suffix == ".txt" and _lines(path)
        wanted = "a table of texts, or a .txt file"
    elif suffix in (".npz", ".npy"):
        return _arrays(run, path)
    elif "columns" in run.encoding:
        found, wanted = table and _rows(run, path), "a table with its columns"
    else:
        photos = len(run.input_shape) == 3
        found = photos and (path.is_dir() or folders.is_image(path.name)) and _photos(path)
        wanted = f"{'a photo, a folder of them, or ' * photos}an .npy or .npz array"
    if not found:
        raise InputError(f"This run takes {wanted}, and {path} is none; give such a --data.")
    return found


def _parts(items: Iterator[Any]) -> Iterator[list[Any]]:
    while part := list(itertools.islice(items, _PART)):
        yield part


def _photos(path: epath.Path) -> Iterator[Part]:
    root, skipped = path if path.is_dir() else path.parent, 0
    for files in _parts(folders.walk(root, []) if path.is_dir() else iter([path.name])):
        names = list(filter(folders.is_image, files))
        skipped += len(files) - len(names)
        if names:
            yield Part(
                {"file": list(map(sources.printable, names))}, [root / name for name in names]
            )
    if skipped:
        print(f"{skipped:,} file(s) in {root} are no images, and have no row.", file=sys.stderr)


def _lines(path: epath.Path) -> Iterator[Part]:
    with open_text(path, find_encoding(path)) as text:
        for part in _parts((n, line.strip()) for n, line in enumerate(text, 1) if line.strip()):
            numbers, own = zip(*part, strict=True)
            yield Part({"line": numbers}, own)


def _texts(run: TrainedRun, path: epath.Path) -> Iterator[Part]:
    trained = labels.listed(run.config.data.text_columns) or run.encoding.get("texts", [])
    options = [tuple(map(plain, trained))] * bool(trained)
    options += [own for own in rows.TEXT_COLUMNS if not trained or len(own) == len(trained)]

    def locate(cells: Any, first: bool = True) -> list[int] | None:
        names = list(map(plain, cells))
        own = next((own for own in options if all(names.count(x) == 1 for x in own)), None)
        return [names.index(name) for name in own] if own else None

    header = Header(
        locate,
        f"the column(s) {', '.join(trained) or 'text'}",
        "Name them in --config.data.text_columns.",
    )
    for table in stream_table(path, header):
        positions = locate(table.names) or []
        yield Part(_naming(table, is_id_name), list(texts.read_columns(table, positions)))


def _rows(run: TrainedRun, path: epath.Path) -> Iterator[Part]:
    columns = [Column(**column) for column in run.encoding["columns"]]
    used = [column.name for column in columns if column.width]
    ids = {plain(c.name) for c in columns if c.use.startswith("left out as an id")} - {""}
    reader, marks = Reader(columns), run.encoding.get("marks", {})

    def fits(cells: list[str], first: bool) -> bool:  # If it lacks a few, they are named later.
        return 2 * len({*map(plain, cells)} & {*map(plain, used)}) >= len(used)

    header = Header(fits, f"the columns {sources.few(used)}", "Add such a header.", True)
    for table in stream_table(path, header, decimal=run.config.data.decimal, remembered=marks):
        inputs = reader.encode(table, {"": np.arange(len(table))})[""]
        yield Part(
            _naming(table, lambda name: plain(name) in ids or is_id_name(name)), inputs, True
        )
    for note in reader.notes(str(path)):
        print(note, file=sys.stderr)


def _naming(table: Table, is_id: Callable[[str], bool]) -> dict[str, Any]:
    """Each row's place in its file, and its ids."""
    own = {name: table.texts(i).to_pylist() for i, name in enumerate(table.names) if is_id(name)}
    return {table.unit: table.lines, **own}


def _arrays(run: TrainedRun, path: epath.Path) -> Iterator[Part]:
    data, first = resolve(run.config).data, 0

    def checked() -> Iterator[np.ndarray]:
        for x in _read_array(path):
            yield arrays.check_pair(x, np.zeros(len(x)), str(path), data.layout)[0]

    # Floats that a user passed in Python were never read as pixels.
    pixels = len(run.input_shape) == 3 and (
        data.name != "custom" or next(checked()).dtype == np.uint8
    )
    scale = pixels and max(
        arrays.pixel_ranges([x], [str(path)], data.pixel_range)[0] for x in checked()
    )
    for x in checked() if pixels else _read_array(path):
        if pixels:
            (x,) = arrays.unify_inputs([x], [str(path)], scale or ())
            source = ArraySource(x, np.zeros(len(x), int), str(path))
            x = np.stack([run.pipeline.read(source, i)[0] for i in range(len(x))])
        yield Part({"index": range(first, first + len(x))}, x)
        first += len(x)


def _read_array(path: epath.Path) -> Iterator[np.ndarray]:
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
        version, read = np.lib.format.read_magic(stream), np.lib.format
        header = read.read_array_header_1_0 if version == (1, 0) else read.read_array_header_2_0
        shape, by_column, dtype = header(stream)
        if dtype.kind not in "biuf" or len(shape) < 2 or not math.prod(shape):
            raise ValueError(f"it is {dtype}{list(shape)}, and not numbers with a row an example")
        size = shape[0] if by_column else _PART  # In Fortran's order, a row is all over the file.
        for start in range(0, shape[0], size):
            own = (min(size, shape[0] - start), *shape[1:])
            flat = np.frombuffer(stream.read(math.prod(own) * dtype.itemsize), dtype)
            yield flat.reshape(own, order="F" if by_column else "C").astype(dtype.newbyteorder("="))
    except ValueError as error:
        raise InputError(f"Cannot read {path} ({error}); save it again with numpy.save.") from None
