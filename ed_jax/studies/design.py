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
    """A value relative to the base run's, so that a study suits any base."""

    factor: float


@dataclasses.dataclass(frozen=True)
class Variant:
    """One row of a study's table.

    Attributes:
      overrides: dotted keys that differ from the base run.
      choose: values for each key. The combination with the best validation score is used.
      pool: in a correlation study, the models that it is compared with.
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
    """The config of a study. Its first variant is the baseline that others are compared with.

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
    rows = [*variants, *(Variant(describe(point), point) for point in combinations(grid) if grid)]
    if not isinstance(base, str):
        base, overrides = "", flatten(override(base, overrides or {}))
    design = {"variants": tuple(rows), "overrides": tuple((overrides or {}).items())}
    repeats = {"seeds": tuple(seeds), "tuning_seeds": tuple(tuning_seeds)}
    return locked(
        design | repeats | dict(name="study", base=base, metrics=tuple(metrics), curve=curve)
    )


def combinations(values: Mapping[str, Sequence[Any]] | None) -> list[dict[str, Any]]:
    """Every point of a grid."""
    values = values or {}
    return [dict(zip(values, point, strict=True)) for point in itertools.product(*values.values())]


def describe(values: Overrides) -> str:
    """As `key=value, key=value`."""
    return ", ".join(
        f"{k}={v:g}" if isinstance(v, float) else f"{k}={v}" for k, v in values.items()
    )


@dataclasses.dataclass(frozen=True)
class Study:
    """A checked study, with its base run loaded."""

    name: str
    base: Config
    variants: tuple[Variant, ...]
    seeds: tuple[int, ...]
    tuning_seeds: tuple[int, ...]
    metrics: tuple[str, ...]
    curve: str
    asked: tuple[str, ...] = ()  # The keys in which it overrides its base.

    def candidates(self, variant: Variant) -> list[dict[str, Any]]:
        """The settings to choose among: a single empty one if there is no choice."""
        return [self._absolute(point) for point in combinations(variant.choose)]

    def run_config(self, variant: Variant, choice: Overrides, seed: int) -> Config:
        """The config of one run."""
        return override(self.base, {**self._absolute(variant.overrides), **choice, "seed": seed})

    def _absolute(self, values: Overrides) -> dict[str, Any]:
        base = flatten(self.base)
        return {
            key: value.factor * base[key] if isinstance(value, Times) and key in base else value
            for key, value in values.items()
        }


def build_study(config: Config, overrides: Overrides | None = None) -> Study:
    """Applies overrides: `base`, `seeds` and `tuning_seeds` to the study, others to its base."""
    if "variants" not in config:
        raise InputError("That config is a single run; a study comes from study_config().")
    to_base = dict(overrides or {})
    config = override(config, {key: to_base.pop(key) for key in _STUDY_KEYS if key in to_base})
    variants = config.variants
    if not variants or len({variant.name for variant in variants}) < len(variants):
        raise InputError("A study needs variants or a grid, and no two rows may share a name.")
    for name in ("seeds", "tuning_seeds"):
        if not config[name] or len(set(config[name])) < len(config[name]):
            raise InputError(f"{name} must be distinct, and at least one; got {config[name]}.")
        for seed in config[name]:
            check_integer(f"Each of {name}", seed, 0)
    for key in to_base:
        if key == "seed" or all(key in v.overrides or key in v.choose for v in variants):
            raise InputError(
                f"The study sets {key} in every run, so overriding it would do nothing. "
                "Use --config.seeds for seeds; for other keys, edit a copy of the study."
            )
    own = dict(config.overrides)
    base = load_config(config.base) if config.base else defaults_of(schema_of(own))
    base = override(override(base, own), to_base)
    if config.curve and config.curve not in flatten(base):
        raise InputError(f"The study's curve is {config.curve}, which is no config key.")
    for variant in variants:
        if not all(isinstance(v, list | tuple) and v for v in variant.choose.values()):
            raise InputError(f"Variant {variant.name!r} needs a list of values for each choice.")
        if variant.baseline and variant.baseline not in [other.name for other in variants]:
            raise InputError(f"Variant {variant.name!r} has a baseline that is no row's name.")
    seeds, shown = (config.seeds, config.tuning_seeds), (config.metrics, config.curve)
    return Study(config.name, base, variants, *seeds, *shown, (*own, *to_base))
