"""Users' Equinox models, alone or as the pair that `eqx.nn.make_with_state` returns."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from flax import traverse_util

from ed_jax.core.numerics import PyTree
from ed_jax.models.adapters.base import Adapter, Variables, nested, parameters, shapes_of, switches


def _with_state(model: Any) -> tuple[eqx.Module, eqx.nn.State]:
    return model if isinstance(model, tuple) else eqx.nn.make_with_state(lambda: model)()


def _name(path: Any) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((part,), simple=True) for part in path)


def _numbered(state: eqx.nn.State) -> dict[str, Any]:
    return {f"{i:06d}": leaf for i, leaf in enumerate(jax.tree.leaves(state))}


def _variables(model: eqx.Module, state: eqx.nn.State) -> Variables:
    params = jax.tree.leaves_with_path(eqx.filter(model, eqx.is_inexact_array))
    return {
        "params": nested({_name(path): x for path, x in params}),
        "batch_stats": _numbered(state),
    }


class EquinoxAdapter(Adapter):
    """It is called as `model(x)`, or with state as `model(x, state)`, and gets any `key`."""

    def __init__(self, model: Any, build: Callable[..., Any], example: Any) -> None:
        model, state = _with_state(model)
        self._build, self.momenta = build, {}
        self.shapes = shapes_of(_variables(model, state))
        self._state: Any = jax.tree.structure(state)
        params, self._static = eqx.partition(model, eqx.is_inexact_array)
        self._params = shapes_of(params)

    def init(self, key: jax.Array, inputs: Any) -> Variables:
        return _variables(*_with_state(self._build(key)))

    def _combine(self, variables: Variables, training: bool) -> tuple[eqx.Module, eqx.nn.State]:
        arrays = traverse_util.flatten_dict(variables["params"])
        params = jax.tree.map_with_path(lambda path, _: arrays[_name(path)], self._params)
        model = eqx.nn.inference_mode(eqx.combine(params, self._static), not training)
        return model, self._state.unflatten(jax.tree.leaves(variables["batch_stats"]))

    def module(self, variables: Variables) -> Any:
        model, state = self._combine(variables, training=False)
        return (model, state) if self._state.num_leaves else model

    def _call(
        self, variables: Variables, inputs: PyTree, key: jax.Array, method: str, training: bool
    ) -> tuple[Any, PyTree]:
        model, state = self._combine(variables, training)
        f = getattr(model, method)
        names = parameters(f)
        options: dict[str, Any] = {"key": key} if "key" in names else {}
        options |= switches(names, training)
        if not self._state.num_leaves or method == "embed":
            return f(inputs, **options), variables["batch_stats"]
        outputs, state = f(inputs, state, **options)
        return outputs, _numbered(state)

    def apply(self, variables: Variables, inputs: PyTree, method: str = "__call__") -> Any:
        return self._call(variables, inputs, jax.random.key(0), method, training=False)[0]

    def apply_training(
        self, variables: Variables, inputs: PyTree, key: jax.Array, method: str = "__call__"
    ) -> tuple[Any, PyTree]:
        return self._call(variables, inputs, key, method, training=True)
