"""A language model's outputs are measured in bounded memory, with no setting to find."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ed_jax
from ed_jax import EDConfig, estimate_ed
from ed_jax.core.measuring import sizes

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X = (RNG.normal(size=(20, 30, 4)) * np.linspace(0.2, 3, 30)[:, None]).astype("f4")
W = RNG.normal(size=(4, 5)).astype("f4")
MASK = np.arange(30) < RNG.integers(2, 31, size=(20, 1))
CONFIG = EDConfig(num_paths=300, num_nodes=10, degree=4)
measure_ed = functools.partial(ed_jax.measure_ed, progress=False)


def tagger(w, x):
    return x.__array_namespace__().tanh(x) @ w


@pytest.mark.parametrize("last_token_only", [False, True])
def test_fifty_thousand_classes_at_512_positions_fit_a_laptop(last_token_only):
    def model(w, x):
        logits = tagger(w, x)
        return logits.cumsum(axis=1)[:, -1] if last_token_only else logits

    x, w = jax.ShapeDtypeStruct((8, 512, 8), "f4"), jax.ShapeDtypeStruct((8, 50_000), "f4")
    compiled = jax.jit(lambda w, x: estimate_ed(model, w, x, KEY).mean).lower(w, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3e9


@pytest.mark.thorough_except("estimate")
@pytest.mark.parametrize(
    "measurer",
    [estimate_ed, measure_ed, functools.partial(measure_ed, on_host=True)],
    ids=["estimate", "measure", "on host"],
)
def test_a_sample_of_positions_gives_the_mean_over_all(measurer, monkeypatch):
    whole = estimate_ed(tagger, W, X, KEY, where=MASK, config=CONFIG)
    monkeypatch.setattr(sizes, "MAX_NUMBERS", 4 * 10 * 5)  # Four positions of a path.
    batches = []

    def model(w, x):
        batches.append(len(x))
        return tagger(w, x)

    sampled = measurer(model, W, X, KEY, where=MASK, config=CONFIG)
    assert batches[-1] <= 4
    np.testing.assert_allclose(sampled.kept, whole.kept, rtol=1e-6)
    all_kept = np.asarray(whole.kept) <= 4.5 / 30
    assert 5 < all_kept.sum() < 150
    np.testing.assert_allclose(sampled.per_path[all_kept], whole.per_path[all_kept], rtol=1e-3)
    difference = sampled - whole
    assert 0 < abs(difference.mean) < 3 * difference.stderr < 0.1 * whole.mean


def test_every_kept_position_is_sampled_equally_often():
    values = jnp.broadcast_to(jnp.arange(30.0)[None, :, None], (1000, 30, 1))
    where = np.tile(np.arange(30) % 3 > 0, (1000, 1))
    sampled = sizes.keep_positions(values, where, jnp.arange(1000), count=3)
    counts = np.bincount(np.asarray(sampled.values, int).ravel(), minlength=30)
    np.testing.assert_allclose(counts, 150 * where[0], atol=3)


@pytest.mark.thorough
def test_a_report_samples_positions_too(monkeypatch):
    monkeypatch.setattr(sizes, "MAX_NUMBERS", 4 * 10 * 5)
    config = EDConfig(num_paths=8, num_nodes=10, degree=4)
    page = ed_jax.report(lambda w, x: x @ w, W, X, KEY, where=MASK, config=config, progress=False)
    (reading,) = page.readings
    np.testing.assert_allclose(reading.linear.per_path, reading.estimate.per_path, rtol=1e-3)
