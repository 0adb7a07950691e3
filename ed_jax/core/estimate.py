"""A model's ED on a data set, with its standard error, as one pure function."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ed_jax.core import _outputs
from ed_jax.core._modules import wrap_static
from ed_jax.core._sharding import automatic
from ed_jax.core._tally import Group, MeasuredModel, ModelFn, PathStatistics, tally
from ed_jax.core.config import EDConfig
from ed_jax.core.errors import InputError, check_integer
from ed_jax.core.nodes import sample_nodes
from ed_jax.core.numerics import safe_divide
from ed_jax.core.paths import PyTree, check_has_pair, count_examples
from ed_jax.core.penalty import Paths

DEFAULT_CHUNK_SIZE = 256


class EDEstimate(NamedTuple):
    """A measurement of ED. It is a pytree, in which `config` is static."""

    mean: jax.Array
    stderr: jax.Array  # Of the mean, over paths. Infinite for a single path.
    per_path: jax.Array  # [num_paths]: means over positions. NaN where none is kept.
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


def estimate_ed(
    apply_fn: ModelFn,
    params: Any,
    data: PyTree,
    key: jax.Array,
    *,
    where: Any = None,
    context: PyTree = None,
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
      apply_fn: `apply_fn(params, batch)` returns `[n]`, `[n, C]` or `[n, ..., C]`, without
        dropout. Each position has paths of its own, and all kept positions count alike.
      params: a pytree of arrays, or an NNX or Equinox module. Sharded arrays stay sharded.
      data: an array, or a pytree of arrays, with one row for each example.
      key: a PRNG key. With one key, different models are measured on the same paths.
      where: boolean `[len(data), ...]`. Only positions that are true at both ends count.
      context: a pytree with one row for each example, which is not blended. The model is called
        as `apply_fn(params, batch, context)`, with the context of each path's `x1`.
      config: the settings of the method; `num_paths` must be set.
      embed: `embed(params, batch)` maps the ends into the space where paths are drawn.
        `apply_fn` then takes points of that space.
      chunk_size: the most points the model sees at once. It bounds memory, and does not
        change the result beyond rounding.
      precision: the default precision of the model's own matrix products, whose rounding
        would read as high degree. None leaves JAX's setting alone.

    Examples:
      >>> data = jnp.array([[0.0], [2.0]])
      >>> config = EDConfig.for_measuring(num_paths=4, output="raw")
      >>> result = estimate_ed(lambda w, x: w * x, 3.0, data, jax.random.key(0), config=config)
      >>> round(float(result.mean), 2)  # The line 3 + 3t has c_1 = 3.
      3.0
    """
    size = count_examples(data)
    check_estimate(config, size, chunk_size)
    _outputs.check_rows(where, context, size)
    model = MeasuredModel.of(apply_fn, embed, precision)
    rows = (data, where, context)
    result, flaws = _estimate(model, wrap_static(params), rows, key, config, chunk_size)
    _report(*flaws)
    return result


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
    group = Group(paths.alphas, paths.x1, paths.x2)
    return tally(model, params, group, config, chunk_size).statistics


@jax.jit
def summarize(
    per_path: jax.Array, totals: PathStatistics, config: EDConfig, weights: jax.Array | None = None
) -> EDEstimate:
    """The estimate from each path's ED, and the statistics' sums under the paths' `weights`."""
    weights = jnp.ones_like(per_path) if weights is None else weights
    total, count = weights.sum(), jnp.sum(weights > 0)
    mean = jnp.sum(weights * per_path) / total
    squares = jnp.sum((weights * (per_path - mean)) ** 2)
    stderr = jnp.where(count > 1, jnp.sqrt(squares * count / jnp.maximum(count - 1, 1)), jnp.inf)
    residual = safe_divide(totals.missed, totals.variance)
    per_path = jnp.where(weights > 0, per_path, jnp.nan)
    return EDEstimate(mean, stderr / total, per_path, totals.spectrum / total, residual, config)


def _report(none_kept: Any, probabilities: Any) -> None:
    if _outputs.known_true(none_kept):
        raise InputError(
            "where is never true at both ends of a path, so nothing was measured. "
            "It marks the positions to keep; if it is right, raise num_paths."
        )
    _outputs.warn_of_second_softmax(probabilities)


def _gather(rows: PyTree, first: jax.Array, second: jax.Array) -> tuple[PyTree, PyTree]:
    return jax.tree.map(lambda x: x[first], rows), jax.tree.map(lambda x: x[second], rows)


@functools.partial(jax.jit, static_argnames=("model", "config", "chunk_size"))
def _estimate(
    model: MeasuredModel,
    params: Any,
    rows: tuple[PyTree, Any, PyTree],
    key: jax.Array,
    config: EDConfig,
    chunk_size: int,
) -> tuple[EDEstimate, tuple[jax.Array, jax.Array]]:
    """The estimate, and the arguments of `_report`."""
    num_paths = config.num_paths
    assert num_paths is not None
    group_size = min(max(chunk_size // config.num_nodes, 1), num_paths)

    @jax.jit  # So that finding its shapes does not trace the model a second time.
    def evaluate(group: jax.Array) -> tuple[PathStatistics, Any]:
        numbers = group * group_size + jnp.arange(group_size)
        alphas, first, second = draw_paths(key, numbers, count_examples(rows), config)
        ends = automatic(_gather, rows, first, second, like=(rows, rows))
        found = tally(model, params, Group.between(alphas, *ends), config, chunk_size)
        real = numbers < num_paths  # The last group may be filled up with further paths.
        return found.totals(real), (found.statistics.ed, found.weights, found.probabilities)

    def accumulate(totals: PathStatistics, group: jax.Array) -> tuple[PathStatistics, Any]:
        sums, each = evaluate(group)
        return jax.tree.map(jnp.add, totals, sums), each

    groups = jnp.arange(math.ceil(num_paths / group_size))
    zeros = jax.tree.map(jnp.zeros_like, evaluate.eval_shape(groups[0])[0])
    totals, each = jax.lax.scan(accumulate, zeros, groups)
    per_path, weights, probabilities = (x.ravel()[:num_paths] for x in each)
    return summarize(per_path, totals, config, weights), (~weights.any(), probabilities.all())
