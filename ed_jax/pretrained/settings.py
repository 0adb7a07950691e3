"""Translates the settings in a checkpoint's `config.json` into fields of the Linen models."""

import dataclasses
from typing import Any

import flax.linen as nn

Settings = dict[str, Any]  # The content of one of a checkpoint's JSON files.

# From transformers' name for an activation to its key in `models.layers.ACTIVATIONS`.
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
}
# transformers' name for each field of our models. A file leaves out those at their default.
_SETTING_OF_FIELD = {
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


class UnsupportedError(Exception):
    """Names what a checkpoint has and our models lack, such as `the activation mish`."""


def model_fields(model_class: type[nn.Module], settings: Settings) -> dict[str, Any]:
    """Returns the fields of `model_class` that transformers' settings give a value for."""
    fields = {}
    for field in dataclasses.fields(model_class):
        setting = _SETTING_OF_FIELD.get(field.name)
        if setting is not None and setting in settings:
            fields[field.name] = settings[setting]
    if "activation" in fields:
        if fields["activation"] not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {fields['activation']}")
        fields["activation"] = _ACTIVATIONS[fields["activation"]]
    return fields


def check_supported(settings: Settings, **supported: Any) -> None:
    """Raises an `UnsupportedError` if a setting is given, and differs from the value named here."""
    for key, value in supported.items():
        if settings.get(key) not in (None, value):
            raise UnsupportedError(f"{key}={settings[key]}")


def num_labels(settings: Settings) -> int:
    """Counts the outputs of a transformers classifier, which has two unless it names them."""
    return len(settings.get("id2label") or ()) or 2
