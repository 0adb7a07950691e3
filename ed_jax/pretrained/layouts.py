"""What PyTorch's libraries call each layer of our models, to convert weights in both directions."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import traverse_util

from ed_jax.pretrained.files import Weights

Tree = dict[str, Any]
Layout = dict[str, str]  # From our path to their name, of a layer or of a lone array.

# Each layer of a transformer block: ours, and that of transformers' ViT, BERT and CLIP.
_BLOCK = (
    ("attention_norm", "layernorm_before", "attention.output.LayerNorm", "layer_norm1"),
    ("query", "attention.attention.query", "attention.self.query", "self_attn.q_proj"),
    ("key", "attention.attention.key", "attention.self.key", "self_attn.k_proj"),
    ("value", "attention.attention.value", "attention.self.value", "self_attn.v_proj"),
    ("attention_out", "attention.output.dense", "attention.output.dense", "self_attn.out_proj"),
    ("mlp_norm", "layernorm_after", "output.LayerNorm", "layer_norm2"),
    ("mlp_in", "intermediate.dense", "intermediate.dense", "mlp.fc1"),
    ("mlp_out", "output.dense", "output.dense", "mlp.fc2"),
)
_TOKENS = ("class_token", "position_embedding")  # Lone arrays, which we hold as `[1, n, width]`.
OPTIONAL = ("head", "pooler")  # Layers that a checkpoint may lack.


def _blocks(prefix: str, column: int, depth: int) -> Layout:
    return {
        f"block_{i}/{row[0]}": f"{prefix}.{i}.{row[column]}" for i in range(depth) for row in _BLOCK
    }


def resnet(model: Any) -> Layout:
    """The layout of timm's ResNet."""
    layout = {"stem_conv": "conv1", "stem_norm": "bn1", "head": "fc"}
    for stage, count in enumerate(model.stages):
        for i in range(count):
            names = {
                f"{a}_{k}": f"{b}{k}"
                for a, b in (("conv", "conv"), ("norm", "bn"))
                for k in range(1, 3 + model.bottleneck)
            }
            if not i and (stage or model.bottleneck):
                names |= {"shortcut_conv": "downsample.0", "shortcut_norm": "downsample.1"}
            layout |= {
                f"stage_{stage}_block_{i}/{a}": f"layer{stage + 1}.{i}.{b}"
                for a, b in names.items()
            }
    return layout


def vit(model: Any) -> Layout:
    """The layout of transformers' ViT."""
    return _blocks("vit.encoder.layer", 1, model.depth) | {
        "patch_embedding": "vit.embeddings.patch_embeddings.projection",
        "class_token": "vit.embeddings.cls_token",
        "position_embedding": "vit.embeddings.position_embeddings",
        "final_norm": "vit.layernorm",
        "head": "classifier",
    }


def bert(model: Any) -> Layout:
    """The layout of transformers' BERT."""
    tables = {"word": "word", "segment": "token_type", "position": "position"}
    return _blocks("bert.encoder.layer", 2, model.depth) | {
        **{
            f"{a}_embedding/embedding": f"bert.embeddings.{b}_embeddings.weight"
            for a, b in tables.items()
        },
        "embedding_norm": "bert.embeddings.LayerNorm",
        "pooler": "bert.pooler.dense",
        "head": "classifier",
    }


def clip_image(model: Any) -> Layout:
    """The layout of transformers' CLIP image tower."""
    return _blocks("vision_model.encoder.layers", 3, model.depth) | {
        "patch_embedding": "vision_model.embeddings.patch_embedding",
        "class_token": "vision_model.embeddings.class_embedding",
        "position_embedding": "vision_model.embeddings.position_embedding.weight",
        "first_norm": "vision_model.pre_layrnorm",  # So spelt in transformers.
        "final_norm": "vision_model.post_layernorm",
        "projection": "visual_projection",
        "head": "head",  # They have none.
    }


def clip_text(model: Any) -> Layout:
    """The layout of transformers' CLIP text tower."""
    return _blocks("text_model.encoder.layers", 3, model.depth) | {
        "word_embedding/embedding": "text_model.embeddings.token_embedding.weight",
        "position_embedding": "text_model.embeddings.position_embedding.weight",
        "final_norm": "text_model.final_layer_norm",
        "projection": "text_projection",
    }


LAYOUTS = {"resnet": resnet, "vit": vit, "bert": bert, "clip": clip_image}


def to_ours(weights: Weights, layout: Layout) -> Tree:
    """A norm, a dense layer and a convolution are told apart by the rank of their weight."""

    def bare(name: str) -> str:
        """A model without a head has no prefix, and an old BERT has other names."""
        name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
        return re.sub(r"^(vit|bert)\.", "", name)

    weights, found = {bare(name): x for name, x in weights.items()}, {}
    for ours, theirs in zip(layout, map(bare, layout.values()), strict=True):
        if ours in _TOKENS or ours.endswith("/embedding"):
            x = weights[theirs]
            found[f"params/{ours}"] = x.reshape(1, -1, x.shape[-1]) if ours in _TOKENS else x
        elif ours not in OPTIONAL or f"{theirs}.weight" in weights:
            x = weights[f"{theirs}.weight"]
            x = x.transpose(2, 3, 1, 0) if x.ndim == 4 else x.T
            x = x.reshape(-1, x.shape[-1]) if ours == "patch_embedding" else x
            found[f"params/{ours}/{'scale' if x.ndim == 1 else 'kernel'}"] = x
            for path, leaf in _leaves(ours).items():
                if f"{theirs}.{leaf}" in weights:
                    found[path] = weights[f"{theirs}.{leaf}"]
    return {"batch_stats": {}} | traverse_util.unflatten_dict(found, sep="/")


def _leaves(ours: str) -> dict[str, str]:
    statistics = {f"batch_stats/{ours}/{key}": f"running_{key}" for key in ("mean", "var")}
    return {f"params/{ours}/bias": "bias", **statistics}


def to_theirs(variables: Mapping[str, Any], layout: Layout) -> Weights:
    """The inverse of `to_ours`."""
    flat, weights = traverse_util.flatten_dict(dict(variables), sep="/"), {}
    for ours, theirs in layout.items():
        if (x := flat.get(f"params/{ours}")) is not None:
            squeezed = ours in _TOKENS and not theirs.startswith("vit.")
            weights[theirs] = x.squeeze() if squeezed else x
            continue
        x = flat.get(f"params/{ours}/kernel", flat.get(f"params/{ours}/scale"))
        if ours == "patch_embedding":
            x = x.reshape(2 * (round((len(x) / 3) ** 0.5),) + (3, -1))
        weights[f"{theirs}.weight"] = x.transpose(3, 2, 0, 1) if x.ndim == 4 else x.T
        weights |= {
            f"{theirs}.{leaf}": flat[path] for path, leaf in _leaves(ours).items() if path in flat
        }
        if f"{theirs}.running_mean" in weights:
            weights[f"{theirs}.num_batches_tracked"] = np.zeros((), np.int64)
    return weights
