"""The table of the architectures whose checkpoints can be loaded.

To support another, write its reader and its layout in `families/`, and add an entry to `FAMILIES`.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import flax.linen as nn

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.pretrained.families import bert, clip, dinov2, distilbert, resnet, roberta, vit
from ed_jax.pretrained.files import ModelFiles, Weights
from ed_jax.pretrained.images import ImageFormat
from ed_jax.pretrained.layouts import Layout, Tree, to_ours
from ed_jax.pretrained.settings import Settings, UnsupportedError, check_supported


class Family(NamedTuple):
    """How the checkpoints of one architecture are read and written.

    Attributes:
      kind: the value of `model.name` for its models.
      read: builds the Linen model from the content of `config.json` and the other files. It also
        returns how images are prepared for the model, or None if the model takes text.
      layout: gives the checkpoint's name for each layer of such a model.
      transformers_class: the class that loads an export, or None if timm loads it.
      convert: turns the checkpoint's weights into the model's variables, given the layout.
      encoder: for a checkpoint without a head, changes the model so that it gives the features
        which the parameters and the files ask for. With None, the model stays as it is.
    """

    kind: str
    read: Callable[[Settings, ModelFiles], tuple[nn.Module, ImageFormat | None]]
    layout: Callable[[Any], Layout]
    transformers_class: str | None = None
    convert: Callable[[Weights, Layout], Tree] = to_ours
    encoder: Callable[[Any, Tree, ModelFiles], nn.Module] | None = None


def _like_bert(module: Any, transformers_class: str) -> Family:
    return Family(
        "bert", module.read, module.layout, transformers_class, bert.convert, bert.encoder
    )


# The key is `model_type` in transformers' config.json, and `architecture` in timm's.
FAMILIES: dict[str, Family] = {
    **dict.fromkeys(resnet.VARIANTS, Family("resnet", resnet.read, resnet.layout)),
    "vit": Family("vit", vit.read, vit.layout, "ViTForImageClassification", encoder=vit.encoder),
    "dinov2": Family(
        "vit", dinov2.read, dinov2.layout, "Dinov2ForImageClassification", encoder=dinov2.encoder
    ),
    "bert": _like_bert(bert, "BertForSequenceClassification"),
    "roberta": _like_bert(roberta, "RobertaForSequenceClassification"),
    "xlm-roberta": _like_bert(roberta, "XLMRobertaForSequenceClassification"),
    "distilbert": _like_bert(distilbert, "DistilBertForSequenceClassification"),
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
    with refusing_unsupported(files):
        family = _find_family(settings)
        # Each of these makes transformers compute something else than the plain architecture.
        check_supported(settings, auto_map=None, quantization_config=None, pruned_heads={})
        if (storage.as_path(files.name) / "adapter_config.json").exists():
            raise UnsupportedError("a PEFT adapter (merge it first, with merge_and_unload)")
        model, images = family.read(settings, files)
    return Architecture(family, model, images)


@contextlib.contextmanager
def refusing_unsupported(files: ModelFiles) -> Iterator[None]:
    """Turns an `UnsupportedError` into a message that names the checkpoint and what to do."""
    try:
        yield
    except UnsupportedError as error:
        raise InputError(
            f"{files.name} has {error}, which is not supported. Use one of these architectures "
            f"from timm or transformers: {', '.join(FAMILIES)}. To measure any other model, pass "
            "it to measure_ed or report, with on_host=True unless it is JAX's: see docs/recipes.md."
        ) from None


def _find_family(settings: Settings) -> Family:
    model_type = settings.get("architecture") or settings.get("model_type")
    if not model_type:
        raise UnsupportedError("the architecture of an unknown library")
    if model_type not in FAMILIES:
        raise UnsupportedError(f"the architecture {model_type}")
    return FAMILIES[model_type]
