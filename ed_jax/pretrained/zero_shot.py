"""CLIP's zero-shot head, from class names and prompt templates."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax import models, storage
from ed_jax.core.errors import InputError
from ed_jax.models.clip import zero_shot_kernel
from ed_jax.pretrained.checkpoint import Pretrained
from ed_jax.pretrained.families.clip import convert_text_tower, read_text_tower, text_layout
from ed_jax.pretrained.layouts import Tree
from ed_jax.pretrained.tokens import Tokenizer

TEMPLATES = (
    "a photo of a {}.",
    "a picture that shows a {}.",
    "a {}, seen from close by.",
    "a {} in its usual surroundings.",
    "a drawing of a {}.",
    "an unusual view of a {}.",
)
_BATCH_SIZE = 256


def read_templates(path: str) -> tuple[str, ...]:
    """Reads a file's lines, each with `{}` for the class's name. No path gives `TEMPLATES`."""
    if not path:
        return TEMPLATES
    lines = [line.strip() for line in storage.read_text(storage.as_path(path)).split("\n")]
    for number, line in enumerate(lines, 1):
        if line and "{}" not in line:
            raise InputError(f"{path}, line {number}: a template needs {{}} for the class's name.")
    if not any(lines):
        raise InputError(f"{path} is empty; write a template on each line: a photo of a {{}}.")
    return tuple(line for line in lines if line)


def prompts_for(names: Sequence[str], templates: Sequence[str]) -> tuple[tuple[str, ...], ...]:
    """Returns the prompts of each class: every template, with the class's name for its `{}`."""
    return tuple(tuple(template.replace("{}", name) for template in templates) for name in names)


def text_features(clip: Pretrained, texts: Sequence[str]) -> tuple[np.ndarray, float]:
    """Returns the text tower's features `[n, features]`, and the checkpoint's `logit_scale`."""
    tower = read_text_tower(clip.files.json("config.json"))
    weights = clip.read_weights(convert_text_tower, text_layout(tower))
    params = jax.device_put(weights["params"])
    ids = Tokenizer(clip.files, tower.max_length)(texts)[:, 0]
    # The last batch is padded, so that the tower is compiled for one shape only.
    batch_size = min(len(ids), _BATCH_SIZE)
    padded_ids = np.pad(ids, ((0, -len(ids) % batch_size), (0, 0)))
    batches = padded_ids.reshape(-1, batch_size, ids.shape[1])
    features = np.concatenate([_encode(tower, params, batch) for batch in batches])
    return features[: len(ids)], float(weights["logit_scale"])


def zero_shot_head(clip: Pretrained, prompts: Sequence[Sequence[str]]) -> dict[str, np.ndarray]:
    """Builds the `head` of a `ClipClassifier`. Every class must have equally many prompts."""
    texts = [prompt for class_prompts in prompts for prompt in class_prompts]
    features, logit_scale = text_features(clip, texts)
    by_class = jnp.reshape(features, (len(prompts), len(prompts[0]), -1))
    kernel = np.asarray(zero_shot_kernel(by_class, logit_scale))
    return {"kernel": kernel, "bias": np.zeros(len(prompts), np.float32)}


@functools.partial(jax.jit, static_argnames="tower")
def _encode(tower: models.ClipText, params: Tree, ids: jax.Array) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        return jnp.asarray(tower.apply({"params": params}, ids))
