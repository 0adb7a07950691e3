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
    "gelu_python": "gelu",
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
# transformers' `problem_type` for each of our tasks.
PROBLEM_TYPES = {
    "classification": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}
_TASK_OF_ACTIVATION = {
    "torch.nn.modules.linear.Identity": "regression",
    "torch.nn.modules.activation.Sigmoid": "multilabel",
}
TEMPERATURE = "ed_jax_temperature"  # The setting in which an export keeps its run's temperature.


class UnsupportedError(Exception):
    """Names what a checkpoint has and our models lack, such as `the activation mish`."""


def model_fields(model_class: type[nn.Module], settings: Settings) -> dict[str, Any]:
    """Returns the fields of `model_class` that transformers' settings give a value for."""
    fields = {}
    for field in dataclasses.fields(model_class):
        setting = _SETTING_OF_FIELD.get(field.name)
        if setting is not None and setting in settings:
            fields[field.name] = settings[setting]
    for name in fields.keys() & {"image_size", "patch_size"}:
        fields[name] = square_side(name, fields[name])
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
    count = settings.get("num_labels") or settings.get("_num_labels") or 2
    return len(settings.get("id2label") or ()) or count


def head_task(settings: Settings) -> str:
    """Says which task a checkpoint's head is for. A single logit is a label with a sigmoid."""
    problem_type = settings.get("problem_type")
    if problem_type not in (None, *PROBLEM_TYPES.values()):
        raise UnsupportedError(f"problem_type={problem_type}")
    # A cross-encoder names the function that follows its head, in one of two places.
    activation = (settings.get("sentence_transformers") or {}).get("activation_fn")
    activation = activation or settings.get("sbert_ce_default_activation_function")
    if activation:
        if activation not in _TASK_OF_ACTIVATION:
            raise UnsupportedError(f"the output activation {activation}")
        return _TASK_OF_ACTIVATION[activation]
    if problem_type == "regression":
        return "regression"
    if problem_type == PROBLEM_TYPES["multilabel"] or num_labels(settings) == 1:
        return "multilabel"
    return "classification"


def square_side(name: str, size: Any) -> int:
    """Reads the side of a square, which a setting gives as a number, a pair or a dict."""
    if isinstance(size, dict):
        sides = [value for value in size.values() if value is not None]
    else:
        sides = size if isinstance(size, list) else [size]
    if len(set(sides)) != 1:
        raise UnsupportedError(f"{name}={size}, a size other than a square's")
    return sides[0]
