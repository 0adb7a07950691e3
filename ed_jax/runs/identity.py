"""When two runs are the same experiment."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from ed_jax.config._key import declared
from ed_jax.config._overrides import flatten, schema_of
from ed_jax.config._settings import ARCHITECTURE_KEYS


def identity(settings: Mapping[str, Any], fingerprint: Mapping[str, str]) -> dict[str, Any]:
    """The keys that define an experiment, with a missing one at its default.

    Data and weights are identified by their content, so they can move, but not change.
    """
    schema = schema_of(settings)
    keys, complete = declared(schema), flatten(schema()) | dict(settings)
    complete |= schema.without_effect(complete)
    if complete.get("model.pretrained"):
        complete |= {key: keys[key].default for key in ARCHITECTURE_KEYS}
    defining = {k: v for k, v in complete.items() if not (k in keys and keys[k].operational)}
    return defining | {
        name if name.startswith("the ") else f"the {name} data": digest
        for name, digest in fingerprint.items()
    }


def short_hash(defining: Mapping[str, Any]) -> str:
    """Names an identity. Defaults are left out, so that a new key renames no run."""
    defaults = flatten(schema_of(defining)())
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
