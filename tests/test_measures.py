"""Rival predictors against closed forms, and their scores against scipy and hand calculations."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from ed_jax import InputError, measures

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
CURVATURE, WEIGHTS = RNG.uniform(0.1, 3, 12), RNG.normal(size=12)


def quadratic(params):
    return 0.5 * jnp.sum(CURVATURE * jnp.concatenate(params) ** 2)


@pytest.mark.parametrize("adaptive", [False, True])
@pytest.mark.parametrize("weights", [WEIGHTS, 0 * WEIGHTS], ids=["slope", "minimum"])
def test_sharpness_on_a_quadratic(weights, adaptive):
    """Each coordinate moves away from 0 as far as it may."""
    reach = 0.1 * (np.abs(weights) if adaptive else 1)
    expected = np.sum(CURVATURE * (np.abs(weights) * reach + reach**2 / 2))
    params = jnp.split(jnp.asarray(weights), [5])
    measured = measures.sharpness(quadratic, params, KEY, 0.1, adaptive=adaptive)
    assert measured == pytest.approx(expected, rel=1e-4)


def test_l2_sharpness_at_a_minimum_is_half_the_top_eigenvalue():
    rotation = np.linalg.qr(np.random.default_rng(1).normal(size=(4, 4)))[0]
    hessian = rotation @ np.diag([5.0, 2.0, 1.0, 0.0]) @ rotation.T
    measured = measures.sharpness(lambda w: w @ hessian @ w / 2, jnp.zeros(4), KEY, 0.2, norm="l2")
    assert measured == pytest.approx(5 * 0.2**2 / 2, rel=1e-3)


def test_sharpness_finds_a_maximum_inside_the_ball():
    measured = measures.sharpness(lambda w: -jnp.sum((w - 0.4) ** 2), jnp.zeros(3), KEY, 1.0)
    assert measured == pytest.approx(3 * 0.4**2, rel=1e-3)


def test_norms():
    assert measures.l2_norm({"a": jnp.array([3.0]), "b": jnp.array([[4.0]])}) == 5
    x = RNG.normal(size=(200, 3)).astype(np.float32)
    for width, tolerance in ((4, 1e-5), (40, 0.05)):
        w = RNG.normal(size=(3, width)).astype(np.float32)
        exact = np.linalg.norm((1 - np.tanh(x @ w) ** 2)[:, None] * w[None], axis=(1, 2))
        measured = measures.jacobian_norms(lambda x, w=w: jnp.tanh(x @ w), x, KEY)
        assert np.mean(measured**2 / exact**2) == pytest.approx(1, abs=tolerance)
    logits = jnp.asarray(x)
    np.testing.assert_allclose(
        measures.normalize_logits(7 * logits), x / x.std(1, keepdims=True), rtol=1e-4
    )


def test_mixup_accuracy():
    """Class 1 lies outside [−1, 1], so halfway from −3 to 2 is wrong, and from 2 to 4 right."""
    x, labels = jnp.array([-3.0, 0.5, 2.0, -0.5, 4.0]), jnp.array([1, 0, 1, 0, 1])
    hits = measures.mixup_hits(lambda x: jnp.stack([jnp.ones_like(x), abs(x)], 1), x, labels)
    np.testing.assert_array_equal(hits, [1, np.nan, 0, 1, np.nan])


@pytest.mark.parametrize("seed", range(4))
def test_correlations_match_scipy(seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(0, 9, 27)  # With ties.
    y = (x + 3 * rng.normal(size=27)).round()
    assert measures.kendall(x, y).value == pytest.approx(scipy.stats.kendalltau(x, y).statistic)
    score = measures.pearson(x, y)
    assert score.value == pytest.approx(scipy.stats.pearsonr(x, y).statistic)
    method = scipy.stats.BootstrapMethod(method="percentile", rng=rng)
    interval = scipy.stats.pearsonr(x, y).confidence_interval(method=method)
    assert (score.low, score.high) == pytest.approx(interval, abs=0.04)


def test_granulated_kendall_by_hand():
    """Along the first axis the τ are 1, 1 and 1. Along the second they are −1 and −1/3."""
    settings = list(itertools.product("ab", (1, 2, 3), ["fixed"]))
    predictor, gap = [1, 2, 3, 11, 12, 13], [3, 2, 1, 13, 11, 12]
    score = measures.granulated_kendall(predictor, gap, settings)
    assert score.value == pytest.approx((1 - 2 / 3) / 2)
    assert math.isnan(score.low)  # Six models are too few for an interval.
    twice = [(*row, copy) for copy in "xy" for row in settings]  # Along that axis, τ counts as 0.
    score = measures.granulated_kendall(predictor * 2, gap * 2, twice)
    assert tuple(score) == pytest.approx((1 / 9, 0, 2 / 9))


def test_undefined_scores():
    assert math.isnan(measures.pearson([0.1] * 3, [1, 2, 3]).value)
    assert math.isnan(measures.kendall([1, 2], [1, 2]).value)
    assert math.isnan(measures.granulated_kendall([1, 2], [1, 2], [(1, 1), (2, 2)]).value)
    with pytest.raises(InputError, match="finite"):
        measures.pearson([1, 2, math.nan], [1, 2, 3])
