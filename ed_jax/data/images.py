"""The host's share of image processing: decoding, cropping and resizing."""

import contextlib
import dataclasses
import io
import math
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.data.sources import ArraySource, Source, fingerprinted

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


Box = tuple[float, float, float, float]
_MAX_CHECKED = 5000
# Without the file, a run that has begun would have other splits.
_REPLACE = "put a new, readable 8-bit image in its place, and run the same command again."


def decode_image(content: bytes | Image.Image, origin: str = "an image") -> Image.Image:
    """Decodes any format that Pillow knows to upright 8-bit RGB, with transparency as white."""
    try:
        image = (
            content.copy() if isinstance(content, Image.Image) else Image.open(io.BytesIO(content))
        )
        image.load()
        # Pillow turns the pixels first, and then fails to write a damaged EXIF block back.
        with contextlib.suppress(Exception):
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these at 255.
            image = _to_8_bits(image)
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"Cannot read {origin} ({reason}); {_REPLACE}") from None


def _to_8_bits(image: Image.Image) -> Image.Image:
    levels, white = np.asarray(image, np.float32), 1 if image.mode == "F" else 65_535
    low, high = levels.min(), levels.max()
    dark = image.mode == "I" and image.format == "TIFF" and 0 < high < 256
    if dark or not -0.1 * white <= low <= high <= 1.1 * white:
        raise ValueError(f"its values run from {low:g} to {high:g}, and which is white is unknown")
    return Image.fromarray((levels * (255 / white)).round().clip(0, 255).astype(np.uint8))


def check_readable(source: Source) -> None:
    """Before a run: a small set's files by their headers, and those that its fingerprint holds."""
    sampled = set(fingerprinted(source))
    if isinstance(source, ArraySource) or not isinstance(source[0][0], bytes):
        return
    small = len(source) <= _MAX_CHECKED and not storage.is_remote(source.describe(0))
    for index in range(len(source)) if small else sampled:
        content: Any = source[index][0]
        with contextlib.suppress(Exception):
            if index not in sampled and Image.open(io.BytesIO(content)).mode[0] not in "IF":
                continue
        try:
            decode_image(content, source.describe(index))
        except InputError as error:
            raise InputError(str(error).replace(_REPLACE, "replace or remove it.")) from None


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


_SAMPLERS = {"uniform": inception_box, "tensorflow": as_tensorflow, "torchvision": as_torchvision}


@dataclasses.dataclass(frozen=True)
class ImagePipeline:
    """Turns a source's examples into arrays of one shape.

    Attributes:
      size: the side of the square result; 0 keeps the stored size.
      central_fraction: of the shorter side, wherever no random crop is taken.
      inception_crop: crop at random for training, keeping at least `min_area`.
      interpolation: the name of one of Pillow's filters.
      border: pixels to cut from each edge of an image file, before all else.
      randaugment_ops: how many RandAugment operations each training image gets.
      resize: `squash` keeps the whole image; otherwise a central square is cut.
      channels: 1 or 3 converts between grey and colour; 0 keeps what is stored.
      crop_sampler: `uniform` in the area, or as `tensorflow` or `torchvision` draw a crop.
    """

    size: int = 0
    central_fraction: float = 1.0
    inception_crop: bool = False
    min_area: float = 0.05
    randaugment_ops: int = 0
    randaugment_magnitude: float = 10.0
    interpolation: str = "bilinear"
    border: int = 0
    resize: str = "auto"
    channels: int = 0
    crop_sampler: str = "torchvision"

    def changes(self, shape: tuple[int, ...], train: bool) -> bool:
        """Whether it does anything to stored arrays of this shape."""
        resized = self.size and shape[:2] != (self.size, self.size)
        augmented = train and (self.inception_crop or self.randaugment_ops)
        return bool(resized or augmented or self.central_fraction != 1 or self._recolours(shape))

    def _recolours(self, shape: tuple[int, ...]) -> bool:
        return self.channels in (1, 3) and shape[2:] in {(1,), (3,), (4,)} - {(self.channels,)}

    def read(
        self, source: Source, index: int, rng: np.random.Generator | None = None
    ) -> tuple[np.ndarray, int]:
        """One example and its label: augmented with an `rng`, and otherwise not."""
        content: Any
        content, label = source[index]
        pixels = None if rng is None else self._jpeg_crop(content, rng)
        if pixels is None:
            pixels = self._resized(content, source.describe(index), rng)
        if rng is not None and self.randaugment_ops:
            from ed_jax.data.randaugment import randaugment

            pixels = randaugment(pixels, self.randaugment_ops, self.randaugment_magnitude, rng)
        return pixels, label

    def _resized(self, content: Any, origin: str, rng: np.random.Generator | None) -> np.ndarray:
        if (
            self.channels
            and isinstance(content, np.ndarray)
            and self.changes(content.shape, bool(rng))
        ):
            content = for_another_model(content)
        if isinstance(content, bytes | Image.Image):
            image = decode_image(content, origin)
            if self.border:
                image = ImageOps.crop(image, self.border)
        elif self.changes(content.shape, rng is not None):
            image = _as_image(content, origin)
        else:
            return content
        image = image.convert("L") if self.channels == 1 else image
        size = (self.size, self.size) if self.size else image.size
        method = Image.Resampling[self.interpolation.upper()]
        if rng is not None and self.inception_crop:
            box = self.random_box(image.size, rng)
            image = image.resize(size, method, box)
        elif size != image.size or self.central_fraction != 1:
            box = central_box(image.size, self.central_fraction)
            if self.resize == "squash":
                (width, height), edge = image.size, (1 - self.central_fraction) / 2
                box = edge * width, edge * height, (1 - edge) * width, (1 - edge) * height
            image = image.resize(size, method, box)
        return np.atleast_3d(np.asarray(image))

    def random_box(self, size: tuple[int, int], rng: np.random.Generator) -> Box:
        """The random crop of an image of this width and height."""
        return _SAMPLERS[self.crop_sampler](size, self.min_area, rng)

    def _jpeg_crop(self, content: Any, rng: np.random.Generator) -> np.ndarray | None:
        """The quick route, if the image and the settings allow it."""
        plain = self.interpolation == "bilinear" and not self.border and self.channels != 1
        if not (plain and self.inception_crop and self.size and isinstance(content, bytes)):
            return None
        from ed_jax.data.jpeg import cropped_jpeg

        return cropped_jpeg(content, self.size, lambda size: self.random_box(size, rng))


def for_another_model(array: np.ndarray) -> Any:
    """Floats in [0, 1], grey and RGBA are converted as an image file would be."""
    if array.dtype.kind == "f" and 0 <= array.min() <= array.max() <= 1:
        array = np.round(255 * array).astype(np.uint8)
    fits = array.dtype == np.uint8 and array.shape[2:] in ((1,), (3,), (4,))
    return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array) if fits else array


def _as_image(array: np.ndarray, origin: str) -> Image.Image:
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] not in (1, 3):
        raise InputError(
            f"Resizing, inception crops and RandAugment need 8-bit grey or RGB images, but "
            f"{origin} is {array.dtype}{list(array.shape)}. Save uint8 images, or set "
            "data.image_size=0, data.central_fraction=1 and switch those augmentations off."
        )
    return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)
