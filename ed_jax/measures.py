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
    """The Euclidean norm of all parameters together."""
    return optax.tree.norm(params)


def jacobian_norms(f: Model, inputs: PyTree, key: jax.Array, *, probes: int = 8) -> jax.Array:
    """The Frobenius norm `[n]` of the logits' Jacobian in each input.

    It is exact for up to `2 · probes` outputs. For more, its square is estimated without bias
    from `probes` random directions.

    Examples:
      >>> jacobian_norms(lambda x: 2 * x, jnp.ones((1, 4)), jax.random.key(0)).tolist()
      [4.0]
    """
    logits, pull_back = jax.vjp(f, inputs)
    size, width = logits.shape
    if width <= 2 * probes:
        directions = jnp.broadcast_to(jnp.eye(width)[:, None], (width, size, width))
    else:
        directions = jax.random.rademacher(key, (probes, size, width)) / probes**0.5
    squares = jax.lax.map(
        lambda v: squared_jacobian_norms(pull_back, v), directions.astype(logits.dtype)
    )
    return jnp.sqrt(squares.sum(axis=0))


def mixup_hits(f: Model, inputs: PyTree, labels: jax.Array) -> jax.Array:
    """1 or 0 for whether the point halfway to the next example of the class is classified right.

    The result is `[n]`, with NaN for a class's last example. Its `nanmean` is the mixup accuracy.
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
    """`max L(w + δ) − L(w)` over `‖δ‖ ≤ radius`, by projected ascent from a random start.

    It is a lower bound: the best point that the ascent meets. Average it over batches.

    Args:
      loss: maps parameters to the loss of one batch.
      params: any pytree of float arrays.
      key: a PRNG key.
      radius: may be traced, as may `adaptive`.
      adaptive: bound `‖δ / |w|‖` instead.
      norm: `linf` or `l2`.
      steps: of the ascent. Their length falls from the ball's diameter to nothing.

    Examples:
      >>> round(float(sharpness(lambda w: w**2, jnp.array(3.0), jax.random.key(0), 1.0)), 3)
      7.0
    """
    check_choice("norm", norm, ("linf", "l2"))
    check_integer("steps", steps, 1)
    scales = jax.tree.map(lambda w: radius * jnp.where(adaptive, jnp.abs(w), 1), params)

    def loss_at(offset: PyTree) -> jax.Array:
        """`offset` lies in the unit ball."""
        return loss(jax.tree.map(lambda w, s, u: w + s * u, params, scales, offset))

    def steepest(gradient: PyTree) -> PyTree:
        if norm == "linf":
            return jax.tree.map(jnp.sign, gradient)
        return optax.tree.scale(safe_divide(jnp.ones(()), optax.tree.norm(gradient)), gradient)

    def project(offset: PyTree) -> PyTree:
        if norm == "linf":
            return optax.projections.projection_linf_ball(offset)
        return optax.projections.projection_l2_ball(offset)

    def ascend(offset: PyTree, length: jax.Array) -> tuple[PyTree, jax.Array]:
        value, gradient = jax.value_and_grad(loss_at)(offset)
        return project(optax.tree.add_scale(offset, length, steepest(gradient))), value

    # A start near the centre follows the gradient there, and still leaves a stationary point.
    start = optax.tree.scale(0.01, steepest(optax.tree.random_like(key, params)))
    lengths = 2 * (1 - jnp.arange(steps) / steps) ** 2
    offset, values = jax.lax.scan(ascend, start, lengths)
    return jnp.maximum(jnp.maximum(values.max(), loss_at(offset)) - loss(params), 0)


def normalize_logits(logits: jax.Array) -> jax.Array:
    """Divides each row by its standard deviation, so that a loss ignores the logits' scale."""
    return logits * jax.lax.rsqrt(jnp.var(logits, axis=-1, keepdims=True) + 1e-12)


Numbers = Sequence[float] | np.ndarray
RESAMPLES, _LEAST_MODELS = 2000, 10


class Score(NamedTuple):
    """A correlation, and its 95% percentile bootstrap interval. What is undefined is NaN.

    So is an interval from under 10 models, or one of no width: a bootstrap cannot tell those.
    """

    value: float
    low: float
    high: float


def pearson(predictor: Numbers, gap: Numbers) -> Score:
    """Pearson's r. The bootstrap resamples models."""
    return _over_models(scipy.stats.pearsonr, *_checked(predictor, gap))


def kendall(predictor: Numbers, gap: Numbers) -> Score:
    """Kendall's τ-b. The bootstrap resamples models.

    Examples:
      >>> round(kendall([1, 2, 3], [1, 3, 2]).value, 3)
      0.333
    """
    return _over_models(scipy.stats.kendalltau, *_checked(predictor, gap))


def granulated_kendall(
    predictor: Numbers, gap: Numbers, settings: Sequence[Sequence[Hashable]]
) -> Score:
    """The mean over hyperparameters of the mean τ in groups where only that one varies.

    `settings` has a row of hyperparameters for each model (Jiang et al. 2019). A group in which
    the predictor or the gap is constant counts as 0. The bootstrap resamples groups.
    """
    x, y = _checked(predictor, gap)
    if len(settings) != len(x):
        raise InputError(f"Give settings for each of the {len(x)} models, not {len(settings)}.")
    rng, means, resampled = np.random.default_rng(0), [], []
    for axis in range(len(settings[0]) if settings else 0):
        groups = collections.defaultdict(list)
        for model, row in enumerate(settings):
            groups[(*row[:axis], *row[axis + 1 :])].append(model)
        varied = [g for g in groups.values() if len({settings[model][axis] for model in g}) > 1]
        if varied:
            taus = np.nan_to_num([_correlation(scipy.stats.kendalltau, x[g], y[g]) for g in varied])
            means.append(taus.mean())
            resampled.append(rng.choice(taus, (RESAMPLES, len(taus))).mean(axis=1))
    if not means:
        return Score(math.nan, math.nan, math.nan)
    return _score(
        np.mean(means), np.mean(resampled, axis=0)[: RESAMPLES * (len(x) >= _LEAST_MODELS)]
    )


def _checked(predictor: Numbers, gap: Numbers) -> tuple[np.ndarray, np.ndarray]:
    x, y = np.asarray(predictor, float), np.asarray(gap, float)
    if x.ndim != 1 or x.shape != y.shape or not np.isfinite([x, y]).all():
        raise InputError("Give one finite value of the predictor, and one gap, for each model.")
    return x, y


def _over_models(statistic: Callable[..., Any], x: np.ndarray, y: np.ndarray) -> Score:
    if len(x) < _LEAST_MODELS:
        value = float(_correlation(statistic, x, y)) if len(x) > 2 else math.nan
        return Score(value, math.nan, math.nan)
    picks = np.random.default_rng(0).integers(len(x), size=(RESAMPLES, len(x)))
    return _score(_correlation(statistic, x, y), _correlation(statistic, x[picks], y[picks]))


def _score(value: Numbers, resampled: np.ndarray) -> Score:
    defined = resampled[np.isfinite(resampled)]
    low, high = np.percentile(defined, (2.5, 97.5)) if len(defined) else (0, 0)
    low, high = (low, high) if high - low > 1e-9 else (math.nan, math.nan)
    return Score(np.asarray(value).item(), float(low), float(high))


def _correlation(statistic: Callable[..., Any], x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Along the last axis. It is NaN for a constant, of which scipy would warn."""
    with warnings.catch_warnings(action="ignore"):
        return statistic(x, y, axis=-1).statistic
