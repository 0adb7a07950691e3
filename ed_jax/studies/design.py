"""Describes a study, and works out the config of each of its runs."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from ed_jax.config.load import (
    Config,
    defaults_of,
    flatten,
    load_config,
    locked,
    override,
    schema_of,
)
from ed_jax.core.errors import InputError, check_integer

Overrides = Mapping[str, Any]
# The keys of a study that a command line can set. All other overrides go to its base run.
_STUDY_KEYS = ("base", "seeds", "tuning_seeds")


@dataclasses.dataclass(frozen=True)
class Times:
    """A multiple of the base config's value, such as `Times(2)` for twice its learning rate."""

    factor: float


@dataclasses.dataclass(frozen=True)
class Variant:
    """One method of a study: its name, its settings, and the values that it chooses among.

    Attributes:
      name: the row's name, which no other row may have.
      overrides: dotted keys that differ from the base run.
      choose: values for each key. The combination with the best validation score is used.
      pool: in a correlation study, the name of the group of models that it is compared with.
      baseline: the name of the row that it is compared with, if not the first.
    """

    name: str
    overrides: Overrides = dataclasses.field(default_factory=dict)
    choose: Mapping[str, Sequence[Any]] = dataclasses.field(default_factory=dict)
    pool: str = ""
    baseline: str = ""


def study_config(
    base: str | Config,
    *,
    variants: Sequence[Variant] = (),
    grid: Mapping[str, Sequence[Any]] | None = None,
    overrides: Overrides | None = None,
    seeds: Sequence[int] = (0, 1, 2),
    tuning_seeds: Sequence[int] = (0,),
    metrics: Sequence[str] = ("test_accuracy",),
    curve: str = "",
) -> Config:
    """Builds the config of a study. Its first variant is the baseline for the others.

    Args:
      base: the base run's config, or its name or path.
      variants: the rows.
      grid: values for each key; every combination becomes a further row.
      overrides: dotted keys to change in the base run.
      seeds: each row is run with each of them.
      tuning_seeds: a row's choice is made on the mean validation score over these.
      metrics: the keys of `results.json` to compare.
      curve: a numeric config key to plot the metrics against, on a log scale.
    """
    rows = list(variants)
    if grid:
        rows += [Variant(describe(point), point) for point in combinations(grid)]
    overrides = overrides or {}
    if not isinstance(base, str):  # A config has no name to load, so the study holds all its keys.
        overrides = flatten(override(base, overrides))
        base = ""
    return locked(
        dict(
            variants=tuple(rows),
            overrides=tuple(overrides.items()),
            seeds=tuple(seeds),
            tuning_seeds=tuple(tuning_seeds),
            name="study",
            base=base,
            metrics=tuple(metrics),
            curve=curve,
        )
    )


def combinations(values: Mapping[str, Sequence[Any]] | None) -> list[dict[str, Any]]:
    """Lists every point of a grid. A grid without keys has one empty point."""
    values = values or {}
    return [dict(zip(values, point, strict=True)) for point in itertools.product(*values.values())]


def describe(values: Overrides) -> str:
    """Writes some settings as `key=value, key=value`."""
    return ", ".join(f"{key}={describe_value(value)}" for key, value in values.items())


def describe_value(value: Any) -> str:
    """Writes a setting's value, and a float without trailing zeros."""
    return f"{value:g}" if isinstance(value, float) else str(value)


@dataclasses.dataclass(frozen=True)
class Study:
    """A checked study, with its base run loaded. `study_config` describes its fields."""

    name: str
    base: Config
    variants: tuple[Variant, ...]
    seeds: tuple[int, ...]
    tuning_seeds: tuple[int, ...]
    metrics: tuple[str, ...]
    curve: str
    asked: tuple[str, ...] = ()  # The keys in which it overrides its base.

    def candidates(self, variant: Variant) -> list[dict[str, Any]]:
        """Lists the settings to choose among, or a single empty one if there is no choice."""
        return [self._absolute(point) for point in combinations(variant.choose)]

    def run_config(self, variant: Variant, choice: Overrides, seed: int) -> Config:
        """Builds the config of one run."""
        return override(self.base, {**self._absolute(variant.overrides), **choice, "seed": seed})

    def _absolute(self, values: Overrides) -> dict[str, Any]:
        """Replaces each `Times` by that multiple of the base run's value."""
        base = flatten(self.base)
        return {
            key: value.factor * base[key] if isinstance(value, Times) and key in base else value
            for key, value in values.items()
        }


def build_study(config: Config, overrides: Overrides | None = None) -> Study:
    """Applies overrides: `base`, `seeds` and `tuning_seeds` to the study, others to its base."""
    if "variants" not in config:
        raise InputError("That config is a single run; a study comes from study_config().")
    given = dict(overrides or {})
    config = override(config, {key: given[key] for key in _STUDY_KEYS if key in given})
    base_overrides = {key: value for key, value in given.items() if key not in _STUDY_KEYS}
    variants = config.variants
    names = [variant.name for variant in variants]
    if not names or len(set(names)) < len(names):
        raise InputError("A study needs variants or a grid, and no two rows may share a name.")
    _check_seeds("seeds", config.seeds)
    _check_seeds("tuning_seeds", config.tuning_seeds)
    for key in base_overrides:
        _check_override_has_effect(key, variants)

    study_overrides = dict(config.overrides)
    base = load_config(config.base) if config.base else defaults_of(schema_of(study_overrides))
    base = override(override(base, study_overrides), base_overrides)
    if config.curve and config.curve not in flatten(base):
        raise InputError(f"The study's curve is {config.curve}, which is no config key.")
    for variant in variants:
        _check_variant(variant, names)
    return Study(
        name=config.name,
        base=base,
        variants=variants,
        seeds=config.seeds,
        tuning_seeds=config.tuning_seeds,
        metrics=config.metrics,
        curve=config.curve,
        asked=(*study_overrides, *base_overrides),
    )


def _check_seeds(name: str, seeds: Sequence[int]) -> None:
    if not seeds or len(set(seeds)) < len(seeds):
        raise InputError(f"{name} must be distinct, and at least one; got {seeds}.")
    for seed in seeds:
        check_integer(f"Each of {name}", seed, 0)


def _check_override_has_effect(key: str, variants: Sequence[Variant]) -> None:
    set_by_all = all(key in variant.overrides or key in variant.choose for variant in variants)
    if key == "seed" or set_by_all:
        raise InputError(
            f"The study sets {key} in every run, so overriding it would do nothing. "
            "Use --config.seeds for seeds; for other keys, edit a copy of the study."
        )


def _check_variant(variant: Variant, row_names: Sequence[str]) -> None:
    for values in variant.choose.values():
        if not isinstance(values, list | tuple) or not values:
            raise InputError(f"Variant {variant.name!r} needs a list of values for each choice.")
    if variant.baseline and variant.baseline not in row_names:
        raise InputError(f"Variant {variant.name!r} has a baseline that is no row's name.")
