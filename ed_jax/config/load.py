"""Loads configs, overrides their keys and resolves them. Only this file reads a `ConfigDict`."""

import ast
import copy
import dataclasses
import difflib
import pathlib
import runpy
from collections.abc import Container, Mapping
from typing import Any, TypeAlias, TypeVar

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from ed_jax import storage
from ed_jax.config.keys import Section, Settings, declared
from ed_jax.config.ppo import PPOSettings
from ed_jax.core.errors import InputError

Config: TypeAlias = ConfigDict
Either = TypeVar("Either", bound=Config | Section)


def schema_of(config: Container[str] | Section) -> Any:
    """The class of settings for a config, nested or under dotted keys."""
    if isinstance(config, Section):
        return type(config)
    return PPOSettings if "env" in config or "env.name" in config else Settings


def defaults_of(schema: Any) -> Config:
    """A new config with every key of a class of settings at its default."""
    sections: dict[str, Any] = {}
    for name, key in declared(schema).items():
        section, _, leaf = name.rpartition(".")
        parent = sections.setdefault(section, {}) if section else sections
        parent[leaf] = placeholder(key.kind) if key.default is None else key.default
    return locked(sections)


def locked(values: Mapping[str, Any]) -> Config:
    """A config with these keys, to which no other can be added."""
    return ConfigDict(values).lock()


def default_config() -> Config:
    """A new config with every key at its default. All regularisers are off."""
    return defaults_of(Settings)


def ppo_config() -> Config:
    """A new PPO config, with the usual settings for Procgen's easy mode. ED is off."""
    return defaults_of(PPOSettings)


def completed(config: Any) -> Config:
    """Settings, a config or a dict as a new config, with any key that it lacks at its default."""
    return override(defaults_of(schema_of(config)), flatten(config))


def resolve(config: Any) -> Any:
    """The same as frozen, typed settings."""
    if isinstance(config, Section):
        return config
    return override(schema_of(config)(), flatten(config))


def builtin_configs() -> pathlib.Path:
    """The folder of shipped configs: inside the package in a wheel, beside it in a checkout."""
    package = pathlib.Path(__file__).resolve().parents[1]
    installed = package / "configs"
    return installed if installed.is_dir() else package.parent / "configs"


def load_config(name: storage.PathLike, *, folder: str = "") -> Config:
    """Loads a Python file that defines `get_config()`, by its path or by a shipped one's name.

    Args:
      name: such as `configs/digits_vit.py`, `my_config.py` or `digits_vit`.
      folder: the folder of shipped configs in which to look for a name.
    """
    path, shipped = pathlib.Path(name).expanduser(), builtin_configs() / folder
    if not (path.suffix.lower() == ".py" and path.is_file()):
        by_name = path.parent.as_posix() in (".", folder, f"configs/{folder}".rstrip("/"))
        path = shipped / f"{path.stem}.py"
        if not by_name or not path.is_file():
            names = ", ".join(sorted(file.stem for file in shipped.glob("[!_]*.py")))
            raise InputError(f"There is no config {name}. Give a .py file, or one of: {names}.")
    try:
        config = runpy.run_path(str(path))["get_config"]()
    except InputError:
        raise
    except Exception as error:
        reason = "it has no get_config()" if error.args == ("get_config",) else repr(error)
        raise InputError(f"Cannot load the config {path}: {reason}") from error
    if not isinstance(config, ConfigDict):
        raise InputError(f"get_config() in {path} must return a ConfigDict.")
    if "name" in config:
        config.name = path.stem
    return config


def flatten(config: Any, prefix: str = "") -> dict[str, Any]:
    """Every leaf, under its dotted key. Lists become tuples."""
    flat: dict[str, Any] = {}
    for key, value in (vars(config) if isinstance(config, Section) else config).items():
        if isinstance(value, Section | dict | ConfigDict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = tuple(value) if isinstance(value, list) else value
    return flat


def fields_of(kind: Any, section: Any) -> dict[str, Any]:
    """The keys of a config's section that are also fields of a dataclass."""
    values = flatten(section)
    return {f.name: values[f.name] for f in dataclasses.fields(kind) if f.name in values}


def override(config: Either, values: Mapping[str, Any]) -> Either:
    """A copy with dotted keys replaced. Text, as from a command line, is read by the key's type.

    Setting `train.epochs` clears `train.steps`, which would otherwise take precedence.

    >>> override(default_config(), {"ed.weight": "3"}).ed.weight
    3.0
    """
    frozen = isinstance(config, Section)
    changed: Any = config if frozen else copy.deepcopy(config)
    known, keys = flatten(config), declared(schema_of(changed))
    if values.get("train.epochs") is not None and "train.epochs" in known:
        values = {"train.steps": None, **values}
    for key, value in values.items():
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            hint = f"Did you mean {close[0]}?" if close else "docs/keys.md lists them all."
            raise InputError(f"Unknown config key {key}. {hint}")
        section, _, leaf = key.rpartition(".")
        optional = key in keys and keys[key].default is None
        if frozen:
            own = {leaf: _convert(key, value, keys[key].kind, optional)}
            own = {section: dataclasses.replace(vars(changed)[section], **own)} if section else own
            changed = dataclasses.replace(changed, **own)
        else:
            parent = changed[section] if section else changed
            parent[leaf] = _convert(key, value, parent.get_type(leaf), optional)
    return changed


def _convert(key: str, given: Any, kind: type, optional: bool) -> Any:
    if kind is str:
        return str(given)
    value = given
    if isinstance(value, str):
        try:
            value = ast.literal_eval(value.strip().capitalize())
        except (ValueError, SyntaxError):
            value = given
    if value is None and optional:
        return None
    if kind is tuple:
        items = tuple(value) if isinstance(value, list | tuple) else (value,)
        if all(map(_is_number, items)):
            return items
    elif kind is bool:
        if value in (True, False):
            return bool(value)
    elif _is_number(value) and (kind is float or float(value).is_integer()):
        return kind(value)
    expected = {tuple: "numbers such as (1,2)", bool: "true or false", int: "a whole number"}
    raise InputError(f"{key} takes {expected.get(kind, 'a number')}, not {given!r}.")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
