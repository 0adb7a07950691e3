"""Random data of a config's shape, for trying a launch before the real data is there."""

import dataclasses
import io
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ed_jax.core.errors import InputError
from ed_jax.data.sources import ArraySource, Catalog, Source

_TRAIN_BATCHES, _DISTINCT_PHOTOS, _MAX_ARRAY_BYTES = 16, 64, 2**31


class Form(NamedTuple):
    """Examples are `photos`, `pixels`, `features`, `symbols` or `texts` of some `size`."""

    kind: str = "pixels"
    size: int = 32
    batch_size: int = 128


@dataclasses.dataclass(frozen=True, eq=False)
class _Photos:
    files: tuple[bytes, ...]
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[bytes, Any]:
        return self.files[index % len(self.files)], self.labels[index]

    def describe(self, index: int) -> str:
        return f"synthetic photo {index}"


def open_synthetic(form: Form, num_classes: int, task: str, held_out: str) -> Catalog:
    """Sixteen batches to train on, and one under the name `held_out`. All hosts get the same."""
    width = num_classes or (1 if task == "regression" else 10)
    if width > 10**6:
        raise InputError("Synthetic data has at most a million classes; lower data.num_classes.")

    def open_split(name: str) -> Source:
        rng = np.random.RandomState(name == "train")
        count = max(form.batch_size, 2) * (_TRAIN_BATCHES if name == "train" else 1)
        each = {"pixels": 3 * form.size**2, "photos": 0}.get(form.kind, 12 * form.size)
        if count * (each + 4 * (1 if task == "classification" else width)) > _MAX_ARRAY_BYTES:
            raise InputError(
                "Synthetic arrays can fill at most 2 GiB; lower train.batch_size or "
                "data.image_size, or set augment.inception_crop=true for photos."
            )
        labels = _labels(task, count, width, rng)
        if form.kind == "photos":
            return _Photos(tuple(_photo(rng) for _ in range(_DISTINCT_PHOTOS)), labels)
        return ArraySource(_inputs(form, count, width, rng), labels, "synthetic data")

    note = "The data is random, so the scores mean nothing."
    names = tuple(map(str, range(width)))
    return Catalog("synthetic data", ("train", held_out), open_split, names, notes=(note,))


def _labels(task: str, count: int, width: int, rng: np.random.RandomState) -> np.ndarray:
    if task == "classification":
        return rng.permutation(np.arange(count, dtype=np.int32) % width)
    values = rng.normal(size=(count, width))
    return values if task == "regression" else (values > 0).astype(np.float32)


def _inputs(form: Form, count: int, width: int, rng: np.random.RandomState) -> np.ndarray:
    if form.kind == "pixels":
        return rng.randint(256, size=(count, form.size, form.size, 3), dtype=np.uint8)
    if form.kind == "features":
        return rng.normal(size=(count, form.size)).astype(np.float32)
    if form.kind == "symbols":
        return rng.randint(width, size=(count, form.size), dtype=np.int32)
    ids = rng.randint(8, size=(count, form.size), dtype=np.int32)  # Any vocabulary has these.
    return np.stack([ids, np.zeros_like(ids), np.ones_like(ids)], axis=1)


def _photo(rng: np.random.RandomState) -> bytes:
    """A JPEG of ImageNet's usual size, in pixels and in bytes, so that it is as slow to decode."""
    coarse = Image.fromarray(rng.randint(256, size=(75, 100, 3), dtype=np.uint8))
    coarse.resize((500, 375), Image.Resampling.BICUBIC).save(
        file := io.BytesIO(), "JPEG", quality=90
    )
    return file.getvalue()
