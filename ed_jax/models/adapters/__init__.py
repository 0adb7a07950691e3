"""One pure interface to the built-in models and to users' own, in Linen, NNX or Equinox."""

import sys
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

from ed_jax.core.errors import InputError, explaining
from ed_jax.models.adapters.base import Adapter
from ed_jax.models.adapters.linen import BuiltIn, LinenAdapter

__all__ = ["Adapter", "BuiltIn", "adapt"]


def adapt(source: Any, num_outputs: int, example: jax.ShapeDtypeStruct) -> Adapter:
    """Wraps a model, or a `factory(num_outputs, key)` of one, for batches like `example`."""

    def build(key: jax.Array) -> Any:
        return source if _adapter_class_for(source) else source(num_outputs, key)

    with explaining("model= takes a model or a factory(num_outputs, key), and calling it"):
        model = build(jax.random.key(0))
    adapter_class = _adapter_class_for(model)
    if adapter_class is None:
        raise InputError(
            f"The model's factory returned a {type(model).__name__}; it must return a Linen, NNX "
            "or Equinox module."
        )
    batch = f"{example.dtype}{list(example.shape)}"
    with explaining(f"Models take a whole batch, and calling this one on {batch}"):
        adapter = adapter_class(model, build, example)
    has_two_halves = _has_embed_and_classify(model)
    takes_integers = example.dtype.kind in "iu"
    adapter.tokens = has_two_halves and takes_integers
    adapter.hidden = has_two_halves and not takes_integers
    return adapter


def _has_embed_and_classify(model: Any) -> bool:
    module = model[0] if isinstance(model, tuple) else model  # Equinox pairs it with its state.
    return all(callable(getattr(type(module), name, None)) for name in ("embed", "classify"))


def _adapter_class_for(model: Any) -> Callable[..., Adapter] | None:
    """Returns the adapter for the model's library, or None if it is no model."""
    if isinstance(model, nn.Module):
        return LinenAdapter
    if _is_module_of(model, "flax.nnx"):
        from ed_jax.models.adapters.nnx import NNXAdapter

        return NNXAdapter
    module = model[0] if isinstance(model, tuple) and len(model) == 2 else model
    if _is_module_of(module, "equinox"):
        from ed_jax.models.adapters.equinox import EquinoxAdapter

        return EquinoxAdapter
    return None


def _is_module_of(model: Any, library: str) -> bool:
    """Tells whether `model` is a library's `Module`, without importing a library that is unused."""
    module_class = getattr(sys.modules.get(library), "Module", None)
    return module_class is not None and isinstance(model, module_class)
