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

_DIGIT_NAMES = tuple("0123456789")

_MNIST1D_MAX_EXAMPLES = 200_000
_MNIST1D_CHUNK = 2000  # Each further seed generates this many examples.

_MAX_PRIME = 5000

_SYNTHETIC_TRAIN_BATCHES = 16
_DISTINCT_PHOTOS = 64
_MAX_SYNTHETIC_BYTES = 2**31


def open_digits() -> Catalog:
    """Opens scikit-learn's 8×8 digits: always 400 to train, 497 to validate and 900 to test."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.round(digits.images * (255 / 16)).astype(np.uint8)[..., None]
    labels = digits.target.astype(np.int32)
    parts = np.split(fixed_order(len(labels)), [400, 897])
    splits = {
        name: ArraySource(images[part], labels[part], f"the digits' {name} split")
        for name, part in zip(("train", "validation", "test"), parts, strict=True)
    }
    return Catalog("the digits", tuple(splits), splits.__getitem__, _DIGIT_NAMES)


def open_mnist1d(train: int, test: int) -> Catalog:
    """Generates MNIST-1D (Greydanus and Kobak 2024), with 2,000 further examples to validate on.

    It has 4,000 examples to train on and 1,000 to test on. Where `train` or `test` asks for more,
    those come from the same generator with further seeds.
    """
    if max(train, test) > _MNIST1D_MAX_EXAMPLES:
        raise InputError(
            "For mnist1d, data.train_examples and data.test_examples stop at "
            f"{_MNIST1D_MAX_EXAMPLES:,}."
        )

    def open_split(name: str) -> Source:
        if name == "train":
            return _mnist1d_split(name, slice(4000), min_count=train, first_seed=1000)
        if name == "test":
            return _mnist1d_split(name, slice(4000, None), min_count=test, first_seed=2000)
        return _mnist1d_split(name, slice(0), min_count=2000, first_seed=3000)

    return Catalog("MNIST-1D", ("train", "validation", "test"), open_split, _DIGIT_NAMES)


def _mnist1d_split(name: str, rows: slice, min_count: int, first_seed: int) -> ArraySource:
    """Takes these rows of the published 5,000, and generates more until there are `min_count`."""
    published_inputs, published_labels = _generate(42, 5000)
    inputs = [published_inputs[rows]]
    labels = [published_labels[rows]]
    num_published = len(labels[0])
    count = max(min_count, num_published)
    for chunk in range(math.ceil((count - num_published) / _MNIST1D_CHUNK)):
        more_inputs, more_labels = _generate(first_seed + chunk, _MNIST1D_CHUNK)
        inputs.append(more_inputs)
        labels.append(more_labels)
    origin = f"MNIST-1D's {name} split"
    return ArraySource(np.concatenate(inputs)[:count], np.concatenate(labels)[:count], origin)


@functools.cache
def _generate(seed: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Runs MNIST-1D's own generator, and returns the inputs and the labels."""
    from mnist1d import data

    settings = data.get_dataset_args()
    settings.seed = seed
    settings.num_samples = count
    settings.train_split = 1
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        generated = data.make_dataset(settings)
    finally:  # It reseeds both global generators.
        random.setstate(python_state)
        np.random.set_state(numpy_state)
    return generated["x"].astype(np.float32), generated["y"].astype(np.int32)


def open_division(prime: int) -> Catalog:
    """Generates every pair of tokens `(a, b)` with `b ≠ 0`, labelled `a / b mod prime`."""
    if not 2 < prime < _MAX_PRIME or not _is_prime(prime):
        raise InputError(
            f"For modular_division, data.num_classes must be a prime from 3 to {_MAX_PRIME}, "
            f"not {prime}."
        )
    quotients, divisors = np.divmod(np.arange(prime * (prime - 1), dtype=np.int32), prime - 1)
    divisors += 1
    pairs = np.stack([quotients * divisors % prime, divisors], axis=1)
    source = ArraySource(pairs, quotients, f"division mod {prime}")
    return Catalog(source.origin, ("train",), lambda name: source, tuple(map(str, range(prime))))


def _is_prime(number: int) -> bool:
    return all(number % factor != 0 for factor in range(2, math.isqrt(number) + 1))


@dataclasses.dataclass(frozen=True, eq=False)
class _Photos:
    """A source that repeats a few JPEG files, as often as it has labels."""

    files: tuple[bytes, ...]
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[bytes, Any]:
        return self.files[index % len(self.files)], self.labels[index]

    def describe(self, index: int) -> str:
        return f"synthetic photo {index}"


