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

_MAX_HALVINGS = 3  # The decoder can halve an image, for less than it takes to read it whole.
_BLOCK_ROWS = 16  # It decodes this many rows at a time.
# The marker, length and bit depth of a baseline colour frame. Its height and width come next.
_BASELINE_FRAME = b"\xff\xc0\x00\x11\x08"
_END_OF_IMAGE = b"\xff\xd9"


def cropped_jpeg(
    content: bytes, side: int, draw_box: Callable[[tuple[int, int]], tuple[float, ...]]
) -> np.ndarray | None:
    """Decodes a crop of a JPEG, and resizes it to a square.

    Args:
      content: the bytes of an image file.
      side: the side of the result.
      draw_box: gives the crop's left, top, right and bottom from the image's width and height.

    Returns:
      The crop, or None for any file but a sound, upright JPEG in RGB or grey.
    """
    file = io.BytesIO(content)
    try:
        header = Image.open(file, formats=["JPEG"])
        upright = header.getexif().get(ExifTags.Base.Orientation, 1) == 1
    except Exception:  # The caller falls back on Pillow, which says what is wrong.
        return None
    if not upright or header.mode not in ("RGB", "L"):
        return None

    box = draw_box(header.size)
    left, top, right, bottom = box
    spare_resolution = max(min(right - left, bottom - top) / side, 1)
    halvings = min(int(math.log2(spare_resolution)), _MAX_HALVINGS)
    # Decoding stops one whole block below the crop.
    rows = min(_BLOCK_ROWS * (int(bottom) // _BLOCK_ROWS + 2), header.height)
    shortened = _top_rows(content, file.tell(), header.size, rows)
    try:
        pixels = simplejpeg.decode_jpeg(
            shortened or content,
            strict=not shortened,  # Strictly, the rows that are left over would be an error.
            min_width=math.ceil(header.width / 2**halvings),
            min_height=1,
        )
    except ValueError:
        return None

    left, top, right, bottom = (round(edge * pixels.shape[1] / header.width) for edge in box)
    crop = pixels[top:bottom, left:right]
    return _resized(crop, side) if crop.size else None


def _top_rows(content: bytes, header_end: int, size: tuple[int, int], rows: int) -> bytes:
    """Rewrites a JPEG's height as `rows`, so that a decoder stops there.

    Returns no bytes for any file but a complete baseline JPEG in colour.
    """
    width, height = size
    frame_start = content.rfind(_BASELINE_FRAME + struct.pack(">HH", height, width), 0, header_end)
    if frame_start < 0 or not content.endswith(_END_OF_IMAGE):
        return b""
    height_start = frame_start + len(_BASELINE_FRAME)
    return b"".join([content[:height_start], struct.pack(">H", rows), content[height_start + 2 :]])


def _resized(pixels: np.ndarray, side: int) -> np.ndarray:
    """Resizes bilinearly, after a blur that antialiases about as much as Pillow does."""
    height, width = pixels.shape[:2]
    sigma_x = _blur_sigma(width / side)
    sigma_y = _blur_sigma(height / side)
    if max(sigma_x, sigma_y) > 0.25:
        kernel_size = 2 * round(2 * sigma_x) + 1, 2 * round(2 * sigma_y) + 1
        pixels = cv2.GaussianBlur(pixels, kernel_size, sigmaX=sigma_x, sigmaY=sigma_y)
    return cv2.resize(pixels, (side, side), interpolation=cv2.INTER_LINEAR)


def _blur_sigma(shrink_factor: float) -> float:
    return math.sqrt(max(shrink_factor**2 - 1, 0.01) / 5)
