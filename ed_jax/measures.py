"""Rival predictors of generalisation, and the scores that compare predictors.

Each predictor is a pure function of one batch of training data.
"""

import collections
import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy  # It imports `stats`, which takes a second, on first use.
from jax.typing import ArrayLike

from ed_jax.core.errors import InputError, check_choice, check_integer
from ed_jax.core.numerics import PyTree, safe_divide
from ed_jax.regularizers import squared_jacobian_norms

__all__ = [
    "Score",
    "granulated_kendall",
    "jacobian_norms",
    "kendall",
    "l2_norm",
    "mixup_hits",
    "normalize_logits",
    "pearson",
    "sharpness",
]

Model = Callable[[PyTree], jax.Array]


def l2_norm(params: PyTree) -> jax.Array:
    """Returns the Euclidean norm of all parameters together."""
    return optax.tree.norm(params)


def jacobian_norms(f: Model, inputs: PyTree, key: jax.Array, *, probes: int = 8) -> jax.Array:
    """Returns, for each example, the Frobenius norm of the logits' input Jacobian.

    It is exact for up to `2 · probes` outputs. For more, its square is estimated without bias
    from `probes` random directions.

    Examples:
      >>> jacobian_norms(lambda x: 2 * x, jnp.ones((1, 4)), jax.random.key(0)).tolist()
      [4.0]
    """
    logits, pull_back = jax.vjp(f, inputs)
    batch_size, num_outputs = logits.shape
    if num_outputs <= 2 * probes:
        unit_vectors = jnp.eye(num_outputs)[:, None]
        directions = jnp.broadcast_to(unit_vectors, (num_outputs, batch_size, num_outputs))
    else:
        directions = jax.random.rademacher(key, (probes, batch_size, num_outputs)) / probes**0.5
    squares = jax.lax.map(
        lambda v: squared_jacobian_norms(pull_back, v), directions.astype(logits.dtype)
    )
    return jnp.sqrt(squares.sum(axis=0))


def mixup_hits(f: Model, inputs: PyTree, labels: jax.Array) -> jax.Array:
    """Says whether `f` predicts the class correctly midway between two examples of that class.

    The result is `[n]`, sorted by label: 1 for right, 0 for wrong, and NaN for a class's last
    example. Its `nanmean` is the mixup accuracy.
    """
    order = jnp.argsort(labels, stable=True)
    partners = jnp.roll(order, -1)
    halfway = jax.tree.map(lambda x: (x[order] + x[partners]) / 2, inputs)
    paired = (labels[order] == labels[partners]).at[-1].set(False)
    return jnp.where(paired, f(halfway).argmax(axis=1) == labels[order], jnp.nan)


def sharpness(
    loss: Callable[[PyTree], jax.Array],
    params: PyTree,
    key: jax.Array,
    radius: ArrayLike,
    *,
    adaptive: ArrayLike = False,
    norm: str = "linf",
    steps: int = 20,
) -> jax.Array:
    """Finds `max L(w + δ) − L(w)` over `‖δ‖ ≤ radius`, by projected ascent from a random start.

    It is a lower bound: the best point that the ascent meets. Average it over batches.

    Args:
      loss: maps parameters to the loss of one batch.
      params: any pytree of float arrays.
      key: a PRNG key.
      radius: the bound on the perturbation. It may be traced.
      adaptive: whether to bound `‖δ / |w|‖` instead. It may be traced.
      norm: `linf` or `l2`.
      steps: the number of steps. Their length falls from the ball's diameter to nothing.

    Examples:
      >>> round(float(sharpness(lambda w: w**2, jnp.array(3.0), jax.random.key(0), 1.0)), 3)
      7.0
    """
    check_choice("norm", norm, ("linf", "l2"))
    check_integer("steps", steps, 1)
    scales = jax.tree.map(lambda w: radius * jnp.where(adaptive, jnp.abs(w), 1), params)

    def loss_at(offset: PyTree) -> jax.Array:
        """Evaluates the loss at an offset in the unit ball, which `scales` stretches."""
        return loss(jax.tree.map(lambda w, s, u: w + s * u, params, scales, offset))

    def steepest_direction(gradient: PyTree) -> PyTree:
        if norm == "linf":
            return jax.tree.map(jnp.sign, gradient)
        return optax.tree.scale(safe_divide(jnp.ones(()), optax.tree.norm(gradient)), gradient)

    def project(offset: PyTree) -> PyTree:
        if norm == "linf":
            return optax.projections.projection_linf_ball(offset)
        return optax.projections.projection_l2_ball(offset)

    def ascend(offset: PyTree, length: jax.Array) -> tuple[PyTree, jax.Array]:
        value, gradient = jax.value_and_grad(loss_at)(offset)
        return project(optax.tree.add_scale(offset, length, steepest_direction(gradient))), value

    # A start near the centre follows the gradient there, and still leaves a stationary point.
    start = optax.tree.scale(0.01, steepest_direction(optax.tree.random_like(key, params)))
    lengths = 2 * (1 - jnp.arange(steps) / steps) ** 2
    offset, values = jax.lax.scan(ascend, start, lengths)
    highest_loss = jnp.maximum(values.max(), loss_at(offset))
    return jnp.maximum(highest_loss - loss(params), 0)


