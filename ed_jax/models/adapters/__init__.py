"""One pure interface to the built-in models and to users' own, in Linen, NNX or Equinox."""

import sys
from typing import Any

import flax.linen as nn
import jax

from ed_jax.core.errors import InputError, explaining
from ed_jax.models.adapters.base import Adapter
from ed_jax.models.adapters.linen import BuiltIn, LinenAdapter

__all__ = ["Adapter", "BuiltIn", "adapt"]


def adapt(source: Any, num_outputs: int, example: jax.ShapeDtypeStruct) -> Adapter:
    """From a model, or a `factory(num_outputs, key)` of one, for batches like `example`."""

    def build(key: jax.Array) -> Any:
        return source if _adapter_for(source) else source(num_outputs, key)

    with explaining("model= takes a model or a factory(num_outputs, key), and calling it"):
        model = build(jax.random.key(0))
    if not (adapter := _adapter_for(model)):
        raise InputError(
            f"The model's factory returned a {type(model).__name__}; it must return a Linen, NNX "
            "or Equinox module."
        )
    batch = f"{example.dtype}{list(example.shape)}"
    with explaining(f"Models take a whole batch, and calling this one on {batch}"):
        adapted = adapter(model, build, example)
    module = model[0] if isinstance(model, tuple) else model
    staged = all(callable(getattr(type(module), name, None)) for name in ("embed", "classify"))
    adapted.tokens = staged and example.dtype.kind in "iu"
    adapted.hidden = staged and not adapted.tokens
    return adapted


def _adapter_for(model: Any) -> Any:
    """Imports neither NNX nor Equinox, unless the user has."""
    if isinstance(model, nn.Module):
        return LinenAdapter
    if isinstance(model, getattr(sys.modules.get("flax.nnx"), "Module", ())):
        from ed_jax.models.adapters.nnx import NNXAdapter

        return NNXAdapter
    module = model[0] if isinstance(model, tuple) and len(model) == 2 else model
    if isinstance(module, getattr(sys.modules.get("equinox"), "Module", ())):
        from ed_jax.models.adapters.equinox import EquinoxAdapter

        return EquinoxAdapter
    return None
