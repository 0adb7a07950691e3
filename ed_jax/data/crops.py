"""Where to crop an image: in the centre, or at random by the rules of three libraries.

A size is `(width, height)`, and a box is `(left, top, right, bottom)`, as in Pillow. `min_area` is
the least share of the image that a random crop keeps. Stored runs depend on the order of the draws.
"""

import math

import numpy as np

Size = tuple[int, int]
Box = tuple[float, float, float, float]
PixelBox = tuple[int, int, int, int]


def central_box(size: Size, fraction: float) -> Box:
    """Returns the central square whose side is `fraction` of the image's shorter side."""
    width, height = size
    side = fraction * min(size)
    return (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2


def central_rectangle(size: Size, fraction: float) -> Box:
    """Returns the central box that has `fraction` of the image's width and of its height."""
    width, height = size
    margin = (1 - fraction) / 2
    return margin * width, margin * height, (1 - margin) * width, (1 - margin) * height


def inception_box(size: Size, min_area: float, rng: np.random.Generator) -> Box:
    """Draws a crop that is uniform in its area, with an aspect ratio of 3/4 to 4/3."""
    width, height = size
    for _ in range(100):
        area = rng.uniform(min_area, 1) * width * height
        ratio = math.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3)))
        crop_width = math.sqrt(area * ratio)
        crop_height = math.sqrt(area / ratio)
        if crop_width <= width and crop_height <= height:
            left = rng.uniform(0, width - crop_width)
            top = rng.uniform(0, height - crop_height)
            return left, top, left + crop_width, top + crop_height
    return central_box(size, 1.0)


def tensorflow_box(size: Size, min_area: float, rng: np.random.Generator) -> PixelBox:
    """Draws a crop as TensorFlow's `sample_distorted_bounding_box` does.

    It is uniform in its height, which favours small crops.
    """
    width, height = size
    min_pixels = min_area * width * height
    for _ in range(100):
        ratio = rng.uniform(0.75, 1.33)
        height_at_full_area = round(math.sqrt(width * height / ratio))
        height_at_full_width = int((width + 0.49) / ratio)
        max_height = min(height_at_full_area, height_at_full_width, height)
        min_height = min(round(math.sqrt(min_pixels / ratio)), max_height)
        crop_height = int(rng.integers(min_height, max_height + 1))
        if crop_height * round(crop_height * ratio) < min_pixels:  # Rounding made it too small.
            crop_height += 1
        crop_width = round(crop_height * ratio)
        fits = 0 < crop_width <= width and 0 < crop_height <= height
        if fits and crop_width * crop_height >= min_pixels:
            return _place_at_random(crop_width, crop_height, size, rng)
    return 0, 0, width, height


def torchvision_box(size: Size, min_area: float, rng: np.random.Generator) -> PixelBox:
    """Draws a crop as torchvision's `RandomResizedCrop` does.

    After ten draws that do not fit, it takes the largest central crop of an allowed aspect ratio.
    """
    width, height = size
    for _ in range(10):
        area = rng.uniform(min_area, 1) * width * height
        ratio = (4 / 3) ** rng.uniform(-1, 1)
        crop_width = round(math.sqrt(area * ratio))
        crop_height = round(math.sqrt(area / ratio))
        if 0 < crop_width <= width and 0 < crop_height <= height:
            return _place_at_random(crop_width, crop_height, size, rng)
    crop_width = min(width, round(height * 4 / 3))
    crop_height = min(height, round(width * 4 / 3))
    left = (width - crop_width) // 2
    top = (height - crop_height) // 2
    return left, top, left + crop_width, top + crop_height


def _place_at_random(
    crop_width: int, crop_height: int, size: Size, rng: np.random.Generator
) -> PixelBox:
    width, height = size
    left = int(rng.integers(width - crop_width + 1))
    top = int(rng.integers(height - crop_height + 1))
    return left, top, left + crop_width, top + crop_height


# The samplers by their names in the config.
SAMPLERS = {"uniform": inception_box, "tensorflow": tensorflow_box, "torchvision": torchvision_box}
