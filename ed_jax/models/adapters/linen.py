"""Linen models: the built-in ones, and users' own."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Container, Iterator
from typing import Any

import flax.linen as nn
import jax
import optax

from ed_jax.core.numerics import PyTree
from ed_jax.models.adapters.base import Adapter, Variables, mode_switches, parameters_of
from ed_jax.models.frozen import Frozen


def _calls_batch_norm(context: nn.module.InterceptorContext) -> bool:
    return isinstance(context.module, nn.BatchNorm) and context.method_name == "__call__"


@contextlib.contextmanager
def _setting(layer: nn.Module, field: str, value: Any) -> Iterator[None]:
    """Gives a layer's field another value for a while, although Linen's layers are immutable."""
    original = getattr(layer, field)
    object.__setattr__(layer, field, value)
    try:
        yield
    finally:
        object.__setattr__(layer, field, original)


def _freeze_batch_norm(frozen: Frozen, call: Any, args: Any, kwargs: Any, context: Any) -> Any:
    """Intercepts a layer's call, and runs a frozen BatchNorm on its stored statistics."""
    if not (_calls_batch_norm(context) and context.module.path in frozen):
        return call(*args, **kwargs)
    with _setting(context.module, "use_running_average", None):
        return call(*args[:1], **kwargs | {"use_running_average": True})


@dataclasses.dataclass(frozen=True)
class BuiltIn:
    """Offers the methods of an `Adapter`, for a model of `ed_jax.models`."""

    model: nn.Module

    def init(self, key: jax.Array, inputs: Any) -> Variables:
        """Returns new variables."""
        return {"batch_stats": {}, **self.model.init(key, inputs)}

    def apply(self, variables: Variables, inputs: PyTree, method: str = "__call__") -> Any:
        """Runs the model in inference mode."""
        return self.model.apply(variables, inputs, method=method)

    def apply_training(
        self, variables: Variables, inputs: PyTree, key: jax.Array, method: str, frozen: Frozen
    ) -> tuple[Any, PyTree]:
        """Returns the outputs in training mode, and the BatchNorm statistics of this batch only."""
        model = self.model.clone(momentum=0.0) if variables["batch_stats"] else self.model
        with nn.intercept_methods(functools.partial(_freeze_batch_norm, frozen)):
            outputs, updated = model.apply(
                variables,
                inputs,
                train=True,
                method=method,
                rngs={"dropout": key},
                mutable="batch_stats",
            )
        return outputs, updated.get("batch_stats", {})

    def frozen_statistics(self, frozen: Frozen) -> Container[Any]:
        """Returns the paths in `batch_stats` that belong to the `frozen` layers."""
        return frozen

    def module(self, variables: Variables) -> nn.Module:
        """Returns the Linen module."""
        return self.model

    def update_statistics(self, old: PyTree, batch: PyTree, momentum: float) -> PyTree:
        """Returns the running statistics after a step."""
        return optax.incremental_update(batch, old, 1 - momentum)


class LinenAdapter(Adapter):
    """Adapts a user's Linen model.

    Its mode is switched by an argument or a field, such as `train` or `deterministic`.
    """

    def __init__(self, model: nn.Module, build: Callable[..., Any], example: Any) -> None:
        self.model = model
        self.momenta = {}
        self._jitted_init = jax.jit(self._init)
        self.shapes = self._jitted_init.eval_shape(jax.random.key(0), example)

    def _in_mode(self, training: bool, method: str) -> tuple[nn.Module, dict[str, Any]]:
        """Returns the model with its fields set for the mode, and the keywords for `method`."""
        field_names = [field.name for field in dataclasses.fields(self.model)]
        fields = mode_switches(field_names, training)
        parameters = parameters_of(getattr(type(self.model), method))
        arguments = mode_switches(parameters, training)
        arguments = {name: value for name, value in arguments.items() if name not in fields}
        return self.model.clone(**fields), arguments

    def _init(self, key: jax.Array, inputs: Any) -> Variables:
        model, arguments = self._in_mode(training=True, method="__call__")
        variables = nn.meta.unbox(model.init(key, inputs, **arguments))
        return {"params": {}, "batch_stats": {}, **variables}

    def init(self, key: jax.Array, inputs: Any) -> Variables:
        return self._jitted_init(key, inputs)

    def apply(self, variables: Variables, inputs: PyTree, method: str = "__call__") -> Any:
        model, arguments = self._in_mode(training=False, method=method)
        return model.apply(variables, inputs, method=method, **arguments)

    def apply_training(
        self, variables: Variables, inputs: PyTree, key: jax.Array, method: str, frozen: Frozen
    ) -> tuple[Any, PyTree]:
        def without_momentum(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
            """Notes a BatchNorm's momentum, and runs it so that it stores only this batch."""
            if not _calls_batch_norm(context):
                return call(*args, **kwargs)
            layer = context.module
            self.momenta[layer.path] = layer.momentum
            with _setting(layer, "momentum", 0.0):
                return _freeze_batch_norm(frozen, call, args, kwargs, context)

        model, arguments = self._in_mode(training=True, method=method)
        # Flax draws any other random stream from `params`.
        rngs = {"dropout": key, "params": jax.random.fold_in(key, 0)}
        with nn.intercept_methods(without_momentum):
            outputs, updated = model.apply(
                variables, inputs, method=method, rngs=rngs, mutable="batch_stats", **arguments
            )
        return outputs, updated.get("batch_stats", {})

    def module(self, variables: Variables) -> nn.Module:
        return self.model
