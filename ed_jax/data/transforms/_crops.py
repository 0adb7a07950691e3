"""Random resized crops as two libraries draw them, which is what recipes built on those get.

Both ask for an aspect ratio of 3/4 to 4/3, and at least `min_area` of the image.
"""

import math

import numpy as np

PixelBox = tuple[int, int, int, int]


def as_tensorflow(size: tuple[int, int], min_area: float, rng: np.random.Generator) -> PixelBox:
    """Like `sample_distorted_bounding_box`: uniform in the height, which favours small crops."""
    width, height = size
    least = min_area * width * height
    for _ in range(100):
        ratio = rng.uniform(0.75, 1.33)
        tallest = min(round(math.sqrt(width * height / ratio)), int((width + 0.49) / ratio), height)
        h = int(rng.integers(min(round(math.sqrt(least / ratio)), tallest), tallest + 1))
        h += h * round(h * ratio) < least
        w = round(h * ratio)
        if w * h >= least and 0 < w <= width and 0 < h <= height:
            return _anywhere(w, h, size, rng)
    return 0, 0, width, height


def as_torchvision(size: tuple[int, int], min_area: float, rng: np.random.Generator) -> PixelBox:
    """Like `RandomResizedCrop`: after ten misses, the largest central crop of an allowed ratio."""
    width, height = size
    for _ in range(10):
        area = rng.uniform(min_area, 1) * width * height
        ratio = (4 / 3) ** rng.uniform(-1, 1)
        w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < w <= width and 0 < h <= height:
            return _anywhere(w, h, size, rng)
    w, h = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
    left, top = (width - w) // 2, (height - h) // 2
    return left, top, left + w, top + h


def _anywhere(w: int, h: int, size: tuple[int, int], rng: np.random.Generator) -> PixelBox:
    left, top = int(rng.integers(size[0] - w + 1)), int(rng.integers(size[1] - h + 1))
    return left, top, left + w, top + h
