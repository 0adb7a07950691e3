"""The table of the architectures whose checkpoints can be loaded.

To support another, write its reader and its layout in `families/`, and add an entry to `FAMILIES`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn

from ed_jax.core.errors import InputError
from ed_jax.pretrained.families import bert, clip, resnet, vit
from ed_jax.pretrained.files import ModelFiles, Weights
from ed_jax.pretrained.images import ImageFormat
from ed_jax.pretrained.layouts import Layout, Tree, to_ours
from ed_jax.pretrained.settings import Settings, UnsupportedError


class Family(NamedTuple):
    """How the checkpoints of one architecture are read and written.

    Attributes:
      kind: the value of `model.name` for its models.
      read: builds the Linen model from the content of `config.json` and the other files. It also
        returns how images are prepared for the model, or None if the model takes text.
      layout: gives the checkpoint's name for each layer of such a model.
      transformers_class: the class that loads an export, or None if timm loads it.
      convert: turns the checkpoint's weights into the model's variables, given the layout.
    """

    kind: str
    read: Callable[[Settings, ModelFiles], tuple[nn.Module, ImageFormat | None]]
    layout: Callable[[Any], Layout]
    transformers_class: str | None = None
    convert: Callable[[Weights, Layout], Tree] = to_ours


# The key is `model_type` in transformers' config.json, and `architecture` in timm's.
FAMILIES: dict[str, Family] = {
    **dict.fromkeys(resnet.VARIANTS, Family("resnet", resnet.read, resnet.layout)),
    "vit": Family("vit", vit.read, vit.layout, "ViTForImageClassification"),
    "bert": Family("bert", bert.read, bert.layout, "BertForSequenceClassification", bert.convert),
    "clip": Family("clip", clip.read, clip.image_layout, "CLIPModel"),
}


class Architecture(NamedTuple):
    """The model that one checkpoint is for."""

    family: Family
    model: nn.Module  # It has the checkpoint's own number of classes.
    images: ImageFormat | None  # It is None for a model of text.


def read_architecture(files: ModelFiles) -> Architecture:
    """Builds the model that a checkpoint's `config.json` describes, without reading weights."""
    settings = files.json("config.json")
    if not settings:
        raise InputError(f"{files.name} has no config.json; give a folder from save_pretrained().")
    try:
        family = _find_family(settings)
        model, images = family.read(settings, files)
    except UnsupportedError as error:
        raise InputError(
            f"{files.name} has {error}, which is not supported. Use one of these architectures "
            f"from timm or transformers: {', '.join(FAMILIES)}. To measure any other model, pass "
            "it to measure_ed or report, with on_host=True unless it is JAX's: see docs/recipes.md."
        ) from None
    return Architecture(family, model, images)


def _find_family(settings: Settings) -> Family:
    model_type = settings.get("architecture") or settings.get("model_type")
    if not model_type:
        raise UnsupportedError("the architecture of an unknown library")
    if model_type not in FAMILIES:
        raise UnsupportedError(f"the architecture {model_type}")
    return FAMILIES[model_type]
