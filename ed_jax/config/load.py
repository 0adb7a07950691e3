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
from ed_jax.config.keys import Settings, declared
from ed_jax.config.ppo import PPOSettings
from ed_jax.config.schema import Section, is_number
from ed_jax.core.errors import InputError

Config: TypeAlias = ConfigDict
ConfigOrSettings = TypeVar("ConfigOrSettings", bound=Config | Section)


def schema_of(config: Container[str] | Section) -> Any:
    """Returns the class of settings that a config belongs to. Its keys may be nested or dotted."""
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
    """Turns settings, a config or a dict into a new config, with missing keys at their defaults."""
    return override(defaults_of(schema_of(config)), flatten(config))


def resolve(config: Any) -> Any:
    """Turns a config or a dict into frozen, typed settings, with missing keys at their defaults."""
    if isinstance(config, Section):
        return config
    return override(schema_of(config)(), flatten(config))


def builtin_configs() -> pathlib.Path:
    """The folder of shipped configs: inside the package in a wheel, beside it in a checkout."""
    package = pathlib.Path(__file__).resolve().parents[1]
    installed = package / "configs"
    return installed if installed.is_dir() else package.parent / "configs"


def load_config(name: storage.PathLike, *, folder: str = "") -> Config:
    """Loads a config by a name that `ed-jax configs` lists, or from the path of a Python file.

    Args:
      name: such as `configs/digits_vit.py`, `my_config.py` or `digits_vit`.
      folder: the folder of shipped configs in which to look for a name.
    """
    path = _find_config(name, folder)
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


def _find_config(name: storage.PathLike, folder: str) -> pathlib.Path:
    """Returns the user's file if it exists, or else the shipped config of that name."""
    path = pathlib.Path(name).expanduser()
    if path.suffix.lower() == ".py" and path.is_file():
        return path
    shipped_folder = builtin_configs() / folder
    shipped = shipped_folder / f"{path.stem}.py"
    may_be_shipped = path.parent.as_posix() in (".", folder, f"configs/{folder}".rstrip("/"))
    if may_be_shipped and shipped.is_file():
        return shipped
    names = ", ".join(sorted(file.stem for file in shipped_folder.glob("[!_]*.py")))
    raise InputError(f"There is no config {name}. Give a .py file, or one of: {names}.")


def flatten(config: Any, prefix: str = "") -> dict[str, Any]:
    """Returns every leaf of a config under its dotted key. Lists become tuples."""
    flat: dict[str, Any] = {}
    children = vars(config) if isinstance(config, Section) else config
    for key, value in children.items():
        if isinstance(value, Section | dict | ConfigDict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = tuple(value) if isinstance(value, list) else value
    return flat


def fields_of(kind: Any, section: Any) -> dict[str, Any]:
    """Returns the values of a section's keys that are also fields of the dataclass `kind`."""
    values = flatten(section)
    return {f.name: values[f.name] for f in dataclasses.fields(kind) if f.name in values}


def override(config: ConfigOrSettings, values: Mapping[str, Any]) -> ConfigOrSettings:
    """Returns a copy of a config with the values of some dotted keys replaced.

    Text, as from a command line, is read by the key's type.
    Setting `train.epochs` clears `train.steps`, which would otherwise take precedence.

    >>> override(default_config(), {"ed.weight": "3"}).ed.weight
    3.0
    """
    known_keys = flatten(config)
    declarations = declared(schema_of(config))
    if values.get("train.epochs") is not None and "train.epochs" in known_keys:
        values = {"train.steps": None, **values}
    changed = config if isinstance(config, Section) else copy.deepcopy(config)
    for key, value in values.items():
        if key not in known_keys:
            close = difflib.get_close_matches(key, known_keys, n=1)
            hint = f"Did you mean {close[0]}?" if close else "docs/keys.md lists them all."
            raise InputError(f"Unknown config key {key}. {hint}")
        optional = key in declarations and declarations[key].default is None
        if isinstance(changed, Section):
            changed = _replaced(
                changed, key, _convert(key, value, declarations[key].kind, optional)
            )
        else:
            section, _, leaf = key.rpartition(".")
            parent = changed[section] if section else changed
            parent[leaf] = _convert(key, value, parent.get_type(leaf), optional)
    return changed


def _replaced(settings: Any, key: str, value: Any) -> Any:
    """Returns a copy of frozen settings in which one dotted key has a new value."""
    name, _, rest = key.partition(".")
    if rest:
        value = _replaced(getattr(settings, name), rest, value)
    return dataclasses.replace(settings, **{name: value})


def _convert(key: str, given: Any, kind: type, optional: bool) -> Any:
    """Converts a value to its key's type, or refuses it. An `optional` key also takes None."""
    if kind is str:
        return None if given is None and optional else str(given)
    value = _parse(given) if isinstance(given, str) else given
    if value is None and optional:
        return None
    if kind is tuple:
        items = tuple(value) if isinstance(value, list | tuple) else (value,)
        if all(map(is_number, items)):
            return items
    elif kind is bool:
        if value in (True, False):
            return bool(value)
    elif is_number(value) and (kind is float or float(value).is_integer()):
        return kind(value)
    expected = {tuple: "numbers such as (1,2)", bool: "true or false", int: "a whole number"}
    raise InputError(f"{key} takes {expected.get(kind, 'a number')}, not {given!r}.")


def _parse(text: str) -> Any:
    """Reads a Python literal in any case, such as `true`. Other text is returned as it is."""
    try:
        return ast.literal_eval(text.strip().capitalize())
    except (ValueError, SyntaxError):
        return text
