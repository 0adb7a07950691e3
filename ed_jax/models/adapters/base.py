"""What the adapters share."""

import abc
import inspect
from collections.abc import Callable, Container
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util

from ed_jax.core.numerics import PyTree

Variables = dict[str, Any]  # `params`, and `batch_stats`, which may be empty.
# The usual names of a switch for training mode, each with its value in that mode.
_SWITCHES = dict.fromkeys(("train", "training", "is_training", "is_train"), True)
_SWITCHES |= dict.fromkeys(("deterministic", "use_running_average", "inference"), False)


class Adapter(abc.ABC):
    """A user's model, as pure functions of nested dicts of arrays.

    Attributes:
      tokens: whether it takes token ids, through the methods `embed` and `classify`.
      hidden: whether it has those methods for other inputs, so that ED's paths lie between them.
      shapes: those of its variables.
      momenta: each BatchNorm layer's, by its path. Other state is replaced at each step.
    """

    tokens: bool
    hidden: bool
    shapes: Variables
    momenta: dict[tuple[str, ...], float]

    @abc.abstractmethod
    def init(self, key: jax.Array, inputs: Any) -> Variables:
        """New variables. It runs the user's factory, and so is never traced."""

    @abc.abstractmethod
    def apply(self, variables: Variables, inputs: PyTree, method: str = "__call__") -> Any:
        """The model in inference mode."""

    @abc.abstractmethod
    def apply_training(
        self, variables: Variables, inputs: PyTree, key: jax.Array, method: str = "__call__"
    ) -> tuple[Any, PyTree]:
        """The outputs in training mode, and the BatchNorm statistics of this batch alone."""

    @abc.abstractmethod
    def module(self, variables: Variables) -> Any:
        """The model as its own library holds it, in inference mode."""

    def update_statistics(self, old: PyTree, batch: PyTree, momentum: float) -> PyTree:
        """The running statistics after a step. The layers' own momenta count, not the config's."""

        def update(path: Any, old: jax.Array, new: jax.Array) -> jax.Array:
            if not jnp.issubdtype(old.dtype, jnp.floating):  # A mean over microbatches is a float.
                return jnp.round(new * 1.0).astype(old.dtype)
            kept = self.momenta.get(tuple(part.key for part in path[:-1]), 0.0)
            return (kept * old + (1 - kept) * new).astype(old.dtype)

        return jax.tree.map_with_path(update, old, batch)


def switches(names: Container[str], training: bool) -> dict[str, Any]:
    """The values of those of `names` that switch the mode."""
    return {name: on == training for name, on in _SWITCHES.items() if name in names}


def parameters(f: Callable[..., Any]) -> Any:
    """Those of a function, by name."""
    return inspect.signature(f).parameters


def nested(arrays: dict[Any, Any]) -> dict[str, Any]:
    """Arrays under paths as a nested dict, with text for keys."""
    return traverse_util.unflatten_dict({tuple(map(str, k)): x for k, x in arrays.items()})


def shapes_of(variables: PyTree) -> PyTree:
    """Their shapes and types, which hold no memory."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), variables)
