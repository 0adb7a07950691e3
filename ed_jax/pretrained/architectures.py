"""Reads a checkpoint's JSON files into a Linen model, and the way it takes its images."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np

from ed_jax import models
from ed_jax.core.errors import InputError
from ed_jax.pretrained import convert
from ed_jax.pretrained.files import ModelFiles, Weights

Settings = dict[str, Any]
_TIMM_STAGES = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3), "resnet50": (3, 4, 6, 3)}
FILTERS: dict[Any, str] = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
}
# transformers' name for each field of our models. A file leaves out those at their default.
_FIELDS = {
    "width": "hidden_size",
    "depth": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "mlp_dim": "intermediate_size",
    "epsilon": "layer_norm_eps",
    "activation": "hidden_act",
    "patch_size": "patch_size",
    "image_size": "image_size",
    "vocab_size": "vocab_size",
    "max_length": "max_position_embeddings",
    "num_segments": "type_vocab_size",
}


class ImageFormat(NamedTuple):
    """How a model's makers prepare its images. The fields are the config's `data.*` keys."""

    image_size: int
    central_fraction: float
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resize: str = "auto"


class Architecture(NamedTuple):
    """The model that a checkpoint is for, and how to convert its weights."""

    kind: str  # A value of `model.name`.
    model: nn.Module  # With the checkpoint's own number of classes.
    convert: Callable[[Weights, Any], convert.Tree]
    images: ImageFormat | None = None


class UnsupportedError(Exception):
    """Names what a checkpoint has and our models lack."""


def read_architecture(files: ModelFiles) -> Architecture:
    """From a checkpoint's `config.json`."""
    settings = files.json("config.json")
    if not settings:
        raise InputError(f"{files.name} has no config.json; give a folder from save_pretrained().")
    kind = settings.get("architecture") or settings.get("model_type")
    readers = {"bert": _bert, "vit": _vit, "clip": _clip} | dict.fromkeys(_TIMM_STAGES, _resnet)
    try:
        if kind not in readers:
            raise UnsupportedError(f"the architecture {kind or 'of an unknown library'}")
        return readers[kind](settings, files)
    except UnsupportedError as error:
        raise InputError(
            f"{files.name} has {error}, which is not supported. Use timm's resnet18, 34 or 50, "
            "or transformers' ViT, BERT or CLIP. To measure any other model, pass it to "
            "measure_ed or report, with on_host=True unless it is JAX's: see docs/recipes.md."
        ) from None


def clip_text_tower(files: ModelFiles) -> models.ClipText:
    """The other half of a CLIP, which makes its zero-shot head."""
    settings = files.json("config.json")
    text = _tower(settings, "text")
    fields = _fields(models.ClipText, text)
    end = text.get("eos_token_id", 2)
    # Early files give 2 here. Their end token is the last of the vocabulary.
    end = fields.get("vocab_size", models.ClipText.vocab_size) - 1 if end == 2 else end
    return models.ClipText(end_token=end, feature_dim=settings.get("projection_dim", 512), **fields)


def _fields(model: Any, settings: Settings) -> Settings:
    names = [field.name for field in dataclasses.fields(model) if field.name in _FIELDS]
    fields = {name: settings[_FIELDS[name]] for name in names if _FIELDS[name] in settings}
    if "activation" in fields:
        if fields["activation"] not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {fields['activation']}")
        fields["activation"] = _ACTIVATIONS[fields["activation"]]
    return fields


def _expect(settings: Settings, **values: Any) -> None:
    for key, value in values.items():
        if settings.get(key) not in (None, value):
            raise UnsupportedError(f"{key}={settings[key]}")


def _tower(settings: Settings, name: str) -> Settings:
    return (settings.get(f"{name}_config") or {}) | (settings.get(f"{name}_config_dict") or {})


def _num_labels(settings: Settings) -> int:
    return len(settings.get("id2label") or ()) or 2


def _images(files: ModelFiles, default: ImageFormat, crops: bool) -> ImageFormat:
    """From the image processor's settings. `crops` is its default for `do_center_crop`."""
    given = files.json("preprocessor_config.json")
    given = given or files.json("processor_config.json").get("image_processor", {})
    given = {key: value for key, value in given.items() if value is not None}
    size, fraction = given.get("size", default.image_size), 1.0
    # A lone number is CLIP's shorter side, but both sides of a ViT's.
    whole = "height" in size if isinstance(size, dict) else not crops
    if given.get("do_center_crop", crops) and given.get("do_resize", True):
        side = size.get("height") or size.get("shortest_edge") if isinstance(size, dict) else size
        fraction = min(default.image_size / np.ravel(side or default.image_size)[0].item(), 1.0)
    mean, std = (given.get(f"image_{key}", getattr(default, key)) for key in ("mean", "std"))
    mean, std = (mean, std) if given.get("do_normalize", True) else (0.0, 1.0)
    unit = 255 * (given.get("rescale_factor", 1 / 255) if given.get("do_rescale", True) else 1)
    mean, std = (tuple((np.ravel(x) / round(unit, 9)).tolist()) for x in (mean, std))
    if (resample := given.get("resample")) not in (None, *FILTERS):
        raise UnsupportedError(f"resample={resample}")
    method = FILTERS.get(resample, default.interpolation)
    return ImageFormat(
        default.image_size, fraction, method, mean, std, "squash" if whole else "auto"
    )


def _resnet(settings: Settings, files: ModelFiles) -> Architecture:
    _expect(settings, model_args={}, global_pool="avg")
    given = settings.get("pretrained_cfg", {})
    images = ImageFormat(
        given.get("input_size", [224])[-1],
        given.get("crop_pct", 0.875),
        given.get("interpolation", "bilinear"),
        tuple(given.get("mean", (0.485, 0.456, 0.406))),
        tuple(given.get("std", (0.229, 0.224, 0.225))),
        "squash" if given.get("crop_mode") == "squash" else "auto",
    )
    stages = _TIMM_STAGES[settings["architecture"]]
    blocks = {"stem": "imagenet", "bottleneck": settings["architecture"] == "resnet50"}
    model = models.ResNet(settings.get("num_classes", 1000), stages, **blocks)
    return Architecture("resnet", model, convert.resnet, images)


def _vit(settings: Settings, files: ModelFiles) -> Architecture:
    _expect(settings, qkv_bias=True, num_channels=3)
    base: Settings = {"width": 768, "num_heads": 12, "activation": "gelu", "epsilon": 1e-12}
    fields = base | _fields(models.ViT, settings)
    ratio = settings.get("intermediate_size", 3072) / fields["width"]
    model = models.ViT(
        _num_labels(settings), mlp_ratio=ratio, pool="token", positions="learned", **fields
    )
    images = ImageFormat(settings.get("image_size", 224), 1.0, "bilinear", (0.5,), (0.5,))
    return Architecture("vit", model, convert.vit, _images(files, images, crops=False))


def _bert(settings: Settings, files: ModelFiles) -> Architecture:
    _expect(settings, position_embedding_type="absolute", is_decoder=False)
    model = models.Bert(_num_labels(settings), **_fields(models.Bert, settings))
    return Architecture("bert", model, convert.bert)


def _clip(settings: Settings, files: ModelFiles) -> Architecture:
    clip_text_tower(files)
    fields = _fields(models.ClipClassifier, _tower(settings, "vision"))
    model = models.ClipClassifier(2, feature_dim=settings.get("projection_dim", 512), **fields)
    mean, std = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
    images = ImageFormat(model.image_size, 1.0, "bicubic", mean, std)
    return Architecture("clip", model, convert.clip_image, _images(files, images, crops=True))
