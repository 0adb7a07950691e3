"""What an estimate tells of its paths, and measuring several outputs at once."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import reference
import scipy.stats

import ed_jax
from ed_jax import EDConfig, InputError, estimate_ed

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(30, 5)).astype("f4"), RNG.normal(size=(5, 3)).astype("f4")
KEY, CONFIG = jax.random.key(0), EDConfig(num_paths=40, num_nodes=12, degree=5, nodes="uniform")
measure_ed = functools.partial(ed_jax.measure_ed, progress=False)
every_measurer = pytest.mark.parametrize(
    "measurer",
    [estimate_ed, measure_ed, functools.partial(measure_ed, on_host=True)],
    ids=["estimate", "measure", "on host"],
)


def network(w, x):
    return 3 * x.__array_namespace__().tanh(x @ w)


def layers(w, x):
    return {"pre": x @ w, "logits": network(w, x)}


@pytest.fixture(scope="module")
def estimate():
    return estimate_ed(network, W, X, KEY, config=CONFIG)


@every_measurer
def test_pairs_and_spectra_are_those_of_each_path(measurer):
    found, alphas = measurer(network, W, X, KEY, config=CONFIG), np.linspace(0, 1, 12)
    for (i, j), spectrum in zip(np.asarray(found.pairs), found.spectra, strict=True):
        outputs = reference.softmax(network(W, np.outer(alphas, X[i]) + np.outer(1 - alphas, X[j])))
        expected = np.abs(reference.coefficients(alphas, outputs, degree=5)).mean(axis=1)
        np.testing.assert_allclose(spectrum, expected, atol=2e-5)
    assert float(found) == pytest.approx(
        np.mean(np.asarray(found.spectra) @ np.arange(6)), rel=1e-5
    )
    assert found.tail == pytest.approx(np.dot(found.spectrum[4:], [4, 5]) / float(found), 1e-5)


def test_pairs_given_back_measure_the_same_and_set_the_number_of_paths():
    config = dataclasses.replace(CONFIG, nodes="random_cosine")
    first = estimate_ed(network, W, X, KEY, config=config)
    again = measure_ed(network, W, X, KEY, config=config, pairs=first.pairs[:7])
    np.testing.assert_allclose(again.per_path, first.per_path[:7], rtol=1e-4)
    assert again.config.num_paths == 7
    with pytest.raises(InputError, match="fixes the paths"):
        measure_ed(network, W, X, KEY, pairs=first.pairs, target_stderr=0.1)


def test_a_difference_is_paired(estimate):
    other = estimate_ed(network, 1.1 * W, X, KEY, config=CONFIG)
    difference, gaps = other - estimate, np.asarray(other.per_path - estimate.per_path)
    assert float(difference) == pytest.approx(gaps.mean(), rel=1e-4)
    assert difference.stderr == pytest.approx(scipy.stats.sem(gaps), rel=1e-3)
    assert difference.stderr < estimate.stderr / 3
    assert repr(difference).startswith(f"ED difference +{gaps.mean():.4g}"[:20])

    unpaired = estimate_ed(network, W, X, jax.random.key(1), config=CONFIG)
    with pytest.raises(InputError, match="different paths"):
        unpaired - estimate
    assert np.isnan(jax.jit(lambda a, b: (a - b).mean)(unpaired, estimate))


def test_the_most_complex_paths(estimate):
    eds = np.asarray(estimate.per_path)
    assert eds[estimate.most_complex(3)].tolist() == sorted(eds)[:-4:-1]
    masked = estimate._replace(per_path=np.where(np.arange(40) < 2, eds, np.nan))
    assert sorted(masked.most_complex()) == [0, 1]


def test_ed_by_pair_of_classes_matches_pandas(estimate):
    labels = np.array(["dog", "ant", "cat"] * 9 + ["ant", "ant", "yak"])
    table = estimate.by_class(pd.Series(labels, index=np.arange(30)[::-1]))
    ends = np.sort(labels[np.asarray(estimate.pairs)], axis=1)
    groups = pd.Series(np.asarray(estimate.per_path)).groupby(list(ends.T))
    assert table.classes.tolist() == ["ant", "cat", "dog", "yak"]
    for names, eds in groups:
        i, j = np.searchsorted(table.classes, names)
        assert table.mean[i, j] == table.mean[j, i] == pytest.approx(eds.mean(), rel=1e-5)
        assert table.stderr[i, j] == pytest.approx(eds.sem() if len(eds) > 1 else np.inf, rel=1e-4)
        assert table.num_paths[j, i] == len(eds)
    assert np.isnan(table.mean[3, 3]) and np.triu(table.num_paths).sum() == 40
    with pytest.raises(InputError, match="one class for each row"):
        estimate.by_class(labels[:5])


@every_measurer
def test_a_dict_of_outputs_gives_a_dict_of_estimates_from_one_pass(measurer, estimate):
    raw, rows = dataclasses.replace(CONFIG, output="raw", degree=3), []

    def counted(f, w, x):
        jax.debug.callback(lambda x: rows.append(len(x)), x)
        return f(w, x)

    def measure(f, config):
        rows.clear()
        found = measurer(functools.partial(counted, f), W, X, KEY, config=config)
        jax.effects_barrier()
        return found, sum(rows)

    found, work = measure(layers, {"logits": CONFIG, "pre": raw})
    alone, least = measure(lambda w, x: x @ w, raw)
    assert list(found) == ["pre", "logits"] and work == least >= 40 * 12
    np.testing.assert_allclose(found["logits"].per_path, estimate.per_path, rtol=1e-4)
    np.testing.assert_allclose(found["pre"].per_path, alone.per_path, rtol=1e-4)
    assert found["pre"].config == raw


@pytest.mark.parametrize(
    ("f", "config", "message"),
    [
        (layers, {"logits": CONFIG}, "one config for each name"),
        (network, {"logits": CONFIG}, "returns one array"),
        (layers, {"logits": CONFIG, "pre": EDConfig(num_paths=40)}, "same num_nodes"),
        (lambda w, x: {"one": x[:, 0]}, CONFIG, "Output 'one': The softmax"),
        (network, {"num_paths": 3}, "takes an EDConfig"),
    ],
)
def test_outputs_and_configs_must_match(f, config, message):
    with pytest.raises(InputError, match=message):
        estimate_ed(f, W, X, KEY, config=config)


@every_measurer
def test_a_data_frame_is_read_by_position(measurer):
    frame = pd.DataFrame(X, columns=list("abcde"), index=np.arange(30)[::-1])
    frame = frame.assign(a=frame.a > 0, b=(3 * frame.b).astype("int64").astype("Int64"))
    expected = estimate_ed(network, W, frame.to_numpy("f4"), KEY, config=CONFIG).per_path
    for data in (frame, pa.Table.from_pandas(frame.astype(float), preserve_index=False)):
        found = measurer(network, W, data, KEY, config=CONFIG)
        np.testing.assert_allclose(found.per_path, expected, rtol=1e-3)
    with pytest.raises(InputError, match="column 'c' does not hold only numbers"):
        measurer(network, W, frame.assign(c="red"), KEY, config=CONFIG)


def test_an_estimate_prints_its_result_first(estimate):
    assert repr(estimate).startswith(f"ED {estimate.mean:.4g} ± ") and len(str(estimate)) < 80


def test_the_tail_shows_a_low_degree_where_the_residual_does_not():
    def measure(degree):  # The coefficients of tanh(15·t) fall by a tenth with each degree.
        config = EDConfig(num_paths=1, num_nodes=300, degree=degree, output="raw")
        return estimate_ed(
            lambda _, x: jnp.tanh(15 * x), None, np.array([-1.0, 1]), KEY, config=config
        )

    low, high = measure(15), measure(80)
    assert low.mean < 0.85 * high.mean and low.residual < 0.005
    assert low.tail > 0.1 and "not converged" in repr(low)
    assert high.tail < 0.01 and "not converged" not in repr(high)
