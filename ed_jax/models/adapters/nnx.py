"""Users' NNX models. Their random streams are drawn anew from each step's key."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, traverse_util

from ed_jax.core.numerics import PyTree
from ed_jax.models.adapters.base import Adapter, Variables, nested, parameters, shapes_of, switches


def _variables(model: nnx.Module) -> Variables:
    params = nnx.state(model, nnx.Param)
    rest = nnx.state(model, nnx.Not((nnx.Param, nnx.RngState, nnx.Intermediate)))
    return {
        name: nested(traverse_util.flatten_dict(nnx.to_pure_dict(state)))
        for name, state in (("params", params), ("batch_stats", rest))
    }


class NNXAdapter(Adapter):
    """The mode is switched by `train()` and `eval()`, and by an argument such as `train`."""

    def __init__(self, model: nnx.Module, build: Callable[..., Any], example: Any) -> None:
        self._build, self.shapes = build, shapes_of(_variables(model))
        self._graph, state = nnx.split(model)
        self._state = shapes_of(state)
        self.momenta = {
            tuple(map(str, path)): layer.momentum
            for path, layer in nnx.iter_graph(model)
            if isinstance(layer, nnx.BatchNorm)
        }

    def init(self, key: jax.Array, inputs: Any) -> Variables:
        return _variables(self._build(key))

    def _merge(self, variables: Variables, key: jax.Array) -> nnx.Module:
        arrays = traverse_util.flatten_dict(variables["params"])
        arrays |= traverse_util.flatten_dict(variables["batch_stats"])
        values = {}
        for i, (path, like) in enumerate(
            traverse_util.flatten_dict(nnx.to_pure_dict(self._state)).items()
        ):
            if (name := tuple(map(str, path))) in arrays:
                values[path] = arrays[name]
            elif jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
                values[path] = jax.random.split(jax.random.fold_in(key, i), like.shape)
            else:
                values[path] = jnp.zeros(like.shape, like.dtype)
        state = jax.tree.map(lambda x: x, self._state)
        nnx.replace_by_pure_dict(state, traverse_util.unflatten_dict(values))
        return nnx.merge(self._graph, state)

    def module(self, variables: Variables) -> nnx.Module:
        model = self._merge(variables, jax.random.key(0))
        model.eval()
        return model

    def apply(self, variables: Variables, inputs: PyTree, method: str = "__call__") -> Any:
        return _call(getattr(self.module(variables), method), inputs, False, jax.random.key(0))

    def apply_training(
        self, variables: Variables, inputs: PyTree, key: jax.Array, method: str = "__call__"
    ) -> tuple[Any, PyTree]:
        own_key, argument_key = jax.random.split(key)
        model = self._merge(variables, own_key)
        model.train()
        model.set_attributes(nnx.BatchNorm, momentum=0.0, raise_if_not_found=False)
        outputs = _call(getattr(model, method), inputs, True, argument_key)
        return outputs, _variables(model)["batch_stats"]


def _call(f: Callable[..., Any], inputs: PyTree, training: bool, key: jax.Array) -> Any:
    names = parameters(f)
    rngs = {"rngs": nnx.Rngs(key)} if "rngs" in names else {}
    return f(inputs, **switches(names, training), **rngs)
