"""`estimate_ed` and `measure_ed`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import compilations, compiling_nothing

from ed_jax import EDConfig, InputError, estimate_ed, measure_ed
from ed_jax.core.measuring import sizes

RNG = np.random.default_rng(0)
DATA = RNG.normal(size=(200, 6)).astype(np.float32)
PARAMS = (
    RNG.normal(size=(6, 256)).astype(np.float32),
    RNG.normal(size=(256, 4)).astype(np.float32) / 8,
)
CONFIG = EDConfig.for_measuring(num_paths=25, num_nodes=16, degree=7)


def key(seed=0):
    return jax.random.key(seed)


def network(params, x):
    return jnp.tanh(x @ params[0]) @ params[1]


def test_spectrum_and_residual_of_a_known_polynomial():
    # Between −1 and 1, x³ = (3·T₁ + T₃) / 4. A line misses T₃, a tenth of the variance.
    data = np.array([[-1.0], [1.0]])
    config = EDConfig(num_paths=3, num_nodes=32, degree=4, nodes="chebyshev", output="raw")
    full = estimate_ed(lambda p, x: x**p, 3, data, key(), config=config)
    np.testing.assert_allclose(full.spectrum, [0, 0.75, 0, 0.25, 0], atol=1e-5)
    assert full.mean == pytest.approx(1.5, rel=1e-5) and full.residual < 1e-9
    line = estimate_ed(
        lambda p, x: x**p, 3, data, key(), config=dataclasses.replace(config, degree=1)
    )
    assert line.residual == pytest.approx(0.1, rel=1e-4)


@pytest.mark.thorough_except("7", "50")
@pytest.mark.parametrize("chunk_size", [1, 7, 50, 10_000])
def test_chunks_bound_the_batch_and_do_not_change_the_result(chunk_size):
    seen = []

    def counting(params, x):
        seen.append(len(x))
        return network(params, x)

    result = estimate_ed(counting, PARAMS, DATA, key(), config=CONFIG, chunk_size=chunk_size)
    expected = estimate_ed(network, PARAMS, DATA, key(), config=CONFIG)
    assert max(seen) <= chunk_size
    np.testing.assert_allclose(result.per_path, expected.per_path, rtol=1e-4)


@pytest.mark.thorough
def test_a_path_is_the_same_among_few_paths_and_among_many():
    def per_path(num_paths):
        config = EDConfig.for_measuring(num_paths=num_paths, output="raw")
        data = np.arange(12.0).reshape(6, 2)
        return estimate_ed(lambda _, x: jnp.sin(30 * x), None, data, key(), config=config).per_path

    np.testing.assert_allclose(per_path(700)[:5], per_path(5), rtol=1e-3)


@pytest.mark.thorough
def test_ten_times_the_paths_need_no_more_memory_than_their_results():
    def peak(num_paths):
        config = EDConfig.for_measuring(num_paths=num_paths)
        estimate = jax.jit(functools.partial(estimate_ed, network, config=config))
        memory = estimate.lower(PARAMS, DATA, key()).compile().memory_analysis()
        # The result has a spectrum for each path, and is gathered in a buffer of its own size.
        work = memory.temp_size_in_bytes - memory.output_size_in_bytes
        return work + memory.argument_size_in_bytes

    assert peak(4000) <= 1.2 * peak(400)


@pytest.mark.thorough
def test_standard_error_agrees_with_the_spread_over_keys():
    results = [estimate_ed(network, PARAMS, DATA, key(i), config=CONFIG) for i in range(200)]
    spread = np.std([result.mean for result in results], ddof=1)
    assert np.mean([result.stderr for result in results]) == pytest.approx(spread, rel=0.15)


@pytest.mark.parametrize("estimate", [estimate_ed, functools.partial(measure_ed, progress=False)])
def test_compiles_once_for_params_of_one_shape(estimate):
    scaled = [jax.tree.map(lambda w, s=s: s * w, PARAMS) for s in (0.1, 1, 2)]
    with compilations() as first:
        low = estimate(lambda p, x: -network(p, x), scaled[0], DATA, key(), config=CONFIG)
    with compiling_nothing():
        middle, high = (
            estimate(lambda p, x: -network(p, x), p, DATA, key(), config=CONFIG) for p in scaled[1:]
        )
    assert first and low.mean < middle.mean < high.mean


def test_works_under_jit_and_vmap_and_keeps_its_config():
    estimate = functools.partial(estimate_ed, network, PARAMS, DATA, config=CONFIG)
    both = jax.jit(jax.vmap(estimate))(jnp.stack([key(0), key(1)]))
    assert both.config == CONFIG
    assert both.mean[1] == pytest.approx(float(estimate(key(1)).mean), rel=1e-4)


def test_embedding_moves_the_paths():
    tokens = np.arange(len(DATA))
    expected = estimate_ed(network, PARAMS, DATA, key(), config=CONFIG)
    embedded = estimate_ed(
        network, PARAMS, tokens, key(), config=CONFIG, embed=lambda p, ids: jnp.asarray(DATA)[ids]
    )
    np.testing.assert_allclose(embedded.per_path, expected.per_path, rtol=1e-4)


def test_measuring_on_all_devices_finds_the_same_paths(capsys):
    expected = estimate_ed(network, PARAMS, DATA, key(), config=CONFIG)
    source = [{"image": row, "name": "x"} for row in DATA]
    result = measure_ed(
        network, PARAMS, source, key(), config=CONFIG, chunk_size=40, transform=lambda e: e["image"]
    )
    np.testing.assert_allclose(result.per_path, expected.per_path, rtol=1e-4)
    assert "path" in capsys.readouterr().err


@pytest.mark.parametrize("has_params", [True, False])
def test_measuring_on_one_device_uses_that_device_alone(has_params):
    expected = estimate_ed(network, PARAMS, DATA, key(), config=CONFIG)
    device, used = jax.devices()[-1], set()

    def model(params, x):
        jax.debug.inspect_array_sharding(x, callback=lambda where: used.update(where.device_set))
        return network(params if has_params else PARAMS, x)

    params = PARAMS if has_params else None
    result = measure_ed(model, params, DATA, key(), config=CONFIG, devices=[device])
    np.testing.assert_allclose(result.per_path, expected.per_path, rtol=1e-4)
    assert used == {device}


@pytest.mark.thorough_except("rbg")
@pytest.mark.parametrize("generator", ["rbg", "unsafe_rbg"], ids=["rbg", "unsafe"])
def test_paths_of_another_generator_do_not_depend_on_their_grouping(generator, monkeypatch):
    other_key = jax.random.key(0, impl=generator)
    at_once = estimate_ed(network, PARAMS, DATA, other_key, config=CONFIG)
    monkeypatch.setattr(sizes, "MAX_NODES_DRAWN", 5 * CONFIG.num_nodes)
    in_fives = measure_ed(network, PARAMS, DATA, other_key, config=CONFIG, progress=False)
    np.testing.assert_allclose(in_fives.per_path, at_once.per_path, rtol=1e-4)


def test_a_key_of_raw_bits_draws_the_same_paths():
    typed, raw = (
        estimate_ed(network, PARAMS, DATA, new_key(3), config=CONFIG).per_path
        for new_key in (jax.random.key, jax.random.PRNGKey)
    )
    np.testing.assert_array_equal(typed, raw)


def test_measuring_goes_on_to_a_target():
    measure = functools.partial(measure_ed, network, PARAMS, DATA, key(), config=CONFIG)
    result = measure(target_relative_stderr=0.03)
    assert result.stderr <= 0.03 * result.mean
    assert 25 < result.config.num_paths == len(result.per_path) < 1000
    assert measure(target_stderr=1e-9, max_paths=60).config.num_paths == 60


def test_refusals():
    with pytest.raises(InputError, match="for_measuring"):
        estimate_ed(network, PARAMS, DATA, key(), config=EDConfig())
    with pytest.raises(InputError, match="chunk_size"):
        estimate_ed(network, PARAMS, DATA, key(), chunk_size=0)
    with pytest.raises(InputError, match="Example 1 holds NaN"):
        measure_ed(network, PARAMS, [DATA[0], np.nan * DATA[1]], key(), config=CONFIG)
    with pytest.raises(InputError, match="model gave NaN"):
        measure_ed(network, (PARAMS[0], np.nan * PARAMS[1]), DATA, key(), config=CONFIG)


def test_another_number_of_rows_does_not_compile_the_model_again():
    def model(_, x):
        return jnp.sin(3 * x)

    data = np.random.default_rng(0).normal(size=(30, 4)).astype(np.float32)
    config = EDConfig.for_measuring(num_paths=5, num_nodes=8, degree=3)
    estimate_ed(model, None, data, jax.random.key(0), config=config)
    with compilations() as names:
        estimate_ed(model, None, data[:17], jax.random.key(0), config=config)
    assert names == ["jit(_take_rows)"]