def open_synthetic(form: Form, num_classes: int, task: str, held_out: str) -> Catalog:
    """Generates random data: 16 batches to train on, and one under the name `held_out`.

    All hosts get the same data.
    """
    default_outputs = 1 if task == "regression" else 10
    num_outputs = num_classes or default_outputs
    if num_outputs > 10**6:
        raise InputError("Synthetic data has at most a million classes; lower data.num_classes.")

    def open_split(name: str) -> Source:
        is_train = name == "train"
        rng = np.random.RandomState(1 if is_train else 0)
        num_batches = _SYNTHETIC_TRAIN_BATCHES if is_train else 1
        count = num_batches * max(form.batch_size, 2)
        if count * _example_bytes(form, task, num_outputs) > _MAX_SYNTHETIC_BYTES:
            raise InputError(
                "Synthetic arrays can fill at most 2 GiB; lower train.batch_size or "
                "data.image_size, or set augment.inception_crop=true for photos."
            )
        labels = _random_labels(task, count, num_outputs, rng)
        if form.kind == "photos":
            return _Photos(tuple(_random_photo(rng) for _ in range(_DISTINCT_PHOTOS)), labels)
        return ArraySource(_random_inputs(form, count, num_outputs, rng), labels, "synthetic data")

    note = "The data is random, so the scores mean nothing."
    names = tuple(map(str, range(num_outputs)))
    return Catalog("synthetic data", ("train", held_out), open_split, names, notes=(note,))


def _example_bytes(form: Form, task: str, num_outputs: int) -> int:
    """Estimates the memory that one synthetic example takes."""
    if form.kind == "pixels":
        input_bytes = 3 * form.size**2
    elif form.kind == "photos":
        input_bytes = 0  # A few files are repeated.
    else:
        input_bytes = 12 * form.size  # Texts take the most, with three int32 for each token.
    label_bytes = 4 if task == "classification" else 4 * num_outputs
    return input_bytes + label_bytes


def _random_labels(
    task: str, count: int, num_outputs: int, rng: np.random.RandomState
) -> np.ndarray:
    if task == "classification":
        return rng.permutation(np.arange(count, dtype=np.int32) % num_outputs)
    values = rng.normal(size=(count, num_outputs))
    return values if task == "regression" else (values > 0).astype(np.float32)


def _random_inputs(
    form: Form, count: int, num_symbols: int, rng: np.random.RandomState
) -> np.ndarray:
    if form.kind == "pixels":
        return rng.randint(256, size=(count, form.size, form.size, 3), dtype=np.uint8)
    if form.kind == "features":
        return rng.normal(size=(count, form.size)).astype(np.float32)
    if form.kind == "symbols":
        return rng.randint(num_symbols, size=(count, form.size), dtype=np.int32)
    ids = rng.randint(8, size=(count, form.size), dtype=np.int32)  # Any vocabulary has these.
    segments = np.zeros_like(ids)
    mask = np.ones_like(ids)
    return np.stack([ids, segments, mask], axis=1)


def _random_photo(rng: np.random.RandomState) -> bytes:
    """Makes a JPEG of ImageNet's usual size in pixels and bytes, which is as slow to decode."""
    coarse = Image.fromarray(rng.randint(256, size=(75, 100, 3), dtype=np.uint8))
    photo = coarse.resize((500, 375), Image.Resampling.BICUBIC)
    file = io.BytesIO()
    photo.save(file, "JPEG", quality=90)
    return file.getvalue()


def add_shortcut(splits: dict[str, Source]) -> dict[str, Source]:
    """Stacks a digit of the label's value on each image. Splits share no digit.

    Two test sets are added. `test_random_digit` shuffles the digits among the examples, so
    that only the image predicts the label, and `test_random_image` shuffles the images.
    """
    rng = np.random.RandomState(0)
    digit_catalog = open_digits()
    stacked: dict[str, Source] = {}
    for name, source in splits.items():
        if not isinstance(source, ArraySource) or not _can_take_digits(source):
            raise InputError(
                "data.shortcut needs 8-bit images of one size with at most 10 classes, as .npz "
                "arrays or a small TFDS set."
            )
        images, labels = source.inputs, source.labels
        digits = _matching_digits(digit_catalog.open(name), labels, images.shape[1:], rng)
        halves = {name: (digits, images)}
        if name == "test":
            halves["test_random_digit"] = rng.permutation(digits), images
            halves["test_random_image"] = digits, rng.permutation(images)
        for new_name, (upper, lower) in halves.items():
            inputs = np.concatenate([upper, lower], axis=1)
            stacked[new_name] = ArraySource(inputs, labels, source.origin)
    return stacked


def _can_take_digits(source: ArraySource) -> bool:
    holds_images = source.inputs.dtype == np.uint8 and source.inputs.ndim == 4
    return holds_images and source.labels.max() < len(_DIGIT_NAMES)


def _matching_digits(
    pool: Source, labels: np.ndarray, shape: tuple[int, ...], rng: np.random.RandomState
) -> np.ndarray:
    """Draws from `pool` a digit of each label's value, and resizes it to the images' `shape`."""
    assert isinstance(pool, ArraySource)
    height, width, channels = shape
    small = [Image.fromarray(digit[..., 0]) for digit in pool.inputs]
    resized = np.array(
        [digit.resize((width, height), Image.Resampling.BILINEAR) for digit in small]
    )
    rows_of_digit = [np.flatnonzero(pool.labels == digit) for digit in range(10)]
    chosen = [rng.choice(rows_of_digit[label]) for label in labels]
    return np.repeat(resized[chosen][..., None], channels, axis=3)
