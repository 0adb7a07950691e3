"""Users' NNX models. Their random streams are drawn anew from each step's key."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, traverse_util

from ed_jax.core.numerics import PyTree
from ed_jax.models.adapters.base import (
    Adapter,
    Variables,
    mode_switches,
    nest_by_path,
    parameters_of,
    shapes_of,
)
from ed_jax.models.frozen import Frozen


def _flatten(state: nnx.State) -> dict[tuple[Any, ...], Any]:
    return traverse_util.flatten_dict(nnx.to_pure_dict(state))


def _variables(model: nnx.Module) -> Variables:
    """Returns the parameters, and as `batch_stats` all other state that lasts between steps."""
    params = nnx.state(model, nnx.Param)
    other_state = nnx.state(model, nnx.Not((nnx.Param, nnx.RngState, nnx.Intermediate)))
    return {
        "params": nest_by_path(_flatten(params)),
        "batch_stats": nest_by_path(_flatten(other_state)),
    }


@functools.cache
def _frozen_class(batch_norm: Any) -> type:
    """Derives a BatchNorm that uses its stored statistics, even if its caller asks otherwise."""

    class FrozenBatchNorm(batch_norm):
        def __call__(self, x: jax.Array, use_running_average: Any = None, **options: Any) -> Any:
            return super().__call__(x, use_running_average=True, **options)

    return FrozenBatchNorm


class NNXAdapter(Adapter):
    """Adapts an NNX model.

    Its mode is switched by `train()` and `eval()`, and by an argument such as `train`.
    """

    def __init__(self, model: nnx.Module, build: Callable[..., Any], example: Any) -> None:
        self._build = build
        self.shapes = shapes_of(_variables(model))
        self._graph, state = nnx.split(model)
        self._state_shapes = shapes_of(state)
        self.momenta = {
            tuple(map(str, path)): layer.momentum
            for path, layer in nnx.iter_graph(model)
            if isinstance(layer, nnx.BatchNorm)
        }

    def init(self, key: jax.Array, inputs: Any) -> Variables:
        return _variables(self._build(key))

    def _merge(self, variables: Variables, key: jax.Array) -> nnx.Module:
        """Rebuilds the model from the variables, with random streams that start from `key`."""
        arrays = traverse_util.flatten_dict(variables["params"])
        arrays |= traverse_util.flatten_dict(variables["batch_stats"])
        values = {}
        for i, (path, leaf) in enumerate(_flatten(self._state_shapes).items()):
            stored_path = tuple(map(str, path))
            if stored_path in arrays:
                values[path] = arrays[stored_path]
            elif jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                values[path] = jax.random.split(jax.random.fold_in(key, i), leaf.shape)
            else:  # It is a random stream's counter, or an intermediate value.
                values[path] = jnp.zeros(leaf.shape, leaf.dtype)
        state = jax.tree.map(lambda x: x, self._state_shapes)  # A copy, to be filled in place.
        nnx.replace_by_pure_dict(state, traverse_util.unflatten_dict(values))
        return nnx.merge(self._graph, state)

    def module(self, variables: Variables) -> nnx.Module:
        model = self._merge(variables, jax.random.key(0))
        model.eval()
        return model

    def apply(self, variables: Variables, inputs: PyTree, method: str = "__call__") -> Any:
        model = self.module(variables)
        return _call(getattr(model, method), inputs, training=False, key=jax.random.key(0))

    def apply_training(
        self, variables: Variables, inputs: PyTree, key: jax.Array, method: str, frozen: Frozen
    ) -> tuple[Any, PyTree]:
        state_key, argument_key = jax.random.split(key)
        model = self._merge(variables, state_key)
        model.train()
        model.set_attributes(nnx.BatchNorm, momentum=0.0, raise_if_not_found=False)
        for path, layer in nnx.iter_graph(model):
            if isinstance(layer, nnx.BatchNorm) and path in frozen:
                object.__setattr__(layer, "__class__", _frozen_class(type(layer)))
        outputs = _call(getattr(model, method), inputs, training=True, key=argument_key)
        return outputs, _variables(model)["batch_stats"]


def _call(method: Callable[..., Any], inputs: PyTree, training: bool, key: jax.Array) -> Any:
    """Calls a model's method, and passes it the mode and `rngs` if it has such arguments."""
    parameters = parameters_of(method)
    keywords = mode_switches(parameters, training)
    if "rngs" in parameters:
        keywords["rngs"] = nnx.Rngs(key)
    return method(inputs, **keywords)
