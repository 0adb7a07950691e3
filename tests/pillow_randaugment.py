"""RandAugment by Pillow's own operations, as a reference. It shares no code with the library.

A level is the magnitude divided by 10. Lengths, which the recipes give in pixels of a
224-pixel image, scale with the image.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

Rng = np.random.Generator
Operation = Callable[[Image.Image, float, Rng], Image.Image]


def _grey(image: Image.Image) -> tuple[int, ...]:
    return (128,) * len(image.getbands())


def _either_way(amount: float, rng: Rng) -> float:
    return amount if rng.random() < 0.5 else -amount


def _affine(entry: int, amount: Callable[[Image.Image], float]) -> Operation:
    """Adds to one of the six entries of the identity transform."""

    def operation(image: Image.Image, level: float, rng: Rng) -> Image.Image:
        matrix = [1.0, 0.0, 0.0, 0.0, 1.0, 0.0]
        matrix[entry] += _either_way(level * amount(image), rng)
        return image.transform(image.size, Image.Transform.AFFINE, matrix, fillcolor=_grey(image))

    return operation


def _enhance(enhancer: Any) -> Operation:
    return lambda image, level, rng: enhancer(image).enhance(0.1 + 1.8 * level)


def _rotate(image: Image.Image, level: float, rng: Rng) -> Image.Image:
    return image.rotate(_either_way(30 * level, rng), fillcolor=_grey(image))


def _solarize_add(image: Image.Image, level: float, rng: Rng) -> Image.Image:
    return image.point(lambda value: min(value + int(110 * level), 255) if value < 128 else value)


def _cutout(image: Image.Image, level: float, rng: Rng) -> Image.Image:
    reach = round(level * min(image.size) * 40 / 224)
    x, y = (int(rng.integers(side)) for side in image.size)
    image = image.copy()
    image.paste(_grey(image), (x - reach, y - reach, x + reach, y + reach))
    return image


OPERATIONS: dict[str, Operation] = {
    "autocontrast": lambda image, level, rng: ImageOps.autocontrast(image),
    "equalize": lambda image, level, rng: ImageOps.equalize(image),
    "invert": lambda image, level, rng: ImageOps.invert(image),
    "rotate": _rotate,
    "posterize": lambda image, level, rng: ImageOps.posterize(
        image, min(max(int(4 * level), 1), 8)
    ),
    "solarize": lambda image, level, rng: ImageOps.solarize(image, int(256 * level)),
    "solarize_add": _solarize_add,
    "color": _enhance(ImageEnhance.Color),
    "contrast": _enhance(ImageEnhance.Contrast),
    "brightness": _enhance(ImageEnhance.Brightness),
    "sharpness": _enhance(ImageEnhance.Sharpness),
    "shear_x": _affine(1, lambda image: 0.3),
    "shear_y": _affine(3, lambda image: 0.3),
    "translate_x": _affine(2, lambda image: image.width * 100 / 224),
    "translate_y": _affine(5, lambda image: image.height * 100 / 224),
    "cutout": _cutout,
}


def randaugment(image: Image.Image, num_ops: int, magnitude: float, rng: Rng) -> Image.Image:
    """Applies `num_ops` operations, drawn with replacement, to a grey or RGB image."""
    operations = list(OPERATIONS.values())
    for _ in range(num_ops):
        image = operations[rng.integers(len(operations))](image, magnitude / 10, rng)
    return image
