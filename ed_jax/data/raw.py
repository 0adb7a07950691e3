"""Turns what a user has (photos, texts, rows of a table) into inputs as a run trained on."""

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
from ed_jax.data.readers.conversions import as_inputs, by_name, columns_of
from ed_jax.data.readers.rows import usual_texts
from ed_jax.data.tables import schema
from ed_jax.data.tables.headers import from_values
from ed_jax.data.tables.table import Table
from ed_jax.data.targets import Scaling, as_float32


class _ImageList:
    """A source of unlabelled images: arrays, Pillow's, files or their bytes."""

    def __init__(self, items: Sequence[Any]) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        item = self._items[index]
        if isinstance(item, str | os.PathLike):
            path = storage.as_path(item)
            storage.check_file(path, float("inf"))
            return path.read_bytes(), 0
        if isinstance(item, bytes | Image.Image):
            return item, 0
        return for_another_model(np.atleast_3d(item)), 0

    def describe(self, index: int) -> str:
        item = self._items[index]
        return os.fspath(item) if isinstance(item, str | os.PathLike) else f"image {index}"


def prepare_images(images: Any, pipeline: ImagePipeline) -> Any:
    """Resizes and crops as in evaluation. An array of the model's own shape is taken as ready."""
    if isinstance(images, str | bytes | os.PathLike | Image.Image):
        raise InputError("Give a list of images, even for one.")
    if _are_ready(images, pipeline):
        return images
    source = _ImageList(images)
    prepared = [pipeline.read(source, i)[0] for i in range(len(source))]
    if len({image.shape for image in prepared}) != 1:
        raise InputError("The run does not resize, so give images of the size that it trained on.")
    return np.stack(prepared)


def _are_ready(images: Any, pipeline: ImagePipeline) -> bool:
    """Returns whether images go to the model as they are. Traced arrays and nested lists do."""
    if isinstance(images, jax.core.Tracer):
        return True
    if isinstance(images, Sequence):
        if all(_is_nested_list(image) for image in images):
            return True
        shapes = {getattr(image, "shape", None) for image in images}
    else:
        shapes = {images.shape[1:]}
    if pipeline.size:
        return shapes == {(pipeline.size, pipeline.size, pipeline.channels)}
    # The run does not resize, so only the channels must match.
    return all(shape and shape[2:] == (pipeline.channels,) for shape in shapes)


def _is_nested_list(image: Any) -> bool:
    return isinstance(image, Sequence) and not isinstance(image, str | bytes)


def check_pixels(images: np.ndarray) -> None:
    """Refuses floats whose white is not at 1. Noise may take them somewhat past 0 and 1."""
    if images.dtype == np.uint8:
        return
    low, high = images.min(), images.max()
    if low < -0.5 or high > 2:
        raise InputError(
            f"The pixels run from {low:.3g} to {high:.3g}. Give uint8, or floats from 0 to 1, "
            "which the run normalises itself."
        )


def prepare_texts(texts: Any, encoding: Mapping[str, Any]) -> list[list[str]]:
    """Returns each example's text or pair of texts, spelt as the readers spell it."""
    columns = columns_of(texts)
    if columns:
        names = encoding.get("texts") or usual_texts(map(str, columns))
        if not names:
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
    """Refuses pairs of texts for a model that was trained on single ones, and the reverse."""
    if "pairs" not in encoding:
        return
    is_pair = tokens[:, 1].any(axis=1)  # Only a pair's second text has a segment id above 0.
    if (is_pair != encoding["pairs"]).any():
        kinds = {True: "pairs of texts", False: "single texts"}
        trained = kinds[encoding["pairs"]]
        given = kinds[not encoding["pairs"]]
        raise InputError(
            f"The model was trained on {trained}, and {origin} has {given}; give {trained}."
        )


def prepare_rows(rows: Any, encoding: Mapping[str, Any]) -> Any:
    """Encodes rows of features as the run did, and warns of values that it never saw."""
    scaling = Scaling.stored(encoding, "inputs")
    if "input_names" in encoding and columns_of(rows):
        rows = as_inputs(by_name(rows, encoding["input_names"], "the frame"), "the frame", 2)
    if scaling:
        return _standardised(rows, scaling)
    if "columns" not in encoding:
        return as_float32(rows)
    columns = [schema.Column(**column) for column in encoding["columns"]]
    table = dataclasses.replace(_as_table(rows, columns), remembered=encoding.get("marks", {}))
    reader = schema.Reader(columns)
    inputs = reader.encode(table, {"all": np.arange(len(table))})["all"]
    for note in reader.notes("the input"):
        warnings.warn(note, stacklevel=4)
    return inputs


def _standardised(rows: Any, scaling: Scaling) -> np.ndarray:
    rows = as_inputs(rows, "the batch", feature_ndim=2)
    if np.shape(rows)[1:] != (len(scaling.mean),):
        raise InputError(f"Give rows of {len(scaling.mean)} features, not {np.shape(rows)}.")
    return scaling.apply(scaling.narrowed(rows))


def _as_table(rows: Any, columns: Sequence[schema.Column]) -> Table:
    """Reads a data frame, a dict of columns, a list of dicts, or rows in the columns' order."""
    if isinstance(rows, Sequence) and rows and isinstance(rows[0], Mapping):
        keys = dict.fromkeys(key for row in rows for key in row)
        rows = {key: [row.get(key) for row in rows] for key in keys}
    names = list(columns_of(rows))
    if not names:
        cells = np.array(rows, object)
        names = _names_by_position(cells, columns)
        rows = dict(zip(names, cells.T, strict=True))
    values = [_python_values(rows[name]) for name in names]
    if len({len(column) for column in values}) != 1:
        raise InputError("The columns differ in length; give each a value for every row.")
    table = from_values("The input", [str(name) for name in names], values, range(len(values[0])))

    # Durations keep their type, which says in which unit they count.
    arrays = list(table.columns)
    for column in columns:
        if column.unit.startswith("duration"):
            index = table.find(column.name, "the model's inputs")
            arrays[index] = pa.chunked_array([pa.array(rows[names[index]], from_pandas=True)])
    return table.having(arrays)


def _names_by_position(cells: np.ndarray, columns: Sequence[schema.Column]) -> list[str]:
    """Names the cells of rows that hold either all of the run's columns, or those that it uses."""
    if cells.shape[1:] == (len(columns),):
        return [column.name for column in columns]
    used = [column.name for column in columns if column.width]
    if cells.shape[1:] != (len(used),):
        raise InputError(f"Give a dict of columns, or rows of: {', '.join(used)[:400]}.")
    return used


def _python_values(column: Any) -> list[Any]:
    return [x.item() if isinstance(x, np.generic) else x for x in np.asarray(column, object)]
