"""How well a predictor follows the generalisation gap over a pool of models."""

import collections
import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.stats
from numpy.typing import ArrayLike

from ed_jax.core.errors import InputError

RESAMPLES = 2000


class Score(NamedTuple):
    """A correlation, and its 95% percentile bootstrap interval. What is undefined is NaN."""

    value: float
    low: float
    high: float


def pearson(predictor: ArrayLike, gap: ArrayLike) -> Score:
    """Pearson's r. The bootstrap resamples models."""
    return _over_models(scipy.stats.pearsonr, *_checked(predictor, gap))


def kendall(predictor: ArrayLike, gap: ArrayLike) -> Score:
    """Kendall's τ-b. The bootstrap resamples models.

    Examples:
      >>> round(kendall([1, 2, 3], [1, 3, 2]).value, 3)
      0.333
    """
    return _over_models(scipy.stats.kendalltau, *_checked(predictor, gap))


def granulated_kendall(
    predictor: ArrayLike, gap: ArrayLike, settings: Sequence[Sequence[Hashable]]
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
    return _score(np.mean(means), np.mean(resampled, axis=0))


def _checked(predictor: ArrayLike, gap: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    x, y = np.asarray(predictor, float), np.asarray(gap, float)
    if x.ndim != 1 or x.shape != y.shape or not np.isfinite([x, y]).all():
        raise InputError("Give one finite value of the predictor, and one gap, for each model.")
    return x, y


def _over_models(statistic: Callable[..., Any], x: np.ndarray, y: np.ndarray) -> Score:
    if len(x) < 3:
        return Score(math.nan, math.nan, math.nan)
    picks = np.random.default_rng(0).integers(len(x), size=(RESAMPLES, len(x)))
    return _score(_correlation(statistic, x, y), _correlation(statistic, x[picks], y[picks]))


def _score(value: ArrayLike, resampled: np.ndarray) -> Score:
    defined = resampled[np.isfinite(resampled)]
    low, high = np.percentile(defined, (2.5, 97.5)) if len(defined) else (math.nan, math.nan)
    return Score(np.asarray(value).item(), float(low), float(high))


def _correlation(statistic: Callable[..., Any], x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Along the last axis. It is NaN for a constant, of which scipy would warn."""
    with warnings.catch_warnings(action="ignore"):
        return statistic(x, y, axis=-1).statistic