def normalize_logits(logits: jax.Array) -> jax.Array:
    """Divides each row by its standard deviation, so that a loss ignores the logits' scale."""
    return logits * jax.lax.rsqrt(jnp.var(logits, axis=-1, keepdims=True) + 1e-12)


Numbers = Sequence[float] | np.ndarray
RESAMPLES = 2000
_FEWEST_MODELS_FOR_INTERVAL = 10


class Score(NamedTuple):
    """A correlation, and its 95% percentile bootstrap interval. They are NaN if undefined.

    The interval is also NaN for fewer than 10 models, or if it has no width, because a bootstrap
    cannot be trusted there.
    """

    value: float
    low: float
    high: float


def pearson(predictor: Numbers, gap: Numbers) -> Score:
    """Returns Pearson's r between a predictor and the generalisation gap, with a 95% interval.

    The interval comes from a bootstrap that resamples the models.
    """
    return _bootstrap_over_models(scipy.stats.pearsonr, *_checked_arrays(predictor, gap))


def kendall(predictor: Numbers, gap: Numbers) -> Score:
    """Returns Kendall's τ-b between a predictor and the generalisation gap, with a 95% interval.

    The interval comes from a bootstrap that resamples the models.

    Examples:
      >>> round(kendall([1, 2, 3], [1, 3, 2]).value, 3)
      0.333
    """
    return _bootstrap_over_models(scipy.stats.kendalltau, *_checked_arrays(predictor, gap))


def granulated_kendall(
    predictor: Numbers, gap: Numbers, settings: Sequence[Sequence[Hashable]]
) -> Score:
    """Averages Kendall's τ over groups of models that differ in only one hyperparameter.

    The result is the mean over the hyperparameters (Jiang et al. 2019). `settings` has a row of
    them for each model. A group in which the predictor or the gap is constant counts as 0. The
    bootstrap resamples groups.
    """
    x, y = _checked_arrays(predictor, gap)
    if len(settings) != len(x):
        raise InputError(f"Give settings for each of the {len(x)} models, not {len(settings)}.")
    rng = np.random.default_rng(0)
    num_hyperparameters = len(settings[0]) if settings else 0
    means = []
    resampled_means = []
    for column in range(num_hyperparameters):
        groups = _groups_that_vary_only(column, settings)
        if not groups:
            continue
        taus = [_correlation(scipy.stats.kendalltau, x[group], y[group]) for group in groups]
        defined_taus = np.nan_to_num(taus)
        means.append(defined_taus.mean())
        resampled_means.append(rng.choice(defined_taus, (RESAMPLES, len(groups))).mean(axis=1))
    if not means:
        return _without_interval(math.nan)
    value = float(np.mean(means))
    if len(x) < _FEWEST_MODELS_FOR_INTERVAL:
        return _without_interval(value)
    return _with_interval(value, np.mean(resampled_means, axis=0))


def _groups_that_vary_only(column: int, settings: Sequence[Sequence[Hashable]]) -> list[list[int]]:
    """Returns the groups of models that differ in this hyperparameter, and agree in all others."""
    groups = collections.defaultdict(list)
    for model, row in enumerate(settings):
        other_settings = (*row[:column], *row[column + 1 :])
        groups[other_settings].append(model)

    def varies(group: list[int]) -> bool:
        return len({settings[model][column] for model in group}) > 1

    return [group for group in groups.values() if varies(group)]


def _checked_arrays(predictor: Numbers, gap: Numbers) -> tuple[np.ndarray, np.ndarray]:
    x = np.asarray(predictor, float)
    y = np.asarray(gap, float)
    if x.ndim != 1 or x.shape != y.shape or not np.isfinite([x, y]).all():
        raise InputError("Give one finite value of the predictor, and one gap, for each model.")
    return x, y


def _bootstrap_over_models(statistic: Callable[..., Any], x: np.ndarray, y: np.ndarray) -> Score:
    if len(x) <= 2:
        return _without_interval(math.nan)
    value = float(_correlation(statistic, x, y))
    if len(x) < _FEWEST_MODELS_FOR_INTERVAL:
        return _without_interval(value)
    picks = np.random.default_rng(0).integers(len(x), size=(RESAMPLES, len(x)))
    return _with_interval(value, _correlation(statistic, x[picks], y[picks]))


def _with_interval(value: float, resampled: np.ndarray) -> Score:
    defined = resampled[np.isfinite(resampled)]
    if len(defined) == 0:
        return _without_interval(value)
    low, high = np.percentile(defined, (2.5, 97.5))
    if high - low <= 1e-9:
        return _without_interval(value)
    return Score(value, float(low), float(high))


def _without_interval(value: float) -> Score:
    return Score(value, math.nan, math.nan)


def _correlation(statistic: Callable[..., Any], x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Correlates along the last axis. A constant gives NaN, without scipy's warning."""
    with warnings.catch_warnings(action="ignore"):
        return statistic(x, y, axis=-1).statistic
