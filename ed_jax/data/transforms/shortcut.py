"""The shortcut task: a digit stacked on an image, both of which give the label away."""

import numpy as np
from PIL import Image

from ed_jax.core.errors import InputError
from ed_jax.data.readers.digits import open_digits
from ed_jax.data.sources import ArraySource, Source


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
