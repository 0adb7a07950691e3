"""Turns the sections `ed` and `measure` into an `EDConfig`, and imports the code that they name."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ed_jax.config.keys import Settings
from ed_jax.config.load import fields_of, flatten
from ed_jax.core.config import PARTS, EDConfig
from ed_jax.core.errors import InputError, check_returned, explaining
from ed_jax.core.pairs import nearest_pairs, pairs_across_classes, pairs_within_class

Rule = Callable[[Any, jax.Array, jax.Array, int], jax.Array]  # (inputs, targets, key, num_paths)


def _nearest(inputs: Any, targets: jax.Array, key: jax.Array, num_paths: int) -> jax.Array:
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in jax.tree.leaves(inputs)):
        raise InputError("pairs=nearest needs features or images, as token ids have no distance.")
    return nearest_pairs(inputs, key, num_paths)


CLASS_RULES: dict[str, Rule] = {
    "within_class": lambda inputs, labels, key, count: pairs_within_class(labels, key, count),
    "across_classes": lambda inputs, labels, key, count: pairs_across_classes(labels, key, count),
}
_RULES: dict[str, Rule | None] = {"random": None, **CLASS_RULES, "nearest": _nearest}


def import_function(name: str) -> Any:
    """Imports what `package.module:function` names. The working directory is searched too.

    It is for a config or a flag that the user gives, and never for one from a run folder.
    """
    module, _, attribute = name.partition(":")
    if "" not in sys.path:
        sys.path.append("")
    with explaining(f"Code is named as package.module:function, and importing {name}"):
        return getattr(importlib.import_module(module), attribute)


def named_code(config: Any, section: str) -> dict[str, str]:
    """Returns the keys of a section that name a user's function, with those names."""
    values = flatten(getattr(config, section))
    return {name: values[name] for name in (*PARTS, "pairs") if ":" in values.get(name, "")}


def method_config(config: Any, section: str, *, imports: bool = True) -> EDConfig:
    """Builds the `EDConfig` of the section `ed` or `measure`.

    Without `imports`, defaults stand in for a user's functions, so the result serves only to check.
    """
    values = fields_of(EDConfig, getattr(config, section))
    for part, function_name in named_code(config, section).items():
        if part in PARTS:
            values[part] = import_function(function_name) if imports else getattr(EDConfig, part)
    if values["output"] == "auto":  # A run has resolved it by now, so this is only a check.
        del values["output"]
    try:
        return EDConfig(**values)
    except InputError as error:
        text = str(error).replace("give a function", "give package.module:function")
        raise InputError(f"{section}.{text}") from None


def method_entries(config: Any) -> dict[str, Any]:
    """Returns the entries of a run's results that say how its ED was measured, if it was."""
    if not config.measure.num_paths:
        return {}
    return {
        "ed_settings": fields_of(EDConfig, config.measure),
        "ed_pairs": getattr(config.measure, "pairs", "random"),  # PPO has no such key.
    }


def pairing_rule(config: Settings, section: str, *, imports: bool = True) -> Rule | None:
    """Returns the rule that a section's `pairs` names, or None for random pairs."""
    name = getattr(config, section).pairs
    if ":" in name:
        return _checked_rule(import_function(name)) if imports else None
    if name not in _RULES:
        raise InputError(
            f"{section}.pairs is {name!r}; give package.module:function, or one of: "
            f"{', '.join(_RULES)}."
        )
    if name in CLASS_RULES and config.task != "classification":
        raise InputError(f"{section}.pairs={name} needs one class for each example; unset it.")
    return _RULES[name]


@functools.cache  # So that runs with one rule share their compiled step.
def _checked_rule(rule: Rule) -> Rule:
    def checked(inputs: Any, targets: jax.Array, key: jax.Array, num_paths: int) -> jax.Array:
        pairs = jnp.asarray(rule(inputs, targets, key, num_paths))
        check_returned("pairs", pairs, (num_paths, 2))
        return pairs

    return checked


def count_paths(config: Settings) -> int:
    """Counts the paths in a step: `ed.num_paths`, or else `ed.path_fraction` of the batch."""
    # Rounding first keeps a product such as 28.999999999999996 from losing a path.
    from_fraction = int(round(config.ed.path_fraction * config.train.batch_size, 6))
    return config.ed.num_paths or max(from_fraction, 1)
