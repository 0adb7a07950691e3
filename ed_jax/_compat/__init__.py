"""Keeps every released import path working, by the table in `table.py`.

The other files here wrap the functions whose arguments have changed. Nothing else imports them.
"""

import functools
import importlib
import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

from ed_jax._compat.table import MOVED

_PREFIX = "ed_jax."
_PACKAGES = {path.rpartition(".")[0] for path in MOVED}


def _load(path: str) -> ModuleType:
    return importlib.import_module(_PREFIX + path)


def _names(path: str) -> dict[str, Any]:
    names: dict[str, Any] = {}
    for entry in reversed(MOVED[path]):
        old, _, new = entry.rpartition("=")
        module, _, name = new.partition(":")
        found = {old: getattr(_load(module), name)} if old else vars(_load(module))
        names |= {name: value for name, value in found.items() if not name.startswith("_")}
    return names


def _missing(path: str, name: str) -> Any:
    """The `__getattr__` of a module that is still there, but has lost names or submodules."""
    if f"{path}.{name}" in MOVED:
        return _load(f"{path}.{name}")
    if path in MOVED and not name.startswith("_") and name in (names := _names(path)):
        return names[name]
    raise AttributeError(f"module {_PREFIX + path!r} has no attribute {name!r}")


class _Extended(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _extend(module)


def _extend(module: ModuleType) -> None:
    vars(module)["__getattr__"] = functools.partial(_missing, module.__name__.removeprefix(_PREFIX))


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname: str, path: Any, target: Any = None) -> Any:
        own = fullname.removeprefix(_PREFIX)
        if own == fullname or not (own in MOVED or own in _PACKAGES):
            return None
        spec = importlib.machinery.PathFinder.find_spec(fullname, path)
        if spec is None or spec.origin is None:
            return importlib.machinery.ModuleSpec(fullname, self)
        spec.loader = _Extended(fullname, spec.origin)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        path = module.__name__.removeprefix(_PREFIX)
        if isinstance(now := MOVED[path], str):
            sys.modules[module.__name__] = _load(now)
        else:
            vars(module).update(_names(path))


def install() -> None:
    """Called once, when `ed_jax` has imported its core."""
    sys.meta_path.insert(0, _Finder())
    _extend(_load("core"))
