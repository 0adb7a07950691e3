"""A model under measurement, traced or on the host: its outputs along a group of paths."""

import collections
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax.core.config import EDConfig
from ed_jax.core.errors import InputError, check_fits
from ed_jax.core.inspection import check_last_layer, last_layer
from ed_jax.core.numerics import PyTree
from ed_jax.core.outputs import check_outputs
from ed_jax.core.paths import Paths, outputs_along
from ed_jax.core.tracing import Program, unwrap_static

ModelFn = Callable[..., PyTree]
Configs = EDConfig | Mapping[str, EDConfig]
# Something for each of a model's outputs, in its own order. A lone array has the name None.
Named = collections.OrderedDict[Any, Any]
IN_TRAINING = (
    "Measure it in inference mode: call model.eval(), or pass train=False or deterministic=True."
)


class Group(NamedTuple):
    """Paths to measure. Every array has one row for each."""

    paths: Paths
    where: Any = None
    context: PyTree = None

    @classmethod
    def between(cls, alphas: Any, first: tuple[Any, ...], second: tuple[Any, ...]) -> "Group":
        """From the inputs, `where` and context of each end."""
        (x1, where1, context), (x2, where2, _) = first, second
        return cls(Paths(alphas, x1, x2), None if where1 is None else where1 & where2, context)


class Measured:
    """A user's model, with the config for each of its outputs.

    Attributes:
      config: the first config, whose paths all share.
      layers: each output's `last_layer`, once the model has been traced.
    """

    def __init__(
        self,
        apply_fn: ModelFn,
        embed: ModelFn | None,
        configs: Configs,
        precision: str | None,
        on_host: bool = False,
    ) -> None:
        self.apply_fn, self.embed, self.precision = apply_fn, embed, precision
        self.configs, self.on_host, self.layers = configs, on_host, dict[Any, str]()
        each = list(configs.values()) if isinstance(configs, Mapping) else [configs]
        if not each or not all(isinstance(config, EDConfig) for config in each):
            raise InputError("config takes an EDConfig, or a dict with one for each output.")
        self.config: EDConfig = each[0]
        for name in ("num_paths", "num_nodes", "nodes", "path"):
            if any(getattr(config, name) != getattr(self.config, name) for config in each):
                raise InputError(f"One pass measures all outputs, so give all the same {name}.")

    def config_of(self, name: Any) -> EDConfig:
        """That of one output."""
        return self.configs[name] if isinstance(self.configs, Mapping) else self.configs

    def map(self, f: Callable[[Any], PyTree], rows: Any) -> PyTree:
        """`jax.lax.map`, or on the host a loop."""
        if not self.on_host:
            return jax.lax.map(f, rows)
        return jax.tree.map(lambda *x: np.stack(x), *map(f, rows))

    def outputs(self, params: Any, group: Group, chunk_size: int) -> Named:
        """Each output `[pieces, P·n, ...]`, for the nodes in pieces of `n` from every path."""
        call = self._on_host if self.on_host else self._traced
        params = params if self.on_host else unwrap_static(params)
        pieces = _pieces(group.paths.alphas, chunk_size)
        with jax.default_matmul_precision(self.precision or jax.default_matmul_precision.value):
            try:
                return call(params, group, pieces)
            except Exception as error:
                if type(error).__name__ != "TraceContextError":  # Flax's, which is not imported.
                    raise
                raise InputError(
                    "The NNX module changes its state when called, as dropout and BatchNorm do "
                    f"in training. {IN_TRAINING}"
                ) from error

    def _traced(self, params: Any, group: Group, pieces: jax.Array) -> Named:
        def f(*points: PyTree) -> Named:
            program = Program(lambda: self._named(self.apply_fn(params, *points)))
            self._check(program.shapes, pieces)
            for name, result in zip(program.shapes, program.jaxpr.outvars, strict=True):
                self.layers[name] = last_layer(program.jaxpr, result)
                check_last_layer(self.layers[name], self.config_of(name).output)
            return program.inline()

        x1, x2 = (_widened(self._embedded(params, x)) for x in (group.paths.x1, group.paths.x2))
        along = functools.partial(outputs_along, f, path=self.config.path, context=group.context)
        return self.map(lambda alphas: along(Paths(alphas, x1, x2)), pieces)

    def _on_host(self, params: Any, group: Group, pieces: jax.Array) -> Named:
        def copied(tree: PyTree) -> PyTree:  # A model may write to its inputs, or reuse outputs.
            return jax.tree.map(lambda x: np.asarray(x).copy(), tree)

        def f(alphas: jax.Array) -> Named:
            with float64_if_any((x1, x2)):
                points = outputs_along(copied, Paths(alphas, x1, x2), self.config.path)
            arguments = [points] if context is None else [points, copied(context)]
            values = self._named(self.apply_fn(params, *arguments))
            self._check(values, pieces)
            return copied(values)

        ends = group.paths.x1, group.paths.x2
        x1, x2 = (_widened(copied(self._embedded(params, copied(x)))) for x in ends)
        context = jax.tree.map(lambda x: np.repeat(x, pieces.shape[2], axis=0), group.context)
        return self.map(f, np.asarray(pieces))

    def _embedded(self, params: Any, inputs: PyTree) -> PyTree:
        return inputs if self.embed is None else self.embed(params, inputs)

    def _named(self, values: Any) -> Named:
        named = Named(values.items() if isinstance(values, Mapping) and values else {None: values})
        if isinstance(self.configs, Mapping) and set(self.configs) != set(named):
            found = "one array" if None in named else list(named)
            raise InputError(
                f"config has the names {list(self.configs)}, but the model returns {found}. Give "
                "one config for each name, or a single config for all."
            )
        return named

    def _check(self, named: Named, pieces: jax.Array) -> None:
        for name, values in named.items():
            try:
                config = self.config_of(name)
                check_outputs(values, pieces[0].size, "raw" if config.scale_free else config.output)
            except InputError as error:
                raise error if name is None else InputError(f"Output {name!r}: {error}") from None
        remedy = "lower num_nodes or chunk_size, or return fewer positions"
        check_fits(named, pieces.size, "The outputs along a path", remedy)


def float64_if_any(arrays: PyTree) -> Any:
    """A context in which JAX keeps the host's float64, if any of these arrays has it."""
    wide = any(isinstance(x, np.ndarray) and x.dtype == np.float64 for x in jax.tree.leaves(arrays))
    return jax.enable_x64(wide or jax.enable_x64.value)


def _widened(batch: PyTree) -> PyTree:
    """Floats in at least float32. Rounded to fewer bits, a path's points would form steps."""

    def widen(x: Any) -> Any:
        narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
        return x.astype(jnp.float32) if narrow else x

    return jax.tree.map(widen, batch)


def _pieces(alphas: jax.Array, chunk_size: int) -> jax.Array:
    """The nodes `[P, r]` as `[pieces, P, n]`, with `P·n` within `chunk_size`."""
    num_paths, num_nodes = alphas.shape
    count = math.ceil(num_nodes / (chunk_size // num_paths))
    alphas = jnp.pad(alphas, ((0, 0), (0, -num_nodes % count)))
    return alphas.reshape(num_paths, count, -1).swapaxes(0, 1)
