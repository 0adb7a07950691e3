"""Reads how a checkpoint's makers resize, crop and normalise its images."""

from typing import NamedTuple

import numpy as np

from ed_jax.pretrained.files import ModelFiles
from ed_jax.pretrained.settings import Settings, UnsupportedError, check_supported, square_side

# From Pillow's number for a resampling filter to the value of `data.interpolation`.
FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


class ImageFormat(NamedTuple):
    """How a model's makers prepare its images. The fields are the config's `data.*` keys."""

    image_size: int
    central_fraction: float
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resize: str = "auto"


def read_image_processor(
    files: ModelFiles, default: ImageFormat, crops_by_default: bool
) -> ImageFormat:
    """Reads the settings of a transformers image processor.

    Args:
      files: the checkpoint's files.
      default: what the processor does where its file says nothing.
      crops_by_default: the processor's default for `do_center_crop`.
    """
    processor = _processor_settings(files)
    check_supported(processor, do_pad=False, crop_pct=None, do_flip_channel_order=False)
    for name in processor.keys() & {"size", "crop_size"}:
        square_side(name, processor[name])
    size = processor.get("size", default.image_size)
    # A lone number is the shorter side for CLIP, which crops, but both sides for a ViT.
    squashes = "height" in size if isinstance(size, dict) else not crops_by_default

    central_fraction = 1.0
    if processor.get("do_center_crop", crops_by_default) and processor.get("do_resize", True):
        central_fraction = _central_fraction(size, default.image_size)

    mean, std = _mean_and_std(processor, default)
    return ImageFormat(
        image_size=default.image_size,
        central_fraction=central_fraction,
        interpolation=_interpolation(processor, default),
        mean=mean,
        std=std,
        resize="squash" if squashes else "auto",
    )


def processed_side(files: ModelFiles, default: int) -> int:
    """Returns the side of the images that a processor gives, if it crops by default."""
    processor = _processor_settings(files)
    name = "crop_size" if processor.get("do_center_crop", True) else "size"
    return square_side(name, processor.get(name, default))


def _processor_settings(files: ModelFiles) -> Settings:
    """Reads the older file or else the newer one, and leaves out the settings that are null."""
    settings = files.json("preprocessor_config.json")
    if not settings:
        settings = files.json("processor_config.json").get("image_processor", {})
    return {key: value for key, value in settings.items() if value is not None}


def _central_fraction(size: Settings | list[int] | int, crop_size: int) -> float:
    """Returns the share of its side that an image keeps, if it is resized and then cropped."""
    side = (size.get("height") or size.get("shortest_edge")) if isinstance(size, dict) else size
    resized_side = np.ravel(side or crop_size)[0].item()
    return min(crop_size / resized_side, 1.0)


def _mean_and_std(
    processor: Settings, default: ImageFormat
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Returns the normalisation for pixels from 0 to 1, whatever scale the processor works in."""
    if processor.get("do_normalize", True):
        mean = processor.get("image_mean", default.mean)
        std = processor.get("image_std", default.std)
    else:
        mean = 0.0
        std = 1.0
    rescales = processor.get("do_rescale", True)
    factor = processor.get("rescale_factor", 1 / 255) if rescales else 1
    white = round(255 * factor, 9)
    return tuple((np.ravel(mean) / white).tolist()), tuple((np.ravel(std) / white).tolist())


def _interpolation(processor: Settings, default: ImageFormat) -> str:
    resample = processor.get("resample")
    if resample is None:
        return default.interpolation
    if resample not in list(FILTERS):  # A damaged file's value may be unhashable.
        raise UnsupportedError(f"resample={resample}")
    return FILTERS[resample]
