"""Builds the model and the task that a config describes, and checks that they fit the data."""

import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ed_jax import models
from ed_jax.config.keys import Settings
from ed_jax.core.errors import InputError, explaining
from ed_jax.data.targets import Scaling
from ed_jax.pretrained import Pretrained, open_pretrained
from ed_jax.regularizers import check_images
from ed_jax.tasks.classification import Classification
from ed_jax.tasks.multilabel import Multilabel
from ed_jax.tasks.regression import Regression
from ed_jax.tasks.task import Pixels, Task

# For each value of the key `task`.
KINDS: dict[str, type[Task]] = {
    "classification": Classification,
    "regression": Regression,
    "multilabel": Multilabel,
}


def build_task(
    config: Settings,
    num_classes: int,
    pretrained: Pretrained | None = None,
    *,
    model: Any = None,
    task: Any = None,
    encoding: Mapping[str, Any] | None = None,
) -> Any:
    """`pretrained` stands for `model.pretrained`, and a user's adapted `model` for `model.*`.

    `encoding` is the data set's, which holds the units of regression's targets.
    """
    if pretrained is None and model is None and config.model.pretrained:
        pretrained = open_pretrained(config.model.pretrained)
    model = model or _build_model(config.model, num_classes, pretrained)
    tokens = isinstance(model, models.Bert | models.Transformer) or getattr(model, "tokens", False)
    built: Any = (task or KINDS[config.task])(model, num_classes)
    pad, flip = config.augment.pad, config.augment.flip
    if task is None and not tokens:
        built.pixels = Pixels(config.data.mean, config.data.std, pad, flip)
    elif pad or flip:
        name = task.__name__ if task else "A model of tokens"
        raise InputError(f"{name} does not apply augment.pad or augment.flip; unset them.")
    elif task is None:
        built.tokens, built.method = True, "classify"
    if scaling := Scaling.stored(encoding or {}, "targets"):
        built.scale = scaling.scale
    if encoding and "f1_class" in encoding:
        built.f1_class = encoding["f1_class"]
    return built


def _build_model(settings: Any, num_classes: int, pretrained: Pretrained | None) -> nn.Module:
    def keys(*names: str) -> dict[str, Any]:
        return {name: getattr(settings, name) for name in names}

    common = keys("dropout", "remat")
    common.update(num_classes=num_classes, dtype=jnp.dtype(settings.dtype))
    if pretrained:
        return pretrained.model.clone(**common)
    common |= keys("width")
    if settings.name in ("mlp", "cnn"):
        return (models.MLP if settings.name == "mlp" else models.CNN)(**keys("depth"), **common)
    if settings.name == "resnet":
        momentum = settings.batch_norm_momentum
        return models.ResNet(momentum=momentum, **keys("stages", "stem"), **common)
    common |= keys("depth", "num_heads", "mlp_ratio")
    if settings.name == "vit":
        return models.ViT(**keys("patch_size", "pool", "positions", "pre_logits"), **common)
    if settings.name == "transformer":
        return models.Transformer(vocab_size=num_classes, **keys("equation"), **common)
    raise InputError(
        f"model.name={settings.name} starts from weights; set model.pretrained to a Hugging Face "
        "name or a folder."
    )


def check_model(task: Task, example: np.ndarray, config: Settings) -> None:
    """Traces a user's model or data in both modes, on a batch of two."""
    inputs = jax.ShapeDtypeStruct((2, *example.shape[1:]), example.dtype)
    channels_first = example.ndim == 4 and example.shape[1] in (1, 3) and example.shape[3] > 4
    moved = config.augment.pad or config.augment.flip
    if channels_first and (moved or config.model.name in ("cnn", "vit", "resnet", "clip")):
        raise InputError(
            f"The images have shape {list(example.shape[1:])}, but the built-in models and "
            "augment.* take [height, width, channels]; move the channels last."
        )
    points = _traced(task, inputs)
    if config.mixup.alpha and config.mixup.kind == "cutmix":
        check_images(points)
    blending = (
        config.ed.weight,
        config.measure.num_paths,
        config.mixup.alpha,
        config.jacobian.weight,
        config.train.input_noise,
    )
    floats = all(jnp.issubdtype(x.dtype, jnp.floating) for x in jax.tree.leaves(points))
    if any(blending) and not floats:
        raise InputError(
            f"Inputs of type {example.dtype} cannot be interpolated. Convert features to floats; "
            "for token ids, give the model the methods embed(ids) and classify(embeddings)."
        )


@functools.lru_cache(maxsize=8)  # A study asks for each of its runs.
def _traced(task: Task, inputs: jax.ShapeDtypeStruct) -> Any:
    """The shapes of the points, once those of the outputs are known to be right."""
    with explaining(f"Models take a whole batch, and calling this one on {list(inputs.shape)}"):
        variables = task.shapes(inputs)
        points = jax.eval_shape(task.points, variables, inputs)
        trained, _ = jax.eval_shape(task.predict_training, variables, points, jax.random.key(0))
        hidden = jax.eval_shape(task.below_paths, variables, points)
        inference = (task.predict, points), (task.above_paths, hidden)
        found = trained, *(jax.eval_shape(f, variables, x) for f, x in inference)
    for outputs in found:
        shape = list(outputs.shape) if hasattr(outputs, "shape") else f"a {type(outputs).__name__}"
        if shape != [2, task.num_outputs]:
            raise InputError(
                f"For 2 examples the model returns {shape}, but the data needs {task.num_outputs} "
                f"outputs for each: one array [2, {task.num_outputs}]. Change the model's last "
                "layer, or set data.num_classes."
            )
    if not jax.tree.leaves(variables["params"]):
        raise InputError("The model has no parameters to train.")
    return points
