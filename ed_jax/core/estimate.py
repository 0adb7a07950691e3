"""A model's ED on a data set, with its standard error, as one pure function."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ed_jax.core.config import EDConfig
from ed_jax.core.degree import effective_degree, fit_path
from ed_jax.core.errors import InputError, check_integer
from ed_jax.core.nodes import sample_nodes
from ed_jax.core.numerics import safe_divide
from ed_jax.core.paths import PyTree, check_has_pair, count_examples, path_outputs
from ed_jax.core.penalty import Paths

ModelFn = Callable[[Any, PyTree], PyTree]
DEFAULT_CHUNK_SIZE = 256


class EDEstimate(NamedTuple):
    """A measurement of ED. It is a pytree, in which `config` is static."""

    mean: jax.Array
    stderr: jax.Array  # Of the mean, over paths. Infinite for a single path.
    per_path: jax.Array  # [num_paths]
    spectrum: jax.Array  # [K + 1]: the mean |c_k|, over paths and outputs.
    residual: jax.Array  # The share of variance (after PCA) that the fit misses.
    config: EDConfig

    def __repr__(self) -> str:
        if isinstance(self.mean, jax.core.Tracer) or getattr(self.mean, "shape", None) != ():
            return f"EDEstimate({self._asdict()})"
        return (
            f"EDEstimate(mean={self.mean:.4g}, stderr={self.stderr:.2g}, "
            f"residual={self.residual:.2g}, config={self.config})"
        )


class PathStatistics(NamedTuple):
    """What an estimate keeps of each path."""

    ed: jax.Array
    spectrum: jax.Array
    missed: jax.Array  # Squared error of the fit.
    variance: jax.Array  # Squared deviation from the path's mean.


def estimate_ed(
    apply_fn: ModelFn,
    params: Any,
    data: PyTree,
    key: jax.Array,
    *,
    config: EDConfig = EDConfig.for_measuring(),
    embed: ModelFn | None = None,
    chunk_size: int = DEFAULT_CHUNK_SIZE,
    precision: str | None = "highest",
) -> EDEstimate:
    """Estimates a model's ED on random paths between the examples of `data`.

    It is pure, and compiles once for all `params` of one shape, as long as `apply_fn` and
    `embed` are the same objects. The ends of each path are drawn independently, so the
    standard error is that over keys for this `data`.

    Args:
      apply_fn: `apply_fn(params, batch)` returns `[n, C]`, without dropout.
      params: any pytree.
      data: an array, or a pytree of arrays, with one row for each example.
      key: a PRNG key. With one key, different models are measured on the same paths.
      config: the settings of the method; `num_paths` must be set.
      embed: `embed(params, batch)` maps the ends into the space where paths are drawn.
        `apply_fn` then takes points of that space.
      chunk_size: the most points the model sees at once. It bounds memory, and does not
        change the result beyond rounding.
      precision: the default precision of the model's own matrix products, whose rounding
        would read as high degree. None leaves JAX's setting alone.

    >>> data = jnp.array([[0.0], [2.0]])
    >>> config = EDConfig.for_measuring(num_paths=4, output="raw")
    >>> result = estimate_ed(lambda w, x: w * x, 3.0, data, jax.random.key(0), config=config)
    >>> round(float(result.mean), 2)  # The line 3 + 3t has c_1 = 3.
    3.0
    """
    check_estimate(config, count_examples(data), chunk_size)
    model = MeasuredModel.of(apply_fn, embed, precision)
    return _estimate(model, params, data, key, config, chunk_size)


def check_estimate(config: EDConfig, num_examples: int, chunk_size: int) -> int:
    """Refuses what cannot be estimated, and returns the number of paths."""
    if config.num_paths is None:
        raise InputError(
            "num_paths=None means half the batch, and a measurement has no batch. "
            "Use EDConfig.for_measuring(), or set num_paths."
        )
    check_has_pair(num_examples)
    check_integer("chunk_size", chunk_size, 1)
    return config.num_paths


class MeasuredModel(NamedTuple):
    """The static description of what is measured, on which compilation is cached."""

    apply_fn: ModelFn
    embed: ModelFn | None
    precision: str | None

    @classmethod
    def of(cls, apply_fn: ModelFn, embed: ModelFn | None, precision: str | None) -> "MeasuredModel":
        try:
            hash((apply_fn, embed))
        except TypeError:  # Such as a dataclass that holds arrays; a partial hashes by identity.
            return cls(functools.partial(apply_fn), embed and functools.partial(embed), precision)
        return cls(apply_fn, embed, precision)


def draw_paths(
    key: jax.Array, numbers: jax.Array, num_examples: int, config: EDConfig
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the nodes and both ends' indices of the paths with these serial numbers.

    A path depends on the key and its number alone, and not on how paths are grouped.
    """

    def draw(number: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        node_key, first_key, second_key = jax.random.split(jax.random.fold_in(key, number), 3)
        first = jax.random.randint(first_key, (), 0, num_examples, jnp.int32)
        offset = jax.random.randint(second_key, (), 1, num_examples, jnp.int32)
        alphas = sample_nodes(node_key, config.num_nodes, nodes=config.nodes)
        return alphas, first, (first + offset) % num_examples

    return jax.vmap(draw)(numbers)


def path_statistics(
    model: MeasuredModel, params: Any, paths: Paths, config: EDConfig, chunk_size: int
) -> PathStatistics:
    """Evaluates a group of paths, showing the model at most `chunk_size` points at once."""
    num_paths, num_nodes = paths.alphas.shape
    pieces = math.ceil(num_nodes / (chunk_size // num_paths))
    alphas = jnp.pad(paths.alphas, ((0, 0), (0, -num_nodes % pieces)))
    with jax.default_matmul_precision(model.precision or jax.default_matmul_precision.value):
        x1, x2 = paths.x1, paths.x2
        if model.embed is not None:
            x1, x2 = model.embed(params, x1), model.embed(params, x2)
        f = functools.partial(model.apply_fn, params)
        outputs = jax.lax.map(
            lambda piece: path_outputs(f, x1, x2, piece, config.output),
            alphas.reshape(num_paths, pieces, -1).swapaxes(0, 1),
        )
    outputs = outputs.swapaxes(0, 1).reshape(*alphas.shape, -1)[:, :num_nodes]

    def describe(alphas: jax.Array, outputs: jax.Array) -> PathStatistics:
        fit = fit_path(alphas, outputs, **config.fit_options)
        return PathStatistics(
            ed=effective_degree(fit.coefficients, normalize=config.normalize),
            spectrum=jnp.abs(fit.coefficients).mean(axis=1),
            missed=jnp.sum((fit.values - fit.fitted) ** 2),
            variance=num_nodes * jnp.var(fit.values - fit.values[:1], axis=0).sum(),
        )

    return jax.vmap(describe)(paths.alphas, outputs)


@jax.jit
def summarize(per_path: jax.Array, totals: PathStatistics, config: EDConfig) -> EDEstimate:
    count = len(per_path)
    stderr = per_path.std(ddof=1) / math.sqrt(count) if count > 1 else jnp.asarray(jnp.inf)
    residual = safe_divide(totals.missed, totals.variance)
    return EDEstimate(per_path.mean(), stderr, per_path, totals.spectrum / count, residual, config)


@functools.partial(jax.jit, static_argnames=("model", "config", "chunk_size"))
def _estimate(
    model: MeasuredModel,
    params: Any,
    data: PyTree,
    key: jax.Array,
    config: EDConfig,
    chunk_size: int,
) -> EDEstimate:
    num_paths = config.num_paths
    assert num_paths is not None
    group_size = min(max(chunk_size // config.num_nodes, 1), num_paths)

    @jax.jit  # So that finding its shapes does not trace the model a second time.
    def evaluate(group: jax.Array) -> tuple[PathStatistics, jax.Array]:
        numbers = group * group_size + jnp.arange(group_size)
        alphas, first, second = draw_paths(key, numbers, count_examples(data), config)
        x1, x2 = jax.tree.map(lambda x: x[first], data), jax.tree.map(lambda x: x[second], data)
        statistics = path_statistics(model, params, Paths(alphas, x1, x2), config, chunk_size)
        real = numbers < num_paths  # The last group may be filled up with further paths.
        sums = jax.tree.map(lambda x: jnp.sum(x.T, axis=-1, where=real), statistics)
        return sums, statistics.ed

    def accumulate(totals: PathStatistics, group: jax.Array) -> tuple[PathStatistics, jax.Array]:
        sums, eds = evaluate(group)
        return jax.tree.map(jnp.add, totals, sums), eds

    groups = jnp.arange(math.ceil(num_paths / group_size))
    zeros = jax.tree.map(jnp.zeros_like, evaluate.eval_shape(groups[0])[0])
    totals, per_path = jax.lax.scan(accumulate, zeros, groups)
    return summarize(per_path.ravel()[:num_paths], totals, config)
