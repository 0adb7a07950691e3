"""CLIP's zero-shot head, from class names and prompt templates."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from ed_jax import models, storage
from ed_jax.core.errors import InputError
from ed_jax.models.clip import zero_shot_kernel
from ed_jax.pretrained import convert
from ed_jax.pretrained.architectures import clip_text_tower
from ed_jax.pretrained.checkpoint import Pretrained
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
    """The lines of a file, each with `{}` for the class's name. No path gives our own."""
    if not path:
        return TEMPLATES
    lines = [line.strip() for line in storage.read_text(storage.as_path(path)).split("\n")]
    for number, line in enumerate(lines, 1):
        if line and "{}" not in line:
            raise InputError(f"{path}, line {number}: a template needs {{}} for the class's name.")
    if not any(lines):
        raise InputError(f"{path} is empty; write a template on each line: a photo of a {{}}.")
    return tuple(filter(None, lines))


def prompts_for(names: Sequence[str], templates: Sequence[str]) -> tuple[tuple[str, ...], ...]:
    """For each name, every template with its `{}` filled."""
    return tuple(tuple(template.replace("{}", name) for template in templates) for name in names)


def text_features(clip: Pretrained, texts: Sequence[str]) -> tuple[np.ndarray, float]:
    """The text tower's features `[n, features]`, and the checkpoint's `logit_scale`."""
    tower = clip_text_tower(clip.files)
    weights = clip.converted(convert.clip_text, tower)
    params = jax.device_put(weights["params"])
    ids = Tokenizer(clip.files, tower.max_length)(texts)[:, 0]
    size = min(len(ids), _BATCH_SIZE)
    batches = np.pad(ids, ((0, -len(ids) % size), (0, 0))).reshape(-1, size, ids.shape[1])
    features = np.concatenate([_encode(tower, params, batch) for batch in batches])
    return features[: len(ids)], float(weights["logit_scale"])


def zero_shot_head(clip: Pretrained, prompts: Sequence[Sequence[str]]) -> dict[str, np.ndarray]:
    """The `head` of a `ClipClassifier`, from as many prompts for each class."""
    features, logit_scale = text_features(clip, [text for texts in prompts for text in texts])
    by_class = jax.numpy.reshape(features, (len(prompts), len(prompts[0]), -1))
    kernel = np.asarray(zero_shot_kernel(by_class, logit_scale))
    return {"kernel": kernel, "bias": np.zeros(len(prompts), np.float32)}


@functools.partial(jax.jit, static_argnames="tower")
def _encode(tower: models.ClipText, params: convert.Tree, ids: jax.Array) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        return jax.numpy.asarray(tower.apply({"params": params}, ids))
