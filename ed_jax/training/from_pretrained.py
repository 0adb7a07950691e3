"""Opens a pretrained model in the form of a trained run, to predict with it or to measure it."""

from collections.abc import Sequence

import jax
import numpy as np

from ed_jax import storage
from ed_jax.config import Config, default_config, override
from ed_jax.config.load import resolve
from ed_jax.pretrained import Pretrained, open_pretrained
from ed_jax.tasks.build import build_task
from ed_jax.tasks.start import StartingPoint, adapt_config
from ed_jax.tasks.task import Variables
from ed_jax.training.trained import TrainedRun


def load_pretrained(
    name: storage.PathLike, *, classes: Sequence[str] = (), config: Config | None = None
) -> TrainedRun:
    """Loads a pretrained model by Hugging Face name or folder, as a `TrainedRun`.

    `predict` gives what the checkpoint's head is for: a softmax, a sigmoid for each label, or raw
    values. A model without a head gives its features, to be measured with `output="raw"`. They
    are sentence-transformers' pooling, or else a trained pooler's output, or else the first token.

    Args:
      name: a timm ResNet, or a transformers ViT, DINOv2, CLIP, BERT, RoBERTa, XLM-R or DistilBERT.
      classes: the names for CLIP's zero-shot head. Without them it has no head.
      config: for keys such as `data.image_size`, `data.max_length` and `model.prompts`.
    """
    pretrained = open_pretrained(name)
    config = override(config or default_config(), {"model.pretrained": name})
    config = adapt_config(config, pretrained)
    pretrained = pretrained.at_image_size(config.data.image_size)
    if classes or pretrained.kind != "clip":
        variables = StartingPoint.of(resolve(config), pretrained, classes).variables()
    else:
        variables = pretrained.variables()

    class_names: Sequence[str] = ()
    if "head" in variables["params"]:
        config = override(config, {"task": pretrained.task})
        num_outputs = len(variables["params"]["head"]["bias"])
        class_names = classes if pretrained.kind == "clip" else pretrained.class_names(num_outputs)
    else:
        pretrained = pretrained.as_encoder(variables["params"])
        config = _encoder_config(config, pretrained)
    variables = _fitted_to_model(variables, config, pretrained)
    task = build_task(resolve(config), len(variables["params"]["head"]["bias"]), pretrained)
    return TrainedRun(
        config=config,
        step=0,
        task=task.in_float32(),
        variables=jax.device_put(variables),
        class_names=tuple(map(str, class_names)),
        input_shape=_example(config, pretrained).shape[1:],
        pretrained=pretrained,
        temperature=pretrained.temperature if pretrained.kind != "clip" else 1.0,
    )


def _encoder_config(config: Config, pretrained: Pretrained) -> Config:
    """Returns the config of a model that gives features, and so ends in no softmax."""
    config = override(config, {"task": "regression"})
    length_is_open = config.data.max_length == default_config().data.max_length
    if length_is_open and (length := pretrained.sentence_length()):
        return override(config, {"data.max_length": length})
    return config


def _fitted_to_model(variables: Variables, config: Config, pretrained: Pretrained) -> Variables:
    """Drops the layers that the model does not use. A missing head passes the features on."""
    shapes = build_task(resolve(config), 1, pretrained).shapes(_example(config, pretrained))
    params = {name: x for name, x in variables["params"].items() if name in shapes["params"]}
    if "head" not in params:
        width = shapes["params"]["head"]["kernel"].shape[0]
        identity = np.eye(width, dtype=np.float32)
        params["head"] = {"kernel": identity, "bias": np.zeros(width, np.float32)}
    return {**variables, "params": params}


def _example(config: Config, pretrained: Pretrained) -> jax.ShapeDtypeStruct:
    if pretrained.images:
        side = config.data.image_size
        return jax.ShapeDtypeStruct((1, side, side, 3), np.float32)
    # A text is three rows: its token ids, its segments and its mask.
    return jax.ShapeDtypeStruct((1, 3, config.data.max_length), np.int32)
