"""What a measurement keeps of a group of paths, for a traced model or one on the host."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax.core import _outputs
from ed_jax.core._limits import check_fits
from ed_jax.core._modules import unwrap_static
from ed_jax.core._positions import over_positions
from ed_jax.core._sharding import automatic
from ed_jax.core.config import EDConfig
from ed_jax.core.degree import effective_degree, fit_path
from ed_jax.core.errors import InputError
from ed_jax.core.numerics import safe_divide
from ed_jax.core.paths import PyTree, _run_model

ModelFn = Callable[..., PyTree]


class PathStatistics(NamedTuple):
    """What an estimate keeps of each path: means over its kept positions."""

    ed: jax.Array
    spectrum: jax.Array
    missed: jax.Array  # Squared error of the fit.
    variance: jax.Array  # Squared deviation from the path's mean.


class MeasuredModel(NamedTuple):
    """The static description of what is measured, on which compilation is cached."""

    apply_fn: ModelFn
    embed: ModelFn | None
    precision: str | None

    @classmethod
    def of(cls, apply_fn: ModelFn, embed: ModelFn | None, precision: str | None) -> "MeasuredModel":
        """Builds one that is hashable, even if the functions are not."""
        try:
            hash((apply_fn, embed))
        except TypeError:  # Such as a dataclass that holds arrays; a partial hashes by identity.
            return cls(functools.partial(apply_fn), embed and functools.partial(embed), precision)
        return cls(apply_fn, embed, precision)


class Group(NamedTuple):
    """Paths to measure. Every array has one row for each."""

    alphas: Any
    x1: PyTree
    x2: PyTree
    where: Any = None
    context: PyTree = None

    @classmethod
    def between(cls, alphas: Any, first: tuple[Any, ...], second: tuple[Any, ...]) -> "Group":
        """From the inputs, `where` and context of each end."""
        (x1, where1, context), (x2, where2, _) = first, second
        return cls(alphas, x1, x2, None if where1 is None else where1 & where2, context)


class Tally(NamedTuple):
    """The result for a group. Every array has one row for each path."""

    statistics: PathStatistics
    weights: jax.Array  # The share of positions that is kept.
    probabilities: jax.Array  # Whether a softmax was taken of what already was one.

    def totals(self, counted: Any = True) -> PathStatistics:
        """The statistics' weighted sums over the `counted` paths."""

        def total(x: Any) -> Any:
            weighted = x * self.weights.reshape(-1, *(1,) * (x.ndim - 1))
            return weighted.T.sum(axis=-1, where=counted)

        return jax.tree.map(total, self.statistics)


def tally(
    model: MeasuredModel, params: Any, group: Group, config: EDConfig, chunk_size: int
) -> Tally:
    """Evaluates a group of paths, showing the model at most `chunk_size` points at once."""
    params = unwrap_static(params)
    with jax.default_matmul_precision(model.precision or jax.default_matmul_precision.value):
        x1, x2 = _embedded(model, params, group)
        f = functools.partial(model.apply_fn, params)
        try:
            values = jax.lax.map(
                lambda piece: _run_model(f, x1, x2, piece, group.context, config.output),
                _pieces(group.alphas, chunk_size),
            )
        except Exception as error:
            if type(error).__name__ != "TraceContextError":  # Flax's, which is not imported here.
                raise
            raise InputError(
                "The NNX module changes its state when called, as dropout and BatchNorm do in "
                "training. Call model.eval() before you measure it."
            ) from error
    _check_room(values, len(values))
    return automatic(_describe, values, group.alphas, group.where, config=config)


def tally_on_host(
    model: MeasuredModel, params: Any, group: Group, config: EDConfig, chunk_size: int
) -> Tally:
    """The same, for a model that takes and returns NumPy arrays."""
    pieces = _pieces(group.alphas, chunk_size)
    context = jax.tree.map(lambda x: np.repeat(x, pieces.shape[2], axis=0), group.context)

    def f(points: PyTree) -> Any:
        # Copies, since a model may write to its inputs, or use its output's memory again.
        arguments = jax.tree.map(np.array, [points] if context is None else [points, context])
        values = model.apply_fn(params, *arguments)
        return np.asarray(values).copy() if hasattr(values, "__array__") else values

    x1, x2 = _embedded(model, params, group, lambda x: np.asarray(x).copy())
    first = _run_model(f, x1, x2, pieces[0], None, config.output)
    _check_room(first[None], len(pieces))
    rest = [_run_model(f, x1, x2, piece, None, config.output) for piece in pieces[1:]]
    return _describe(np.stack([first, *rest]), group.alphas, group.where, config=config)


def _embedded(
    model: MeasuredModel, params: Any, group: Group, convert: Callable[[Any], Any] = lambda x: x
) -> tuple[PyTree, PyTree]:
    if model.embed is None:
        return group.x1, group.x2
    x1, x2 = (jax.tree.map(convert, model.embed(params, x)) for x in (group.x1, group.x2))
    return x1, x2


def _pieces(alphas: jax.Array, chunk_size: int) -> jax.Array:
    """The nodes `[P, r]` as `[pieces, P, n]`, with `P·n` within `chunk_size`."""
    num_paths, num_nodes = alphas.shape
    count = math.ceil(num_nodes / (chunk_size // num_paths))
    alphas = jnp.pad(alphas, ((0, 0), (0, -num_nodes % count)))
    return alphas.reshape(num_paths, count, -1).swapaxes(0, 1)


def _check_room(values: jax.Array, pieces: int) -> None:
    remedy = "lower num_nodes or chunk_size, or return fewer positions"
    check_fits(values, pieces, "The outputs along a path", remedy)


@functools.partial(jax.jit, static_argnames="config")
def _describe(values: jax.Array, alphas: jax.Array, where: Any, config: EDConfig) -> Tally:
    """From the model's outputs for each of the `_pieces`."""
    num_paths, num_nodes = alphas.shape
    outputs = jax.vmap(lambda piece: _outputs.by_path(piece, num_paths), out_axes=1)(values)
    outputs = jax.lax.collapse(outputs, 1, 3)[:, :num_nodes]
    where = jnp.ones(num_paths, bool) if where is None else where
    kept = _outputs.kept_positions(where, outputs.shape[2:-1])

    def one_path(alphas: jax.Array, outputs: jax.Array) -> tuple[PathStatistics, jax.Array]:
        fit = fit_path(alphas, _outputs.activate(outputs, config.output), **config.fit_options)
        statistics = PathStatistics(
            ed=effective_degree(fit.coefficients, normalize=config.normalize),
            spectrum=jnp.abs(fit.coefficients).mean(axis=1),
            missed=jnp.sum((fit.values - fit.fitted) ** 2),
            variance=num_nodes * jnp.var(fit.values - fit.values[:1], axis=0).sum(),
        )
        return statistics, _outputs.are_probabilities(outputs) & (config.output == "softmax")

    def over_kept(found: tuple[PathStatistics, jax.Array], kept: jax.Array) -> Tally:
        def mean(x: jax.Array) -> jax.Array:
            mask = kept.reshape(*kept.shape, *(1,) * (x.ndim - kept.ndim))
            total = x.sum(axis=tuple(range(kept.ndim)), where=mask)
            return safe_divide(total, kept.sum().astype(x.dtype))

        weight = kept.mean(dtype=found[0].ed.dtype)
        return Tally(jax.tree.map(mean, found[0]), weight, jnp.all(found[1] | ~kept))

    return jax.vmap(over_kept)(over_positions(one_path, alphas, outputs), kept)
