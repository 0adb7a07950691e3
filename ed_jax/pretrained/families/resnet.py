"""timm's ResNets."""

from typing import NamedTuple

from ed_jax import models
from ed_jax.pretrained.files import ModelFiles
from ed_jax.pretrained.images import ImageFormat
from ed_jax.pretrained.layouts import Layout
from ed_jax.pretrained.settings import Settings, UnsupportedError, check_supported, square_side


class Variant(NamedTuple):
    """The fields of `models.ResNet` in which timm's ResNets differ."""

    stages: tuple[int, ...]
    bottleneck: bool


VARIANTS = {
    "resnet18": Variant(stages=(2, 2, 2, 2), bottleneck=False),
    "resnet34": Variant(stages=(3, 4, 6, 3), bottleneck=False),
    "resnet50": Variant(stages=(3, 4, 6, 3), bottleneck=True),
}


def read(settings: Settings, files: ModelFiles) -> tuple[models.ResNet, ImageFormat]:
    """Builds the ResNet that `config.json` describes, and reads how its images are prepared."""
    check_supported(settings, model_args={}, global_pool="avg")
    variant = VARIANTS[settings["architecture"]]
    preprocessing = settings.get("pretrained_cfg", settings)  # Older files have one level only.
    if preprocessing.get("crop_mode") not in (None, "center", "squash"):
        raise UnsupportedError(f"crop_mode={preprocessing['crop_mode']}")
    model = models.ResNet(
        num_classes=settings.get("num_classes", preprocessing.get("num_classes", 1000)),
        stages=variant.stages,
        stem="imagenet",
        bottleneck=variant.bottleneck,
    )
    images = ImageFormat(
        image_size=square_side("input_size", preprocessing.get("input_size", [224])[-2:]),
        central_fraction=preprocessing.get("crop_pct", 0.875),
        interpolation=preprocessing.get("interpolation", "bilinear"),
        mean=tuple(preprocessing.get("mean", (0.485, 0.456, 0.406))),
        std=tuple(preprocessing.get("std", (0.229, 0.224, 0.225))),
        resize="squash" if preprocessing.get("crop_mode") == "squash" else "auto",
    )
    return model, images


def layout(model: models.ResNet) -> Layout:
    """Gives timm's name for each layer of a ResNet."""
    names = {"stem_conv": "conv1", "stem_norm": "bn1", "head": "fc"}
    for stage, num_blocks in enumerate(model.stages):
        for block in range(num_blocks):
            changes_shape = block == 0 and (stage > 0 or model.bottleneck)
            for ours, theirs in _block_names(model.bottleneck, changes_shape).items():
                names[f"stage_{stage}_block_{block}/{ours}"] = f"layer{stage + 1}.{block}.{theirs}"
    return Layout(names)


def _block_names(bottleneck: bool, changes_shape: bool) -> dict[str, str]:
    numbers = (1, 2, 3) if bottleneck else (1, 2)
    names = {f"conv_{number}": f"conv{number}" for number in numbers}
    names |= {f"norm_{number}": f"bn{number}" for number in numbers}
    if changes_shape:
        names |= {"shortcut_conv": "downsample.0", "shortcut_norm": "downsample.1"}
    return names
