"""Finding config files, and overriding their keys."""

import ast
import copy
import dataclasses
import difflib
import pathlib
import runpy
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.training.defaults import default_config, is_ppo

__all__ = ["default_config", "flatten", "load_config", "override"]

# Keys that None switches to a derived value.
_OPTIONAL = ("train.steps", "train.epochs", "ed.num_paths", "eval.batch_size", "data.workers")


def builtin_configs() -> pathlib.Path:
    """The folder of shipped configs: inside the package in a wheel, beside it in a checkout."""
    package = pathlib.Path(__file__).resolve().parents[1]
    installed = package / "configs"
    return installed if installed.is_dir() else package.parent / "configs"


def load_config(name: storage.PathLike, *, folder: str = "") -> ConfigDict:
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


def flatten(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Every leaf, under its dotted key. Lists become tuples."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = tuple(value) if isinstance(value, list) else value
    return flat


def fields_of(kind: Any, section: ConfigDict) -> dict[str, Any]:
    """The keys of a config's section that are also fields of a dataclass."""
    return {f.name: section[f.name] for f in dataclasses.fields(kind) if f.name in section}


def override(config: ConfigDict, values: Mapping[str, Any]) -> ConfigDict:
    """A copy with dotted keys replaced. Text, as from a command line, is read by the key's type.

    Setting `train.epochs` clears `train.steps`, which would otherwise take precedence.

    >>> override(default_config(), {"ed.weight": "3"}).ed.weight
    3.0
    """
    config = copy.deepcopy(config)
    known = flatten(config)
    if values.get("train.epochs") is not None and "train.epochs" in known:
        values = {"train.steps": None, **values}
    for key, value in values.items():
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            page = "rl" if is_ppo(known) else "configs"
            hint = f"Did you mean {close[0]}?" if close else f"docs/{page}.md lists them all."
            raise InputError(f"Unknown config key {key}. {hint}")
        section, _, leaf = key.rpartition(".")
        parent = config[section] if section else config
        optional = key in _OPTIONAL or (key == "train.batch_size" and is_ppo(known))
        parent[leaf] = _convert(key, value, parent.get_type(leaf), optional)
    return config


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
