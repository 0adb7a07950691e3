"""Renames and transposes PyTorch's weights into the variables of the Linen models."""

import re
from typing import Any

import numpy as np

from ed_jax import models
from ed_jax.pretrained.files import Weights

Tree = dict[str, Any]

# The source's name for each layer of a transformer block.
_BLOCK = (
    "attention_norm",
    "query",
    "key",
    "value",
    "attention_out",
    "mlp_norm",
    "mlp_in",
    "mlp_out",
)
_VIT_BLOCK = (
    "layernorm_before", "attention.attention.query", "attention.attention.key",
    "attention.attention.value", "attention.output.dense", "layernorm_after",
    "intermediate.dense", "output.dense",
)  # fmt: skip
_BERT_BLOCK = (
    "attention.output.LayerNorm", "attention.self.query", "attention.self.key",
    "attention.self.value", "attention.output.dense", "output.LayerNorm",
    "intermediate.dense", "output.dense",
)  # fmt: skip
_CLIP_BLOCK = (
    "layer_norm1", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj",
    "self_attn.out_proj", "layer_norm2", "mlp.fc1", "mlp.fc2",
)  # fmt: skip


def _layer(weights: Weights, name: str) -> Tree:
    """A norm, a dense layer or a convolution, told apart by the rank of its weight."""
    weight = weights[f"{name}.weight"]
    if weight.ndim == 1:
        layer = {"scale": weight}
    else:
        layer = {"kernel": weight.T if weight.ndim == 2 else weight.transpose(2, 3, 1, 0)}
    return layer | ({"bias": weights[f"{name}.bias"]} if f"{name}.bias" in weights else {})


def _optional(weights: Weights, ours: str, theirs: str) -> Tree:
    return {ours: _layer(weights, theirs)} if f"{theirs}.weight" in weights else {}


def _blocks(weights: Weights, prefix: str, names: tuple[str, ...], depth: int) -> Tree:
    return {
        f"block_{i}": {
            ours: _layer(weights, f"{prefix}.{i}.{theirs}")
            for ours, theirs in zip(_BLOCK, names, strict=True)
        }
        for i in range(depth)
    }


def _patch_embedding(weights: Weights, name: str) -> Tree:
    layer = _layer(weights, name)
    return layer | {"kernel": layer["kernel"].reshape(-1, layer["kernel"].shape[-1])}


def resnet(weights: Weights, model: models.ResNet) -> Tree:
    """From timm's names and layouts."""

    def layers(prefix: str, names: dict[str, str]) -> tuple[Tree, Tree]:
        params = {ours: _layer(weights, prefix + theirs) for ours, theirs in names.items()}
        statistics = {
            ours: {key: weights[f"{prefix}{theirs}.running_{key}"] for key in ("mean", "var")}
            for ours, theirs in names.items()
            if "norm" in ours
        }
        return params, statistics

    params, statistics = layers("", {"stem_conv": "conv1", "stem_norm": "bn1"})
    for stage, count in enumerate(model.stages):
        for i in range(count):
            names = {"conv_1": "conv1", "norm_1": "bn1", "conv_2": "conv2", "norm_2": "bn2"}
            if stage and not i:
                names |= {"shortcut_conv": "downsample.0", "shortcut_norm": "downsample.1"}
            block = f"stage_{stage}_block_{i}"
            params[block], statistics[block] = layers(f"layer{stage + 1}.{i}.", names)
    return {"params": params | _optional(weights, "head", "fc"), "batch_stats": statistics}


def vit(weights: Weights, model: models.ViT) -> Tree:
    """From transformers' names and layouts."""
    weights = {name.removeprefix("vit."): x for name, x in weights.items()}
    params = {
        "patch_embedding": _patch_embedding(weights, "embeddings.patch_embeddings.projection"),
        "class_token": weights["embeddings.cls_token"],
        "position_embedding": weights["embeddings.position_embeddings"],
        **_blocks(weights, "encoder.layer", _VIT_BLOCK, model.depth),
        "final_norm": _layer(weights, "layernorm"),
        **_optional(weights, "head", "classifier"),
    }
    return {"params": params, "batch_stats": {}}


def bert(weights: Weights, model: models.Bert) -> Tree:
    """From transformers' names and layouts, old or new."""

    def modern(name: str) -> str:
        return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))

    weights = {modern(name.removeprefix("bert.")): x for name, x in weights.items()}
    tables = {"word": "word", "segment": "token_type", "position": "position"}
    params = {
        **{
            f"{ours}_embedding": {"embedding": weights[f"embeddings.{theirs}_embeddings.weight"]}
            for ours, theirs in tables.items()
        },
        "embedding_norm": _layer(weights, "embeddings.LayerNorm"),
        **_blocks(weights, "encoder.layer", _BERT_BLOCK, model.depth),
        **_optional(weights, "pooler", "pooler.dense"),
    }
    if "pooler" in params:  # Without one, `classifier` labels tokens and not texts.
        params |= _optional(weights, "head", "classifier")
    return {"params": params, "batch_stats": {}}


def clip_image(weights: Weights, model: models.ClipClassifier) -> Tree:
    """The image tower, from transformers' names and layouts."""
    embeddings = "vision_model.embeddings"
    params = {
        "patch_embedding": _patch_embedding(weights, f"{embeddings}.patch_embedding"),
        "class_token": weights[f"{embeddings}.class_embedding"][None, None],
        "position_embedding": weights[f"{embeddings}.position_embedding.weight"][None],
        "first_norm": _layer(weights, "vision_model.pre_layrnorm"),  # So spelt in transformers.
        **_blocks(weights, "vision_model.encoder.layers", _CLIP_BLOCK, model.depth),
        "final_norm": _layer(weights, "vision_model.post_layernorm"),
        "projection": _layer(weights, "visual_projection"),
    }
    return {"params": params, "batch_stats": {}}


def clip_text(weights: Weights, model: models.ClipText) -> Tree:
    """The text tower, likewise."""
    embeddings = "text_model.embeddings"
    params = {
        "word_embedding": {"embedding": weights[f"{embeddings}.token_embedding.weight"]},
        "position_embedding": weights[f"{embeddings}.position_embedding.weight"][None],
        **_blocks(weights, "text_model.encoder.layers", _CLIP_BLOCK, model.depth),
        "final_norm": _layer(weights, "text_model.final_layer_norm"),
        "projection": _layer(weights, "text_projection"),
    }
    return {"params": params, "logit_scale": np.reshape(weights["logit_scale"], ())}
