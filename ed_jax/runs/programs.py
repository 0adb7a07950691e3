"""Fingerprints of what a user's model, penalties and optimiser compute.

Another version of a library may trace the same code differently, so they are compared only within
one environment, and never name a folder.
"""

import functools
import hashlib
import importlib.metadata
import pathlib
import platform
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

import ed_jax

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "pillow")


@functools.cache
def versions() -> dict[str, str]:
    """Those of Python, and of the libraries that shape a result."""
    own = {"ed_jax": ed_jax.__version__, "python": platform.python_version()}
    return own | {name: importlib.metadata.version(name) for name in _PACKAGES}


def digest(*parts: Any) -> str:
    """A short hash of values that print the same in every process."""
    return hashlib.sha256(re.sub(r"0x[0-9a-f]+", "", repr(parts)).encode()).hexdigest()[:16]


def of(f: Callable[..., Any], *arguments: Any) -> str:
    """The fingerprint of the operations in `f`, and of the arrays that it closes over."""
    program = jax.make_jaxpr(f)(*arguments)
    arrays = (x for x in program.consts if not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key))
    return digest(str(program), [hashlib.sha256(np.asarray(x).tobytes()).digest() for x in arrays])


@functools.cache
def _own_source() -> str:
    return digest(
        [f.read_bytes() for f in sorted(pathlib.Path(ed_jax.__file__).parent.rglob("*.py"))]
    )


def in_this_environment(programs: Mapping[str, str]) -> dict[str, str]:
    """The fingerprints as they are stored."""
    optional = [package.version for package in importlib.metadata.distributions(name="equinox")]
    modes = jax.default_backend(), jax.default_matmul_precision.value, jax.enable_x64.value
    return {**programs, "environment": digest(versions(), optional, modes, _own_source())}


def changed(stored: Mapping[str, str], given: Mapping[str, str]) -> list[str]:
    """The names of the programs that are known to differ."""
    if stored.get("environment") != given.get("environment"):
        return []
    return [name for name in given if stored.get(name, given[name]) != given[name]]
