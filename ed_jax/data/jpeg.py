"""A plain JPEG's random crop, for which only as much is decoded as the crop needs."""

import io
import math
import struct
from collections.abc import Callable

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image

cv2.setNumThreads(0)  # Each core has a worker of its own.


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
