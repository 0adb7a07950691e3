"""Converts weights between PyTorch's names and axis orders and those of the Linen models.

"Ours" are the paths in a Linen model, and "theirs" are the names in a checkpoint.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from flax import traverse_util

from ed_jax.pretrained.files import Weights

Tree = dict[str, Any]  # Nested dicts of arrays, such as a model's variables.

OPTIONAL_LAYERS = ("head", "pooler", "pre_logits")  # A checkpoint may lack these.
# These arrays belong to no layer, and we hold them as `[1, n, width]`.
_TOKEN_ARRAYS = ("class_token", "position_embedding")
_LONE_ARRAYS = ("/embedding", "_scale")  # Paths that end so lead to an array, and not to a layer.


class Layout(NamedTuple):
    """Where a checkpoint keeps the weights of a model.

    Attributes:
      names: their name for each of our paths, which leads to a layer or to a lone array.
      backbone_prefix: what begins the backbone's names, unless it was saved without a head.
      squeezed_tokens: whether they store the class token and the position embedding without
        their axes of length 1.
    """

    names: dict[str, str]
    backbone_prefix: str = ""
    squeezed_tokens: bool = False


def repeat_block(block_names: Mapping[str, str], prefix: str, depth: int) -> dict[str, str]:
    """Names the layers of `depth` transformer blocks, which they number after `prefix`."""
    return {
        f"block_{i}/{ours}": f"{prefix}.{i}.{theirs}"
        for i in range(depth)
        for ours, theirs in block_names.items()
    }


def to_ours(weights: Weights, layout: Layout) -> Tree:
    """Converts a checkpoint's weights into `params` and `batch_stats`.

    Raises:
      KeyError: if a weight is missing whose layer is not one of the `OPTIONAL_LAYERS`.
    """
    weights = {_standard_name(name, layout): array for name, array in weights.items()}
    flat_variables = {}
    for ours, full_name in layout.names.items():
        theirs = _standard_name(full_name, layout)
        if ours in _TOKEN_ARRAYS:
            tokens = weights[theirs]
            flat_variables[f"params/{ours}"] = tokens.reshape(1, -1, tokens.shape[-1])
        elif ours.endswith(_LONE_ARRAYS):
            flat_variables[f"params/{ours}"] = weights[theirs]
        elif ours not in OPTIONAL_LAYERS or f"{theirs}.weight" in weights:
            flat_variables |= _layer_to_ours(weights, ours, theirs)
    return {"batch_stats": {}} | traverse_util.unflatten_dict(flat_variables, sep="/")


def to_theirs(variables: Mapping[str, Any], layout: Layout) -> Weights:
    """Converts a model's variables into a checkpoint's weights. It is the inverse of `to_ours`."""
    flat_variables = traverse_util.flatten_dict(dict(variables), sep="/")
    weights: Weights = {}
    for ours, theirs in layout.names.items():
        if ours in OPTIONAL_LAYERS and ours not in variables["params"]:
            continue
        lone_array = flat_variables.get(f"params/{ours}")
        if lone_array is None:
            weights |= _layer_to_theirs(flat_variables, ours, theirs)
        elif ours in _TOKEN_ARRAYS and layout.squeezed_tokens:
            weights[theirs] = lone_array.squeeze()
        else:
            weights[theirs] = lone_array
    return weights


def _standard_name(name: str, layout: Layout) -> str:
    """Drops the backbone's prefix, and replaces an old BERT's names for a norm's parameters."""
    name = re.sub(r"\.gamma$", ".weight", name)
    name = re.sub(r"\.beta$", ".bias", name)
    return name.removeprefix(layout.backbone_prefix)


def _layer_to_ours(weights: Weights, ours: str, theirs: str) -> dict[str, np.ndarray]:
    """Converts a norm, a dense layer or a convolution, as the rank of its weight tells."""
    weight = weights[f"{theirs}.weight"]
    weight = weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T
    if ours == "patch_embedding":  # Theirs is a convolution, and ours a dense layer on patches.
        weight = weight.reshape(-1, weight.shape[-1])
    leaf = "scale" if weight.ndim == 1 else "kernel"
    arrays = {f"params/{ours}/{leaf}": weight}
    for path, name in _bias_and_statistics(ours, theirs).items():
        if name in weights:
            arrays[path] = weights[name]
    return arrays


def _layer_to_theirs(flat_variables: Mapping[str, np.ndarray], ours: str, theirs: str) -> Weights:
    leaf = "kernel" if f"params/{ours}/kernel" in flat_variables else "scale"
    weight = flat_variables[f"params/{ours}/{leaf}"]
    if ours == "patch_embedding":  # Theirs is a convolution over square RGB patches.
        patch_size = round((len(weight) / 3) ** 0.5)
        weight = weight.reshape(patch_size, patch_size, 3, -1)
    weights = {f"{theirs}.weight": weight.transpose(3, 2, 0, 1) if weight.ndim == 4 else weight.T}
    for path, name in _bias_and_statistics(ours, theirs).items():
        if path in flat_variables:
            weights[name] = flat_variables[path]
    if f"{theirs}.running_mean" in weights:
        weights[f"{theirs}.num_batches_tracked"] = np.zeros((), np.int64)
    return weights


def _bias_and_statistics(ours: str, theirs: str) -> dict[str, str]:
    """Gives their name for each array that a layer may have beside its weight."""
    return {
        f"params/{ours}/bias": f"{theirs}.bias",
        f"batch_stats/{ours}/mean": f"{theirs}.running_mean",
        f"batch_stats/{ours}/var": f"{theirs}.running_var",
    }
