"""The host's share of image processing: decoding, cropping and resizing."""

import contextlib
import dataclasses
import io
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.data import crops
from ed_jax.data.sources import ArraySource, Source, fingerprinted

# A set of up to this many local files is checked whole before a run.
_MAX_CHECKED = 5000
# A file cannot simply be removed during a run, which would then have other splits.
_ADVICE_DURING_RUN = "put a new, readable 8-bit image in its place, and run the same command again."
_ADVICE_BEFORE_RUN = "replace or remove it."
_CHANNEL_AXES = ((1,), (3,), (4,))  # What follows height and width in grey, RGB and RGBA arrays.


def decode_image(content: bytes | Image.Image, origin: str = "an image") -> Image.Image:
    """Decodes any format that Pillow knows to upright 8-bit RGB, with transparency as white."""
    try:
        if isinstance(content, Image.Image):
            image = content.copy()
        else:
            image = Image.open(io.BytesIO(content))
        image.load()
        # Pillow turns the pixels first, and then fails to write a damaged EXIF block back.
        with contextlib.suppress(Exception):
            ImageOps.exif_transpose(image, in_place=True)
        if _has_over_8_bits(image):  # Pillow would clip its values at 255.
            image = _to_8_bits(image)
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"Cannot read {origin} ({reason}); {_ADVICE_DURING_RUN}") from None


