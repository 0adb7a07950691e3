"""`augment.backend=opencv`: a plain JPEG's crop and RandAugment, as Pillow's but sooner.

From the same random numbers, both backends make the same choices.
"""

import functools
import io
import math
import struct
from collections.abc import Callable

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image

from ed_jax.data.transforms.randaugment import OPERATIONS, Rng, _either_way

cv2.setNumThreads(0)  # Each core has a worker of its own.

Operation = Callable[[np.ndarray, float, Rng], np.ndarray]
_GREY, _LEVELS = (128, 128, 128), np.arange(256)
_LUMA = np.array([0.299, 0.587, 0.114])


def cropped_jpeg(
    content: bytes, side: int, draw_box: Callable[[tuple[int, int]], tuple[float, ...]]
) -> np.ndarray | None:
    """A crop at its final size, or None for any but a sound, upright JPEG in RGB or grey."""
    try:
        header = Image.open(file := io.BytesIO(content), formats=["JPEG"])
        upright = header.getexif().get(ExifTags.Base.Orientation, 1) == 1
    except Exception:  # Pillow's route says what is wrong.
        return None
    if not upright or header.mode not in ("RGB", "L"):
        return None
    box = draw_box(header.size)
    # The decoder can halve an image up to three times, for less than it takes to read it whole.
    spare = min(box[2] - box[0], box[3] - box[1]) / side
    shrink = 2 ** min(int(math.log2(max(spare, 1))), 3)
    rows = min(16 * (int(box[3]) // 16 + 2), header.height)
    top_part = _top_rows(content, file.tell(), header.size, rows)
    least = {"min_width": -(-header.width // shrink), "min_height": 1}
    try:
        # Strictly, the rows that are left over would be an error.
        pixels = simplejpeg.decode_jpeg(top_part or content, strict=not top_part, **least)
    except ValueError:
        return None
    left, top, right, bottom = (round(x * pixels.shape[1] / header.width) for x in box)
    crop = pixels[top:bottom, left:right]
    return _resized(crop, side) if crop.size else None


def _top_rows(content: bytes, header_end: int, size: tuple[int, int], rows: int) -> bytes:
    """A complete baseline colour JPEG, claiming so few rows that a decoder stops there; or b""."""
    frame = b"\xff\xc0\x00\x11\x08"  # Its marker, length and depth. Then come height and width.
    start = content.rfind(frame + struct.pack(">HH", *size[::-1]), 0, header_end)
    if start < 0 or not content.endswith(b"\xff\xd9"):
        return b""
    start += len(frame)
    return b"".join([content[:start], struct.pack(">H", rows), content[start + 2 :]])


def _resized(pixels: np.ndarray, side: int) -> np.ndarray:
    """Bilinear. To antialias, a blur makes the filter about as wide as Pillow's."""
    y, x = (math.sqrt(max((length / side) ** 2 - 1, 0.01) / 5) for length in pixels.shape[:2])
    if max(x, y) > 0.25:
        reach = 2 * round(2 * x) + 1, 2 * round(2 * y) + 1
        pixels = cv2.GaussianBlur(pixels, reach, sigmaX=x, sigmaY=y)
    return cv2.resize(pixels, (side, side), interpolation=cv2.INTER_LINEAR)


@functools.cache
def _table(name: str, level: float) -> np.ndarray:
    ramp = Image.fromarray(_LEVELS[None].astype(np.uint8))
    return np.asarray(OPERATIONS[name](ramp, level, np.random.default_rng(0)))


def _pointwise(name: str) -> Operation:
    """One that treats each value alone, as a table of what Pillow's does."""
    return lambda image, level, rng: cv2.LUT(image, _table(name, level))


def _by_histogram(table: Callable[[np.ndarray], np.ndarray]) -> Operation:
    def operation(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
        counts = (cv2.calcHist([image], [i], None, [256], [0, 256]).ravel() for i in range(3))
        tables = np.stack([table(each.astype(np.int64)) for each in counts], axis=-1)
        return cv2.LUT(image, tables.clip(0, 255).astype(np.uint8)[None])

    return operation


def _stretched(counts: np.ndarray) -> np.ndarray:
    low, high = np.flatnonzero(counts)[[0, -1]]
    return (_LEVELS - low) * 255 / (high - low) if high > low else _LEVELS


def _equalized(counts: np.ndarray) -> np.ndarray:
    step = counts[counts > 0][:-1].sum() // 255
    return (counts.cumsum() - counts + step // 2) // step if step else _LEVELS


def _warped(image: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """`matrix` gives each pixel's source, with a pixel's corner at whole coordinates."""
    matrix[:, 2] += matrix[:, :2].sum(axis=1) / 2 - 0.5
    flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, matrix, image.shape[1::-1], flags=flags, borderValue=_GREY)


def _affine(row: int, column: int) -> Operation:
    def operation(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
        matrix, amount = np.eye(2, 3), len(image) * 100 / 224 if column == 2 else 0.3
        matrix[row, column] += _either_way(level * amount, rng)
        return _warped(image, matrix)

    return operation


def _rotate(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
    centre, degrees = (len(image) / 2,) * 2, _either_way(30 * level, rng)
    return _warped(image, cv2.getRotationMatrix2D(centre, -degrees, 1))


def _color(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
    factor = 0.1 + 1.8 * level
    return cv2.transform(image, factor * np.eye(3) + (1 - factor) * _LUMA)


def _contrast(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
    mean = round(_LUMA @ cv2.mean(image)[:3])
    table = mean + (0.1 + 1.8 * level) * (_LEVELS - mean)
    return cv2.LUT(image, table.clip(0, 255).astype(np.uint8))


def _sharpness(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
    factor = 0.1 + 1.8 * level
    kernel = np.full((3, 3), (1 - factor) / 13)
    kernel[1, 1] += 1 - kernel.sum()
    return cv2.filter2D(image, -1, kernel)


def _cutout(image: np.ndarray, level: float, rng: Rng) -> np.ndarray:
    reach, image = round(level * len(image) * 40 / 224), image.copy()
    x, y = (int(rng.integers(len(image))) for _ in range(2))
    image[max(y - reach, 0) : y + reach, max(x - reach, 0) : x + reach] = _GREY[0]
    return image


_OPERATIONS: dict[str, Operation] = {name: _pointwise(name) for name in OPERATIONS} | {
    "autocontrast": _by_histogram(_stretched),
    "equalize": _by_histogram(_equalized),
    "rotate": _rotate,
    "color": _color,
    "contrast": _contrast,
    "sharpness": _sharpness,
    "shear_x": _affine(0, 1),
    "shear_y": _affine(1, 0),
    "translate_x": _affine(0, 2),
    "translate_y": _affine(1, 2),
    "cutout": _cutout,
}


def randaugment(image: np.ndarray, num_ops: int, magnitude: float, rng: Rng) -> np.ndarray:
    """`randaugment.randaugment`, for a square RGB array."""
    operations = list(_OPERATIONS.values())
    for _ in range(num_ops):
        image = operations[rng.integers(len(operations))](image, magnitude / 10, rng)
    return image
