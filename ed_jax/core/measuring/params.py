"""Lets `params` be an Equinox module, whose leaves may be functions and flags beside arrays."""

import dataclasses
import sys
from typing import Any

import jax
import numpy as np

from ed_jax.core.errors import InputError


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Static:
    value: Any


def wrap_static(params: Any) -> Any:
    """Hides from JAX each leaf of an Equinox module that is no array, and refuses other objects."""
    module = getattr(sys.modules.get("equinox"), "Module", ())

    def in_module(leaf: Any) -> Any:
        is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
        return leaf if is_array else _Static(leaf)

    def wrap(path: Any, node: Any) -> Any:
        if isinstance(node, module):
            return jax.tree.map(in_module, node)
        try:
            jax.typeof(node)
        except TypeError:
            raise InputError(
                f"params{jax.tree_util.keystr(path)} is a {type(node).__name__}, which JAX cannot "
                "trace. Pass arrays, or an NNX or Equinox module; for a model of another library, "
                "use measure_ed(..., on_host=True)."
            ) from None
        return node

    return jax.tree.map_with_path(wrap, params, is_leaf=lambda node: isinstance(node, module))


def unwrap_static(params: Any) -> Any:
    """Undoes `wrap_static`. Every module in the result is a new object."""
    return jax.tree.map(
        lambda node: node.value if isinstance(node, _Static) else node,
        params,
        is_leaf=lambda node: isinstance(node, _Static),
    )