def _has_over_8_bits(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Rescales an image of floats with white at 1, or of 16-bit integers."""
    levels = np.asarray(image, np.float32)
    white = 1 if image.mode == "F" else 65_535
    low, high = levels.min(), levels.max()
    may_be_8_bits = image.mode == "I" and image.format == "TIFF" and 0 < high < 256
    in_range = -0.1 * white <= low <= high <= 1.1 * white
    if may_be_8_bits or not in_range:
        raise ValueError(f"its values run from {low:g} to {high:g}, and which is white is unknown")
    return Image.fromarray((levels * (255 / white)).round().clip(0, 255).astype(np.uint8))


def check_readable(source: Source) -> None:
    """Looks for unreadable image files before a run begins.

    The files that make the source's fingerprint are decoded. In a small local set, all others are
    checked by their headers.
    """
    if isinstance(source, ArraySource) or not isinstance(source[0][0], bytes):
        return
    in_fingerprint = set(fingerprinted(source))
    check_all = len(source) <= _MAX_CHECKED and not storage.is_remote(source.describe(0))
    indices = range(len(source)) if check_all else in_fingerprint
    for index in indices:
        content = source[index][0]
        assert isinstance(content, bytes)
        if index not in in_fingerprint and _has_8_bit_header(content):
            continue
        try:
            decode_image(content, source.describe(index))
        except InputError as error:
            raise InputError(str(error).replace(_ADVICE_DURING_RUN, _ADVICE_BEFORE_RUN)) from None


def _has_8_bit_header(content: bytes) -> bool:
    try:
        return not _has_over_8_bits(Image.open(io.BytesIO(content)))
    except Exception:  # Decoding it then says what is wrong.
        return False


@dataclasses.dataclass(frozen=True)
class ImagePipeline:
    """Turns a source's examples into arrays of one shape.

    Attributes:
      size: the side of the square result; 0 keeps the stored size.
      central_fraction: the share of the shorter side that is kept where no random crop is taken.
      inception_crop: whether training images are cropped at random.
      min_area: the least share of an image that a random crop keeps.
      randaugment_ops: how many RandAugment operations each training image gets.
      randaugment_magnitude: their strength, where 10 is the usual one.
      interpolation: the name of one of Pillow's filters.
      border: pixels to cut from each edge of an image file, before all else.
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
        """Tells whether `read` would change a stored array of this shape."""
        resized = self.size and shape[:2] != (self.size, self.size)
        cropped = self.central_fraction != 1
        augmented = train and (self.inception_crop or self.randaugment_ops)
        return bool(resized or cropped or augmented or self._recolours(shape))

    def _recolours(self, shape: tuple[int, ...]) -> bool:
        return self.channels in (1, 3) and shape[2:] in _CHANNEL_AXES and shape[2] != self.channels

    def read(
        self, source: Source, index: int, rng: np.random.Generator | None = None
    ) -> tuple[np.ndarray, int]:
        """Returns one example and its label. It is augmented only if there is an `rng`."""
        content, label = source[index]
        pixels = None if rng is None else self._jpeg_crop(content, rng)
        if pixels is None:
            pixels = self._with_pillow(content, source.describe(index), rng)
        if rng is not None and self.randaugment_ops:
            from ed_jax.data.randaugment import randaugment

            pixels = randaugment(pixels, self.randaugment_ops, self.randaugment_magnitude, rng)
        return pixels, label

    def _with_pillow(
        self, content: np.ndarray | bytes, origin: str, rng: np.random.Generator | None
    ) -> np.ndarray:
        """Decodes, crops and resizes any input. An array that needs none of it is returned."""
        train = rng is not None
        if isinstance(content, np.ndarray) and self.channels and self.changes(content.shape, train):
            content = for_another_model(content)
        if isinstance(content, bytes | Image.Image):
            image = decode_image(content, origin)
            if self.border:
                image = ImageOps.crop(image, self.border)
        elif self.changes(content.shape, train):
            image = _as_image(content, origin)
        else:
            return content
        if self.channels == 1:
            image = image.convert("L")
        return np.atleast_3d(np.asarray(self._crop_and_resize(image, rng)))

    def _crop_and_resize(self, image: Image.Image, rng: np.random.Generator | None) -> Image.Image:
        size = (self.size, self.size) if self.size else image.size
        method = Image.Resampling[self.interpolation.upper()]
        if rng is not None and self.inception_crop:
            box = self.random_box(image.size, rng)
        elif size == image.size and self.central_fraction == 1:
            return image
        elif self.resize == "squash":
            box = crops.central_rectangle(image.size, self.central_fraction)
        else:
            box = crops.central_box(image.size, self.central_fraction)
        return image.resize(size, method, box)

    def random_box(self, size: crops.Size, rng: np.random.Generator) -> crops.Box:
        """Draws the random crop of an image of this width and height."""
        return crops.SAMPLERS[self.crop_sampler](size, self.min_area, rng)

    def _jpeg_crop(
        self, content: np.ndarray | bytes, rng: np.random.Generator
    ) -> np.ndarray | None:
        """Takes a random crop without Pillow, which is quicker, or returns None if it cannot."""
        crops_to_square = self.inception_crop and self.size
        needs_pillow = self.interpolation != "bilinear" or self.border or self.channels == 1
        if needs_pillow or not crops_to_square or not isinstance(content, bytes):
            return None
        from ed_jax.data.jpeg import cropped_jpeg

        return cropped_jpeg(content, self.size, lambda size: self.random_box(size, rng))


def for_another_model(array: np.ndarray) -> Any:
    """Makes a Pillow image of a grey, RGB or RGBA array, so that it is treated as a file would be.

    Floats in [0, 1] become 8-bit first. Whatever is still no such image stays an array.
    """
    if array.dtype.kind == "f" and 0 <= array.min() <= array.max() <= 1:
        array = np.round(255 * array).astype(np.uint8)
    if array.dtype == np.uint8 and array.shape[2:] in _CHANNEL_AXES:
        return _from_array(array)
    return array


def _as_image(array: np.ndarray, origin: str) -> Image.Image:
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] not in (1, 3):
        raise InputError(
            f"Resizing, inception crops and RandAugment need 8-bit grey or RGB images, but "
            f"{origin} is {array.dtype}{list(array.shape)}. Save uint8 images, or set "
            "data.image_size=0, data.central_fraction=1 and switch those augmentations off."
        )
    return _from_array(array)


def _from_array(array: np.ndarray) -> Image.Image:
    is_grey = array.shape[2] == 1
    return Image.fromarray(array[..., 0] if is_grey else array)
