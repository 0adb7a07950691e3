"""When two runs are the same experiment."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from ed_jax.training.config import flatten
from ed_jax.training.defaults import defaults_for, is_ppo

# Keys that only say how to run an experiment. `train.epochs` counts through `train.steps`.
_OPERATIONAL = (
    "name", "data.path", "data.workers", "model.remat", "train.epochs",
    "data.extra_tests", "data.extra_path", "model.pretrained", "model.prompts", "data.class_names",
    "measure", "eval", "log", "checkpoint",
)  # fmt: skip


def identity(settings: Mapping[str, Any], fingerprint: Mapping[str, str]) -> dict[str, Any]:
    """The keys that define an experiment, with a missing one at its default.

    Data and weights are identified by their content, so they can move, but not change.
    """
    complete = flatten(defaults_for(settings)) | dict(settings)
    if complete["model.name"] != "resnet" and not complete.get("model.dropout"):
        complete["train.microbatches"] = 1  # Without BatchNorm or dropout it changes nothing.
    if is_ppo(settings):  # The fingerprint names the game, however it was spelt.
        complete |= {"env.name": "", "env.mode": ""}
    defining = {
        key: value
        for key, value in complete.items()
        if key not in _OPERATIONAL and key.partition(".")[0] not in _OPERATIONAL
    }
    return defining | {f"the {split} data": digest for split, digest in fingerprint.items()}


def short_hash(defining: Mapping[str, Any]) -> str:
    """Names an identity. Defaults are left out, so that a new key renames no run."""
    defaults = flatten(defaults_for(defining))
    changed = {
        key: [float(x) for x in value] if isinstance(value, tuple) else value
        for key, value in defining.items()
        if key not in defaults or value != defaults[key]
    }
    return hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()[:10]


def differences(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, str]:
    """A description of each key on which two identities differ."""
    return {
        key: key
        if key.startswith("the ")
        else f"{key} ({stored.get(key)!r} there, {given.get(key)!r} here)"
        for key in sorted({*stored, *given})
        if stored.get(key) != given.get(key)
    }
