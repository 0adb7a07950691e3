"""From what a user has (photos, texts, rows of a table) to the inputs that a run trained on."""

import dataclasses
import os
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pyarrow as pa
from PIL import Image

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.data.images import ImagePipeline, for_another_model
from ed_jax.data.readers.objects import as_inputs, by_name, columns_of
from ed_jax.data.readers.rows import usual_texts
from ed_jax.data.tables import schema
from ed_jax.data.tables.headers import from_values
from ed_jax.data.tables.table import Table
from ed_jax.data.targets import Scaling, as_float32


class _Listed:
    """A source of unlabelled images: arrays, Pillow's, files or their bytes."""

    def __init__(self, items: Sequence[Any]) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        item = self._items[index]
        if isinstance(item, str | os.PathLike):
            storage.check_file(path := storage.as_path(item), float("inf"))
            return path.read_bytes(), 0
        if isinstance(item, bytes | Image.Image):
            return item, 0
        return for_another_model(np.atleast_3d(item)), 0

    def describe(self, index: int) -> str:
        item = self._items[index]
        return os.fspath(item) if isinstance(item, str | os.PathLike) else f"image {index}"


def prepare_images(images: Any, pipeline: ImagePipeline) -> Any:
    """Resizes and crops as in evaluation. An array of the model's own shape is taken as ready."""
    shape = pipeline.size, pipeline.size, pipeline.channels
    if isinstance(images, str | bytes | os.PathLike | Image.Image):
        raise InputError("Give a list of images, even for one.")
    own = (
        {getattr(x, "shape", None) for x in images}
        if isinstance(images, Sequence)
        else {images.shape[1:]}
    )
    nested = isinstance(images, Sequence) and all(
        isinstance(x, Sequence) and not isinstance(x, str | bytes) for x in images
    )
    if nested or own == {shape} or isinstance(images, jax.core.Tracer):
        return images
    if not pipeline.size and all(x and x[2:] == shape[2:] for x in own):
        return images
    source = _Listed(images)
    prepared = [pipeline.read(source, i)[0] for i in range(len(source))]
    if len({x.shape for x in prepared}) != 1:
        raise InputError("The run does not resize, so give images of the size that it trained on.")
    return np.stack(prepared)


def check_pixels(images: np.ndarray) -> None:
    """Floats have white at 1. Noise may take them somewhat past it, but no other scale fits."""
    if images.dtype == np.uint8:
        return
    low, high = images.min(), images.max()
    if low < -0.5 or high > 2:
        raise InputError(
            f"The pixels run from {low:.3g} to {high:.3g}. Give uint8, or floats from 0 to 1, "
            "which the run normalises itself."
        )


def prepare_texts(texts: Any, encoding: Mapping[str, Any]) -> list[list[str]]:
    """Each example's text or pair, spelt as the readers spell it."""
    if keys := columns_of(texts):
        if not (names := encoding.get("texts") or usual_texts(map(str, keys))):
            raise InputError(
                "Cannot tell which columns hold the texts; give a list of texts, or of pairs."
            )
        texts = by_name(texts, names, "the frame")
    if isinstance(texts, str):
        raise InputError("Give a list of texts, or of pairs of texts.")
    rows = [list(x) if isinstance(x, list | tuple | np.ndarray) else [x] for x in texts]
    for row in rows:
        if len(row) not in (1, 2) or not all(isinstance(text, str) for text in row):
            raise InputError(f"{str(row)[:200]} is no text or pair of texts; mend or remove it.")
    return [[unicodedata.normalize("NFC", text) for text in row] for row in rows]


def check_texts(tokens: np.ndarray, encoding: Mapping[str, Any], origin: str) -> None:
    """A pair's second text is told by its segment."""
    if "pairs" in encoding and (tokens[:, 1].any(axis=1) != encoding["pairs"]).any():
        kinds = {True: "pairs of texts", False: "single texts"}
        own, other = kinds[encoding["pairs"]], kinds[not encoding["pairs"]]
        raise InputError(f"The model was trained on {own}, and {origin} has {other}; give {own}.")


def prepare_rows(rows: Any, encoding: Mapping[str, Any]) -> Any:
    """Encodes features as the run did."""
    scaling = Scaling.stored(encoding, "inputs")
    if "input_names" in encoding and columns_of(rows):
        rows = as_inputs(by_name(rows, encoding["input_names"], "the frame"), "the frame", 2)
    if scaling:
        rows = as_inputs(rows, "the batch", features=2)
        if np.shape(rows)[1:] != (len(scaling.mean),):
            raise InputError(f"Give rows of {len(scaling.mean)} features, not {np.shape(rows)}.")
        return scaling.apply(scaling.narrowed(rows))
    if "columns" not in encoding:
        return as_float32(rows)
    columns = [schema.Column(**column) for column in encoding["columns"]]
    table = dataclasses.replace(_as_table(rows, columns), remembered=encoding.get("marks", {}))
    inputs = (reader := schema.Reader(columns)).encode(table, {"": np.arange(len(table))})[""]
    for note in reader.notes("the input"):
        warnings.warn(note, stacklevel=4)
    return inputs


def _as_table(rows: Any, columns: Sequence[schema.Column]) -> Table:
    """From a data frame, a dict of columns, a list of dicts, or rows in the columns' order."""
    if isinstance(rows, Sequence) and rows and isinstance(rows[0], Mapping):
        rows = {key: [row.get(key) for row in rows] for key in {k: 0 for row in rows for k in row}}
    if not (names := columns_of(rows)):
        used, cells = [column.name for column in columns if column.width], np.array(rows, object)
        names = [column.name for column in columns] if cells.shape[1:] == (len(columns),) else used
        if cells.shape[1:] != (len(names),):
            raise InputError(f"Give a dict of columns, or rows of: {', '.join(used)[:400]}.")
        rows = dict(zip(names, cells.T, strict=True))
    values = [
        [x.item() if isinstance(x, np.generic) else x for x in np.asarray(rows[name], object)]
        for name in names
    ]
    if len(set(map(len, values))) != 1:
        raise InputError("The columns differ in length; give each a value for every row.")
    table = from_values("The input", list(map(str, names)), values, range(len(values[0])))
    durations, arrays = [c.name for c in columns if c.unit.startswith("duration")], [*table.columns]
    for i in (table.find(name, "the model's inputs") for name in durations):
        arrays[i] = pa.chunked_array([pa.array(rows[list(names)[i]], from_pandas=True)])
    return table.having(arrays)
