"""Users' Equinox models, alone or as the pair that `eqx.nn.make_with_state` returns."""

from collections.abc import Callable, Container
from typing import Any

import equinox as eqx
import jax
from flax import traverse_util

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


def _with_state(model: Any) -> tuple[eqx.Module, eqx.nn.State]:
    """Returns the model and its state, which is empty if the model has none."""
    return model if isinstance(model, tuple) else eqx.nn.make_with_state(lambda: model)()


def _path_names(path: Any) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((part,), simple=True) for part in path)


def _is_stateful(layer: Any) -> bool:
    return isinstance(layer, eqx.nn.BatchNorm | eqx.nn.SpectralNorm)


def _numbered_leaves(state: eqx.nn.State) -> dict[str, Any]:
    """Names the state's arrays by number. The zeros keep them in order when keys are sorted."""
    return {f"{i:06d}": leaf for i, leaf in enumerate(jax.tree.leaves(state))}


def _variables(model: eqx.Module, state: eqx.nn.State) -> Variables:
    params = jax.tree.leaves_with_path(eqx.filter(model, eqx.is_inexact_array))
    return {
        "params": nest_by_path({_path_names(path): x for path, x in params}),
        "batch_stats": _numbered_leaves(state),
    }


class EquinoxAdapter(Adapter):
    """Adapts an Equinox model, which is called as `model(x)`, or with state as `model(x, state)`.

    The model gets a `key` if it has such an argument.
    """

    def __init__(self, model: Any, build: Callable[..., Any], example: Any) -> None:
        model, state = _with_state(model)
        self._build = build
        self.momenta = {}
        self.shapes = shapes_of(_variables(model, state))
        self._state_structure: Any = jax.tree.structure(state)
        params, self._static = eqx.partition(model, eqx.is_inexact_array)
        self._param_shapes = shapes_of(params)

    def init(self, key: jax.Array, inputs: Any) -> Variables:
        return _variables(*_with_state(self._build(key)))

    def _combine(self, variables: Variables, training: bool) -> tuple[eqx.Module, eqx.nn.State]:
        """Rebuilds the model and its state from the variables."""
        arrays = traverse_util.flatten_dict(variables["params"])
        params = jax.tree.map_with_path(
            lambda path, _: arrays[_path_names(path)], self._param_shapes
        )
        model = eqx.nn.inference_mode(eqx.combine(params, self._static), not training)
        state = self._state_structure.unflatten(jax.tree.leaves(variables["batch_stats"]))
        return model, state

    def module(self, variables: Variables) -> Any:
        model, state = self._combine(variables, training=False)
        return (model, state) if self._state_structure.num_leaves else model

    def _call(
        self,
        variables: Variables,
        inputs: PyTree,
        key: jax.Array,
        method: str,
        training: bool,
        frozen: Frozen = Frozen(),
    ) -> tuple[Any, PyTree]:
        def keep_statistics(path: Any, layer: Any) -> Any:
            is_frozen = _is_stateful(layer) and _path_names(path) in frozen
            return eqx.nn.inference_mode(layer) if is_frozen else layer

        model, state = self._combine(variables, training)
        model = jax.tree.map_with_path(keep_statistics, model, is_leaf=_is_stateful)
        function = getattr(model, method)
        parameters = parameters_of(function)
        keywords = mode_switches(parameters, training)
        if "key" in parameters:
            keywords["key"] = key
        takes_state = self._state_structure.num_leaves > 0 and method != "embed"
        if not takes_state:
            return function(inputs, **keywords), variables["batch_stats"]
        outputs, state = function(inputs, state, **keywords)
        return outputs, _numbered_leaves(state)

    def apply(self, variables: Variables, inputs: PyTree, method: str = "__call__") -> Any:
        outputs, _ = self._call(variables, inputs, jax.random.key(0), method, training=False)
        return outputs

    def apply_training(
        self, variables: Variables, inputs: PyTree, key: jax.Array, method: str, frozen: Frozen
    ) -> tuple[Any, PyTree]:
        return self._call(variables, inputs, key, method, training=True, frozen=frozen)

    def frozen_statistics(self, frozen: Frozen) -> Container[Any]:
        """Asks Equinox which arrays of the state, which has no paths, the frozen layers hold."""
        layers = jax.tree.leaves_with_path(self._static, is_leaf=_is_stateful)
        frozen_layers = [layer for path, layer in layers if _path_names(path) in frozen]
        names = self._state_structure.unflatten(sorted(self.shapes["batch_stats"]))
        return {(name,) for name in jax.tree.leaves(names.substate(frozen_layers))}
