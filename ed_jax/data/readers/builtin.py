"""Data that needs no file: digits, MNIST-1D, modular division, random data, and shortcuts."""

import dataclasses
import functools
import io
import math
import random
from typing import Any

import numpy as np
from PIL import Image

from ed_jax.core.errors import InputError
from ed_jax.data.sources import ArraySource, Catalog, Source, fixed_order
from ed_jax.data.spec import Form


def open_digits() -> Catalog:
    """1,797 images of 8×8, split once into 400 to train, 497 to validate and 900 to test."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.round(digits.images * (255 / 16)).astype(np.uint8)[..., None]
    labels = digits.target.astype(np.int32)
    parts = np.split(fixed_order(len(labels)), [400, 897])
    splits = {
        name: ArraySource(images[part], labels[part], f"the digits' {name} split")
        for name, part in zip(("train", "validation", "test"), parts, strict=True)
    }
    return Catalog("the digits", tuple(splits), splits.__getitem__, tuple("0123456789"))


_MAX_GENERATED = 200_000


def open_mnist1d(train: int, test: int) -> Catalog:
    """MNIST-1D (Greydanus and Kobak 2024): its 4,000 and 1,000 examples, and 2,000 to validate.

    Where `train` or `test` asks for more, those come from the same generator with further seeds.
    """
    if max(train, test) > _MAX_GENERATED:
        raise InputError(
            f"For mnist1d, data.train_examples and data.test_examples stop at {_MAX_GENERATED:,}."
        )

    def open_split(name: str) -> Source:
        rows, count, first = {
            "train": (slice(4000), train, 1000),
            "test": (slice(4000, None), test, 2000),
            "validation": (slice(0), 2000, 3000),
        }[name]
        x, y = (own[rows] for own in _generate(42, 5000))
        more = [_generate(first + i, 2000) for i in range(math.ceil((count - len(y)) / 2000))]
        x, y = (
            np.concatenate(own)[: max(count, len(y))] for own in zip((x, y), *more, strict=True)
        )
        return ArraySource(x, y, f"MNIST-1D's {name} split")

    return Catalog("MNIST-1D", ("train", "validation", "test"), open_split, tuple("0123456789"))


@functools.cache
def _generate(seed: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    from mnist1d import data

    settings = data.get_dataset_args()
    settings.seed, settings.num_samples, settings.train_split = seed, count, 1
    ours, numpys = random.getstate(), np.random.get_state()
    try:
        found = data.make_dataset(settings)
    finally:  # It reseeds both.
        random.setstate(ours)
        np.random.set_state(numpys)
    return found["x"].astype(np.float32), found["y"].astype(np.int32)


_MAX_PRIME = 5000


def open_division(prime: int) -> Catalog:
    """Every pair of tokens `(a, b)` with `b ≠ 0`, labelled `a / b mod prime`."""
    if not 2 < prime < _MAX_PRIME or any(prime % n == 0 for n in range(2, math.isqrt(prime) + 1)):
        raise InputError(
            f"For modular_division, data.num_classes must be a prime from 3 to {_MAX_PRIME}, "
            f"not {prime}."
        )
    quotients, divisors = np.divmod(np.arange(prime * (prime - 1), dtype=np.int32), prime - 1)
    divisors += 1
    pairs = np.stack([quotients * divisors % prime, divisors], axis=1)
    source = ArraySource(pairs, quotients, f"division mod {prime}")
    return Catalog(source.origin, ("train",), lambda name: source, tuple(map(str, range(prime))))


_TRAIN_BATCHES, _DISTINCT_PHOTOS, _MAX_ARRAY_BYTES = 16, 64, 2**31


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


def add_shortcut(splits: dict[str, Source]) -> dict[str, Source]:
    """Stacks a digit of the label's value on each image. Splits share no digit.

    Two test sets are added. `test_random_digit` shuffles the digits among the examples, so
    that only the image predicts the label, and `test_random_image` shuffles the images.
    """
    rng = np.random.RandomState(0)
    catalog = open_digits()
    stacked: dict[str, Source] = {}
    for name, source in splits.items():
        if not (
            isinstance(source, ArraySource)
            and source.inputs.dtype == np.uint8
            and source.inputs.ndim == 4
            and source.labels.max() < 10
        ):
            raise InputError(
                "data.shortcut needs 8-bit images of one size with at most 10 classes, as .npz "
                "arrays or a small TFDS set."
            )
        images, labels = source.inputs, source.labels
        digits = _matching_digits(catalog.open(name), labels, images.shape[1:], rng)
        halves = {name: (digits, images)}
        if name == "test":
            halves["test_random_digit"] = rng.permutation(digits), images
            halves["test_random_image"] = digits, rng.permutation(images)
        for title, pair in halves.items():
            stacked[title] = ArraySource(np.concatenate(pair, axis=1), labels, source.origin)
    return stacked


def _matching_digits(
    pool: Source, labels: np.ndarray, shape: tuple[int, ...], rng: np.random.RandomState
) -> np.ndarray:
    assert isinstance(pool, ArraySource)
    height, width, channels = shape
    small = [Image.fromarray(digit[..., 0]) for digit in pool.inputs]
    resized = np.array(
        [digit.resize((width, height), Image.Resampling.BILINEAR) for digit in small]
    )
    by_value = [np.flatnonzero(pool.labels == value) for value in range(10)]
    chosen = [rng.choice(by_value[label]) for label in labels]
    return np.repeat(resized[chosen][..., None], channels, axis=3)
