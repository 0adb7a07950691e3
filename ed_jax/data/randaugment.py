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

_GREY = 128  # It fills what an operation leaves empty.
_VALUES = np.arange(256)  # Every value of a pixel, from which lookup tables are computed.
_LUMA = np.array([0.299, 0.587, 0.114])


def _with_random_sign(amount: float, rng: Rng) -> float:
    return amount if rng.random() < 0.5 else -amount


def _enhancement(level: float) -> float:
    """Returns the factor on colour, contrast, brightness or sharpness. 1 changes nothing."""
    return 0.1 + 1.8 * level


def _look_up(image: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Replaces each value by its entry in a table, which is clipped to 8 bits."""
    return cv2.LUT(image, table.clip(0, 255).astype(np.uint8))


def _look_up_by_histogram(
    image: np.ndarray, make_table: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Maps each channel by a table that is made from that channel's histogram."""
    tables = []
    for channel in range(image.shape[2]):
        counts = cv2.calcHist([image], [channel], None, [256], [0, 256])
        tables.append(make_table(counts.ravel().astype(np.int64)))
    return _look_up(image, np.stack(tables, axis=-1)[None])


def _stretching_table(counts: np.ndarray) -> np.ndarray:
    low, high = np.flatnonzero(counts)[[0, -1]]
    return (_VALUES - low) * 255 / (high - low) if high > low else _VALUES


def _equalizing_table(counts: np.ndarray) -> np.ndarray:
    pixels_per_value = counts[counts > 0][:-1].sum() // 255
    if not pixels_per_value:
        return _VALUES
    darker_pixels = counts.cumsum() - counts
    return (darker_pixels + pixels_per_value // 2) // pixels_per_value


def _autocontrast(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
    return _look_up_by_histogram(image, _stretching_table)


def _equalize(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
    return _look_up_by_histogram(image, _equalizing_table)


def _invert(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
    return _look_up(image, 255 - _VALUES)


def _posterize(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
    kept_bits = min(max(int(4 * level), 1), 8)
    dropped_bits = 8 - kept_bits
    return _look_up(image, (_VALUES >> dropped_bits) << dropped_bits)


def _solarize(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
    threshold = int(256 * level)
    return _look_up(image, np.where(threshold > _VALUES, _VALUES, 255 - _VALUES))


def _solarize_add(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
    addition = int(110 * level)
    return _look_up(image, np.where(_VALUES < 128, _VALUES + addition, _VALUES))


def _color(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
    if image.shape[2] != 3:
        return image
    factor = _enhancement(level)
    return cv2.transform(image, factor * np.eye(3) + (1 - factor) * _LUMA)


def _contrast(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
    channel_means = cv2.mean(image)[:3]
    mean = round(_LUMA @ channel_means if image.shape[2] == 3 else channel_means[0])
    return _look_up(image, mean + _enhancement(level) * (_VALUES - mean))


def _brightness(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
    return _look_up(image, np.float32(_enhancement(level)) * _VALUES.astype(np.float32))


def _sharpness(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
    # This blends the image with Pillow's smoothing of it, in which a neighbour weighs 1/13.
    kernel = np.full((3, 3), (1 - _enhancement(level)) / 13)
    kernel[1, 1] += 1 - kernel.sum()
    return cv2.filter2D(image, -1, kernel)


def _warp(image: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Applies an affine map that gives each pixel's source, with corners at whole coordinates."""
    matrix[:, 2] += matrix[:, :2].sum(axis=1) / 2 - 0.5  # OpenCV has pixels' centres there.
    height, width = image.shape[:2]
    flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
    fill = (_GREY, _GREY, _GREY)
    return cv2.warpAffine(image, matrix, (width, height), flags=flags, borderValue=fill)


def _rotate(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
    height, width = image.shape[:2]
    degrees = _with_random_sign(30 * level, rng)
    return _warp(image, cv2.getRotationMatrix2D((width / 2, height / 2), -degrees, 1))


def _shear_x(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
    shear = _with_random_sign(level * 0.3, rng)
    return _warp(image, np.array([[1.0, shear, 0.0], [0.0, 1.0, 0.0]]))


def _shear_y(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
    shear = _with_random_sign(level * 0.3, rng)
    return _warp(image, np.array([[1.0, 0.0, 0.0], [shear, 1.0, 0.0]]))


def _translate_x(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
    shift = _with_random_sign(level * (image.shape[1] * 100 / 224), rng)
    return _warp(image, np.array([[1.0, 0.0, shift], [0.0, 1.0, 0.0]]))


def _translate_y(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
    shift = _with_random_sign(level * (image.shape[0] * 100 / 224), rng)
    return _warp(image, np.array([[1.0, 0.0, 0.0], [0.0, 1.0, shift]]))


def _cutout(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
    height, width = image.shape[:2]
    half_side = round(level * min(height, width) * 40 / 224)
    x = int(rng.integers(width))
    y = int(rng.integers(height))
    image = image.copy()
    image[max(y - half_side, 0) : y + half_side, max(x - half_side, 0) : x + half_side] = _GREY
    return image


# Stored runs depend on this order.
OPERATIONS: dict[str, Operation] = {
    "autocontrast": _autocontrast,
    "equalize": _equalize,
    "invert": _invert,
    "rotate": _rotate,
    "posterize": _posterize,
    "solarize": _solarize,
    "solarize_add": _solarize_add,
    "color": _color,
    "contrast": _contrast,
    "brightness": _brightness,
    "sharpness": _sharpness,
    "shear_x": _shear_x,
    "shear_y": _shear_y,
    "translate_x": _translate_x,
    "translate_y": _translate_y,
    "cutout": _cutout,
}


def randaugment(image: np.ndarray, num_ops: int, magnitude: float, rng: Rng) -> np.ndarray:
    """Applies `num_ops` operations, drawn with replacement."""
    operations = list(OPERATIONS.values())
    for _ in range(num_ops):
        operation = operations[rng.integers(len(operations))]
        # OpenCV drops the axis of a single channel.
        image = operation(image, magnitude / 10, rng).reshape(image.shape)
    return image
