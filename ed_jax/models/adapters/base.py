"""The interface through which the trainer runs a user's model, and the adapters' helpers."""

import abc
import inspect
from collections.abc import Callable, Container, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util

from ed_jax.core.numerics import PyTree
from ed_jax.models.frozen import Frozen

Variables = dict[str, Any]  # `params`, and `batch_stats`, which may be empty.
# The usual names of a switch for training mode, each with its value in that mode.
_MODE_SWITCHES = {
    "train": True,
    "training": True,
    "is_training": True,
    "is_train": True,
    "deterministic": False,
    "use_running_average": False,
    "inference": False,
}


class Adapter(abc.ABC):
    """A user's model, as pure functions of nested dicts of arrays.

    Attributes:
      tokens: whether it takes token ids, through the methods `embed` and `classify`.
      hidden: whether it has those methods for other inputs, so that ED's paths lie between them.
      shapes: the shapes and types of its variables.
      momenta: the momentum of each BatchNorm layer, by the layer's path. Other state is replaced
        at each step.
    """

    tokens: bool
    hidden: bool
    shapes: Variables
    momenta: dict[tuple[str, ...], float]

    @abc.abstractmethod
    def init(self, key: jax.Array, inputs: Any) -> Variables:
        """Returns new variables. It runs the user's factory, and so is never traced."""

    @abc.abstractmethod
    def apply(self, variables: Variables, inputs: PyTree, method: str = "__call__") -> Any:
        """Runs the model in inference mode."""

    @abc.abstractmethod
    def apply_training(
        self, variables: Variables, inputs: PyTree, key: jax.Array, method: str, frozen: Frozen
    ) -> tuple[Any, PyTree]:
        """Returns the outputs in training mode, and the BatchNorm statistics of this batch only.

        A BatchNorm that is `frozen` normalises by its stored statistics, and returns those.
        """

    def frozen_statistics(self, frozen: Frozen) -> Container[Any]:
        """Returns the paths in `batch_stats` that belong to the `frozen` layers."""
        return frozen

    @abc.abstractmethod
    def module(self, variables: Variables) -> Any:
        """Returns the model as its own library holds it, in inference mode."""

    def update_statistics(self, old: PyTree, batch: PyTree, momentum: float) -> PyTree:
        """Returns the running statistics after a step.

        Each layer's own momentum is used, and not `momentum`, which is the config's.
        """

        def update(path: Any, running: jax.Array, new: jax.Array) -> jax.Array:
            if not jnp.issubdtype(running.dtype, jnp.floating):
                # The state is an integer, but its mean over microbatches is a float.
                return jnp.round(new * 1.0).astype(running.dtype)
            layer_path = tuple(part.key for part in path[:-1])
            layer_momentum = self.momenta.get(layer_path, 0.0)
            average = layer_momentum * running + (1 - layer_momentum) * new
            return average.astype(running.dtype)

        return jax.tree.map_with_path(update, old, batch)


def mode_switches(names: Container[str], training: bool) -> dict[str, Any]:
    """Picks the `names` that switch a model's mode, and gives each its value for `training`."""
    return {
        name: value_in_training == training
        for name, value_in_training in _MODE_SWITCHES.items()
        if name in names
    }


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Returns the parameters in a function's signature, by name."""
    return inspect.signature(function).parameters


def nest_by_path(arrays: dict[Any, Any]) -> dict[str, Any]:
    """Turns a dict from paths to arrays into nested dicts, whose keys are strings."""
    by_path = {tuple(map(str, path)): array for path, array in arrays.items()}
    return traverse_util.unflatten_dict(by_path)


def shapes_of(variables: PyTree) -> PyTree:
    """Replaces each array by its shape and type, which hold no memory."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), variables)
