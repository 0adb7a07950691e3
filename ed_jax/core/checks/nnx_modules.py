"""Lets a function be traced without harm to the NNX modules that it closes over.

An NNX module may change only within the trace that made it. `nnx.RNN` counts its calls, and
`nnx.remat`, `nnx.scan` and `nnx.jit` take a module apart and rebuild it. In any other trace they
fail halfway, and leave the module without its layers.
"""

import contextlib
import gc
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


@contextlib.contextmanager
def nnx_modules_copied(f: Any) -> Iterator[None]:
    """Gives each module that `f` can reach a copy of its contents, and afterwards its own back.

    Enter it inside the new trace, so that the copies belong to that trace.
    """
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:  # Then no module exists.
        yield
        return
    modules = [x for x in _reachable(f) if issubclass(type(x), nnx.Pytree)]
    originals = [dict(vars(module)) for module in modules]
    try:
        for module, copy in zip(modules, nnx.clone(modules), strict=True):
            vars(module).update(vars(copy))
        yield
    finally:
        for module, contents in zip(modules, originals, strict=True):
            vars(module).clear()
            vars(module).update(contents)


def _reachable(start: Any) -> list[Any]:
    objects, waiting = {id(start): start}, [start]
    while waiting:
        for x in _referents(waiting.pop()):
            if gc.is_tracked(x) and id(x) not in objects:  # Numbers and text refer to nothing.
                objects[id(x)] = x
                waiting.append(x)
    return list(objects.values())


def _referents(x: Any) -> list[Any]:
    """The objects that `x` holds. Of a function's globals, only those that its code names."""
    kind = type(x)
    if issubclass(kind, jax.core.Tracer | np.ndarray | types.ModuleType | types.FrameType):
        return []
    if issubclass(kind, type) and _is_library(x.__module__):
        return []
    if kind is not types.FunctionType:
        return gc.get_referents(x)
    held = [x.__closure__, x.__defaults__, x.__kwdefaults__]
    if _is_library(x.__globals__.get("__name__")):
        return held
    names = _names_in(x.__code__)
    named = [x.__globals__[name] for name in names if name in x.__globals__]
    namespaces = [vars(value) for value in named if isinstance(value, types.ModuleType)]
    return held + named + [space[name] for space in namespaces for name in names & space.keys()]


def _names_in(code: types.CodeType) -> set[str]:
    inner = [_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    return set(code.co_names).union(*inner)


def _is_library(module_name: Any) -> bool:
    """Whether a Python module is installed code, whose globals hold no model of the user's."""
    if module_name == "__main__":
        return False
    file = getattr(sys.modules.get(str(module_name)), "__file__", None)
    return module_name in sys.builtin_module_names or str(file).startswith(_LIBRARY_FOLDERS)
