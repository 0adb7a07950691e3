"""RandAugment (Cubuk et al. 2020), with the 16 operations of the ImageNet ViT recipes.

An image is uint8 `[height, width, channels]`, grey or RGB. A level is the magnitude divided by 10.
Lengths, which the recipes give in pixels of a 224-pixel image, scale with the image.
"""

from collections.abc import Callable

import cv2
import numpy as np

cv2.setNumThreads(0)  # Each core has a worker of its own.

Rng = np.random.Generator
Operation = Callable[[np.ndarray, float, Rng], np.ndarray]
_GREY, _VALUES = (128, 128, 128), np.arange(256)
_LUMA = np.array([0.299, 0.587, 0.114])


def _either_way(amount: float, rng: Rng) -> float:
    return amount if rng.random() < 0.5 else -amount


def _factor(level: float) -> float:
    return 0.1 + 1.8 * level


def _mapped(image: np.ndarray, table: np.ndarray) -> np.ndarray:
    return cv2.LUT(image, table.clip(0, 255).astype(np.uint8))


def _pointwise(table: Callable[[float], np.ndarray]) -> Operation:
    """One that maps each value alone, by the table for its level."""
    return lambda image, level, rng: _mapped(image, table(level))


def _by_histogram(table: Callable[[np.ndarray], np.ndarray]) -> Operation:
    def operation(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
        channels = range(image.shape[2])
        counts = (cv2.calcHist([image], [i], None, [256], [0, 256]).ravel() for i in channels)
        return _mapped(image, np.stack([table(x.astype(np.int64)) for x in counts], axis=-1)[None])

    return operation


def _stretched(counts: np.ndarray) -> np.ndarray:
    low, high = np.flatnonzero(counts)[[0, -1]]
    return (_VALUES - low) * 255 / (high - low) if high > low else _VALUES


def _equalized(counts: np.ndarray) -> np.ndarray:
    step = counts[counts > 0][:-1].sum() // 255
    return (counts.cumsum() - counts + step // 2) // step if step else _VALUES


def _warped(image: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """`matrix` gives each pixel's source, with a pixel's corner at whole coordinates."""
    matrix[:, 2] += matrix[:, :2].sum(axis=1) / 2 - 0.5
    flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, matrix, image.shape[1::-1], flags=flags, borderValue=_GREY)


def _affine(row: int, column: int) -> Operation:
    """Adds to one of the six entries of the identity transform."""

    def operation(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
        matrix, amount = np.eye(2, 3), image.shape[1 - row] * 100 / 224 if column == 2 else 0.3
        matrix[row, column] += _either_way(level * amount, rng)
        return _warped(image, matrix)

    return operation


def _rotate(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
    centre = image.shape[1] / 2, image.shape[0] / 2
    return _warped(image, cv2.getRotationMatrix2D(centre, -_either_way(30 * level, rng), 1))


def _color(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
    matrix = _factor(level) * np.eye(3) + (1 - _factor(level)) * _LUMA
    return cv2.transform(image, matrix) if image.shape[2] == 3 else image


def _contrast(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
    means = cv2.mean(image)[:3]
    mean = round(_LUMA @ means if image.shape[2] == 3 else means[0])
    return _mapped(image, mean + _factor(level) * (_VALUES - mean))


def _sharpness(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
    kernel = np.full((3, 3), (1 - _factor(level)) / 13)
    kernel[1, 1] += 1 - kernel.sum()
    return cv2.filter2D(image, -1, kernel)


def _cutout(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
    reach, image = round(level * min(image.shape[:2]) * 40 / 224), image.copy()
    x, y = (int(rng.integers(side)) for side in image.shape[1::-1])
    image[max(y - reach, 0) : y + reach, max(x - reach, 0) : x + reach] = _GREY[0]
    return image


# Stored runs depend on this order.
OPERATIONS: dict[str, Operation] = {
    "autocontrast": _by_histogram(_stretched),
    "equalize": _by_histogram(_equalized),
    "invert": _pointwise(lambda level: 255 - _VALUES),
    "rotate": _rotate,
    "posterize": _pointwise(lambda level: _VALUES & -(2 ** (8 - min(max(int(4 * level), 1), 8)))),
    "solarize": _pointwise(
        lambda level: np.where(int(256 * level) > _VALUES, _VALUES, 255 - _VALUES)
    ),
    "solarize_add": _pointwise(lambda level: _VALUES + int(110 * level) * (_VALUES < 128)),
    "color": _color,
    "contrast": _contrast,
    "brightness": _pointwise(lambda level: np.float32(_factor(level)) * _VALUES.astype(np.float32)),
    "sharpness": _sharpness,
    "shear_x": _affine(0, 1),
    "shear_y": _affine(1, 0),
    "translate_x": _affine(0, 2),
    "translate_y": _affine(1, 2),
    "cutout": _cutout,
}


def randaugment(image: np.ndarray, num_ops: int, magnitude: float, rng: Rng) -> np.ndarray:
    """Applies `num_ops` operations, drawn with replacement."""
    operations, shape = list(OPERATIONS.values()), image.shape
    for _ in range(num_ops):  # OpenCV drops the axis of a single channel.
        image = operations[rng.integers(len(operations))](image, magnitude / 10, rng).reshape(shape)
    return image
