"""The host's share of image processing: decoding, cropping, resizing and RandAugment."""

import dataclasses
import io
import math

import numpy as np
from PIL import Image, ImageOps

from ed_jax.core.errors import InputError
from ed_jax.data.sources import Source
from ed_jax.data.transforms.randaugment import randaugment

Box = tuple[float, float, float, float]


def decode_image(content: bytes, origin: str = "an image") -> Image.Image:
    """Decodes any format that Pillow knows to upright 8-bit RGB, with transparency as white."""
    try:
        image: Image.Image = Image.open(io.BytesIO(content))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these at 255.
            white = 1 if image.mode == "F" else 65_535
            levels = np.asarray(image, np.float32) * (255 / white)
            image = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"Cannot read {origin} ({reason}); replace or remove it.") from None


def inception_box(size: tuple[int, int], min_area: float, rng: np.random.Generator) -> Box:
    """A random crop of `min_area` to all of the image, with an aspect ratio of 3/4 to 4/3."""
    width, height = size
    for _ in range(100):
        area = rng.uniform(min_area, 1) * width * height
        ratio = math.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3)))
        w, h = math.sqrt(area * ratio), math.sqrt(area / ratio)
        if w <= width and h <= height:
            left, top = rng.uniform(0, width - w), rng.uniform(0, height - h)
            return left, top, left + w, top + h
    return central_box(size, 1.0)


def central_box(size: tuple[int, int], fraction: float) -> Box:
    """The central square whose side is `fraction` of the shorter one."""
    width, height = size
    side = fraction * min(size)
    return (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2


@dataclasses.dataclass(frozen=True)
class ImagePipeline:
    """Turns a source's examples into arrays of one shape.

    Attributes:
      size: the side of the square result; 0 keeps the stored size.
      central_fraction: of the shorter side, wherever no random crop is taken.
      inception_crop: crop at random for training, keeping at least `min_area`.
      interpolation: `bilinear` or `bicubic`.
      border: pixels to cut from each edge of an image file, before all else.
      randaugment_ops: how many RandAugment operations each training image gets.
    """

    size: int = 0
    central_fraction: float = 1.0
    inception_crop: bool = False
    min_area: float = 0.05
    randaugment_ops: int = 0
    randaugment_magnitude: float = 10.0
    interpolation: str = "bilinear"
    border: int = 0

    def changes(self, shape: tuple[int, ...], train: bool) -> bool:
        """Whether it does anything to stored arrays of this shape."""
        resized = self.size and shape[:2] != (self.size, self.size)
        augmented = train and (self.inception_crop or self.randaugment_ops)
        return bool(resized or augmented or self.central_fraction != 1)

    def read(
        self, source: Source, index: int, rng: np.random.Generator | None = None
    ) -> tuple[np.ndarray, int]:
        """One example and its label: augmented with an `rng`, and otherwise not."""
        content, label = source[index]
        if isinstance(content, bytes):
            image = decode_image(content, source.describe(index))
            if self.border:
                image = ImageOps.crop(image, self.border)
        elif self.changes(content.shape, rng is not None):
            image = _as_image(content, source.describe(index))
        else:
            return content, label
        size = (self.size, self.size) if self.size else image.size
        method = Image.Resampling[self.interpolation.upper()]
        if rng is not None and self.inception_crop:
            box = inception_box(image.size, self.min_area, rng)
            image = image.resize(size, method, box)
        elif size != image.size or self.central_fraction != 1:
            box = central_box(image.size, self.central_fraction)
            image = image.resize(size, method, box)
        if rng is not None:
            image = randaugment(image, self.randaugment_ops, self.randaugment_magnitude, rng)
        return np.atleast_3d(np.asarray(image)), label


def _as_image(array: np.ndarray, origin: str) -> Image.Image:
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] not in (1, 3):
        raise InputError(
            f"Resizing, inception crops and RandAugment need 8-bit grey or RGB images, but "
            f"{origin} is {array.dtype}{list(array.shape)}. Save uint8 images, or set "
            "data.image_size=0, data.central_fraction=1 and switch those augmentations off."
        )
    return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)
