"""The route that runs a model at a quarter of the nodes, against the paper's procedure."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from sklearn.ensemble import GradientBoostingClassifier

import ed_jax
from ed_jax import EDConfig, InputError, estimate_ed
from ed_jax.core.kernels import interpolation

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X = RNG.normal(size=(40, 8)).astype("f4")
PARAMS = [RNG.normal(size=shape).astype("f4") / 3 for shape in [(8, 64), (64, 5)]]
AUTO, PLAIN = (EDConfig.for_measuring(num_paths=26, kernel=name) for name in ("auto", "plain"))
measure_ed = functools.partial(ed_jax.measure_ed, progress=False)
on_host = functools.partial(measure_ed, on_host=True)


def network(params, x):
    return jax.nn.relu(x @ params[0]) @ params[1]


def rough_in_a_corner(params, x):
    logits = network(params, x)
    return jnp.where(x[:, :1] > 0.7, jnp.round(logits), logits)


@pytest.mark.parametrize("uniform", [False, True])
def test_the_quarters_hold_every_node_and_the_first_is_spread_evenly(uniform):
    for count in (160, 161, 200, 203, 1000):
        quarters = interpolation.node_quarters(count, uniform)
        nodes = ed_jax.sample_nodes(KEY, count, nodes="uniform" if uniform else "chebyshev")
        gaps = np.diff(np.asarray(nodes)[quarters[0]]) * (quarters.shape[1] - 1)
        assert set(quarters.ravel()) == set(range(count))
        assert quarters[0, 0] == 0 and quarters[0, -1] == count - 1
        assert gaps.min() > 0.6 and gaps.max() < 1.4
        assert (quarters[0, :-1] < quarters[1, :-1]).all()
        assert (quarters[1, :-1] < quarters[0, 1:]).all()


@pytest.mark.parametrize("num_quarters", [1, 2])
def test_the_curve_reproduces_polynomials_and_masked_classes(num_quarters):
    alphas = np.asarray(ed_jax.sample_nodes(KEY, 160))
    quarters = interpolation.node_quarters(160, uniform=False)
    truth = np.polynomial.Polynomial(np.random.default_rng(2).normal(size=6))(alphas)
    values = np.stack([truth, np.full(160, -np.inf)], axis=1)
    values[np.setdiff1d(np.arange(160), quarters[:num_quarters])] = 7  # These are never read.
    curve, readings = interpolation.curves(jnp.asarray(alphas), values, num_quarters > 1, False)
    np.testing.assert_allclose(curve[:, 0], truth, atol=1e-4)
    np.testing.assert_allclose(readings[..., 0], [truth[quarters[num_quarters - 1]]] * 3, atol=1e-4)
    assert (curve[:, 1] == -1e9).all()


def test_each_curve_passes_through_its_own_nodes_only():
    first, second = interpolation.node_quarters(200, uniform=True)[:2]
    values = np.random.default_rng(1).normal(size=(200, 1)).astype("f4")

    def exact(readings, nodes):
        return nodes[np.abs(readings - values[nodes])[:, 0] < 1e-5].tolist()

    curve, readings = interpolation.curves(jnp.linspace(0, 1, 200), values, False, True)
    assert exact(curve, np.arange(200)) == exact(readings[0], first) == first.tolist()
    assert exact(readings[1], first) == [*first[::2], 199]
    assert exact(readings[2], first) == [*first[::4], 199]

    curve, readings = interpolation.curves(jnp.linspace(0, 1, 200), values, True, True)
    assert exact(curve, np.arange(200)) == sorted([*first, *second[:-1]])
    assert exact(readings[1], second) == exact(readings[2], second) == []


def test_a_network_takes_a_quarter_of_the_passes():
    auto, plain = (estimate_ed(network, PARAMS, X, KEY, config=config) for config in (AUTO, PLAIN))
    assert (plain.passes == 200).all() and auto.passes.mean() < 200 / 3.5
    assert auto.mean == pytest.approx(float(plain.mean), rel=0.005)
    np.testing.assert_allclose(auto.per_path, plain.per_path, rtol=0.05)


@pytest.mark.thorough_except("estimate-256", "host-256")
@pytest.mark.parametrize("chunk_size", [7, 100, 256, 1000])
@pytest.mark.parametrize(
    "measurer", [estimate_ed, measure_ed, on_host], ids=["estimate", "measure", "host"]
)
def test_rough_paths_are_measured_in_full_however_paths_are_grouped(measurer, chunk_size):
    # On one of these paths, the third and fourth axes nearly tie, so rounding chooses between them.
    quick, full = (dataclasses.replace(config, pca_dim=2) for config in (AUTO, PLAIN))
    plain = estimate_ed(rough_in_a_corner, PARAMS, X, KEY, config=full)
    auto = measurer(rough_in_a_corner, PARAMS, X, KEY, config=quick, chunk_size=chunk_size)
    expected = estimate_ed(rough_in_a_corner, PARAMS, X, KEY, config=quick)
    in_full, depth = np.asarray(expected.passes) == 200, X[np.asarray(plain.pairs), 0].max(axis=1)
    assert in_full[depth > 1].all() and 3 < in_full.sum() < 22
    np.testing.assert_allclose(auto.per_path[in_full], plain.per_path[in_full], rtol=1e-3)
    np.testing.assert_allclose(auto.per_path, expected.per_path, rtol=1e-3)


def test_a_wavy_path_takes_half_of_the_passes():
    def wavy(_, x):
        return jnp.sin(80 * x * jnp.array([[1.0, 0.7, 0.4]]))

    data = np.array([[0.0], [1.0]], "f4")
    auto, plain = (on_host(wavy, None, data, KEY, config=config) for config in (AUTO, PLAIN))
    assert (auto.passes == 100).all()
    np.testing.assert_allclose(auto.per_path, plain.per_path, rtol=0.002)


@pytest.mark.parametrize("chunk_size", [256, 600])
def test_the_passes_that_an_estimate_reports_are_those_that_the_model_made(chunk_size):
    sizes = []

    def counting(params, x):
        sizes.append(len(x))
        return rough_in_a_corner(params, x)

    config = EDConfig.for_measuring(num_paths=24)
    result = on_host(counting, PARAMS, X, KEY, config=config, chunk_size=chunk_size)
    quarter_of_a_group = 50 * (chunk_size // 200)
    assert sizes.count(quarter_of_a_group) * quarter_of_a_group == result.passes.sum()


def test_a_narrow_step_in_a_constant_model_is_not_missed():
    def narrow_step(_, x):
        return np.where(abs(x - 0.5) < 0.008, [[3.0, 0.0]], 0.0)

    data = np.array([[0.0], [1.0]], "f4")
    auto, plain = (on_host(narrow_step, None, data, KEY, config=config) for config in (AUTO, PLAIN))
    assert plain.mean > 0.1
    np.testing.assert_allclose(auto.per_path, plain.per_path, rtol=1e-3)


@pytest.mark.thorough_except("steps")
@pytest.mark.parametrize("kind", ["steps", "ripples", "aliased", "trees"])
def test_rough_models_keep_their_mean(kind):
    if kind == "trees":
        trees = GradientBoostingClassifier(n_estimators=20, random_state=0)
        trees.fit(X, X[:, :3].argmax(axis=1))
    models = {
        "steps": lambda p, x: jnp.round(2 * network(p, x)) / 2,
        "ripples": lambda p, x: network(p, x) + 0.2 * jnp.sin(150 * x[:, :5]),
        "aliased": lambda p, x: x[:, :2] + 0.3 * jnp.sin(2 * np.pi * 49 * x[:, 2:4]),
        "trees": lambda _, x: trees.decision_function(x),
    }
    data = (X > 0).astype("f4") if kind == "aliased" else X  # The even grid is then its period.
    auto, plain = (on_host(models[kind], PARAMS, data, KEY, config=x) for x in (AUTO, PLAIN))
    assert auto.mean == pytest.approx(float(plain.mean), rel=0.015)
    if kind in ("steps", "trees"):
        np.testing.assert_allclose(auto.per_path, plain.per_path, rtol=1e-3)


@pytest.mark.parametrize(
    "keys",
    [{"output": "raw"}, {"degree": 60}, {"num_nodes": 120}, {"weights": jnp.square}],
    ids=" ".join,
)
def test_other_settings_take_every_node(keys):
    config = EDConfig.for_measuring(num_paths=2, **keys)
    assert (on_host(network, PARAMS, X, KEY, config=config).passes == config.num_nodes).all()


@pytest.mark.thorough
def test_positions_masks_context_and_several_forms():
    x, mask = X.reshape(10, 4, 8), np.arange(4) < 1 + np.arange(10)[:, None] % 4

    def tagger(params, x, mask):
        logits = jnp.where(mask[..., None], network(params, x), jnp.nan)
        return {"ed": logits, "ranking": logits}

    def measure(config):
        forms = {"ed": config, "ranking": config.ranking_beside("softmax")}
        return estimate_ed(tagger, PARAMS, x, KEY, where=mask, context=mask, config=forms)

    auto, plain = measure(AUTO), measure(PLAIN)
    assert auto["ed"].passes.mean() < 70
    for name in auto:
        assert auto[name].mean == pytest.approx(float(plain[name].mean), rel=0.005)


@pytest.mark.thorough
def test_it_is_pure_and_differentiable():
    def mean(scale, key, config):
        return estimate_ed(lambda s, x: s * network(PARAMS, x), scale, X, key, config=config).mean

    keys = jax.random.split(KEY, 2)
    auto, plain = (
        jax.jit(jax.vmap(jax.value_and_grad(mean), (None, 0, None)))(1.0, keys, config)
        for config in (AUTO, PLAIN)
    )
    np.testing.assert_allclose(auto, plain, rtol=0.02)


@pytest.mark.thorough
def test_probabilities_and_values_that_are_not_finite_are_still_refused():
    with pytest.raises(InputError, match="already probabilities"):
        on_host(lambda p, x: jax.nn.softmax(9 * network(p, x)), PARAMS, X, KEY, config=AUTO)
    with pytest.raises(InputError, match="NaN or infinite"):
        estimate_ed(lambda p, x: jnp.log(network(p, x)), PARAMS, X, KEY, config=AUTO)


@pytest.mark.thorough
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_under_a_mesh(axis_type):
    expected = estimate_ed(rough_in_a_corner, PARAMS, X, KEY, config=AUTO).per_path
    mesh = jax.make_mesh((4,), ("data",), (axis_type,))
    with jax.set_mesh(mesh):
        params, x = jax.device_put(PARAMS, NamedSharding(mesh, P())), jax.device_put(X, P("data"))
        for measurer in (estimate_ed, measure_ed):
            result = measurer(rough_in_a_corner, params, x, KEY, config=AUTO)
            np.testing.assert_allclose(result.per_path, expected, rtol=1e-3)


@pytest.mark.thorough
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_inside_shard_map():
    def per_path(x):
        return estimate_ed(rough_in_a_corner, PARAMS, x, KEY, config=AUTO).per_path

    mesh = jax.make_mesh((4,), ("data",))
    sharded = jax.shard_map(per_path, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    result = jax.jit(sharded)(jax.device_put(X, NamedSharding(mesh, P("data"))))
    expected = np.concatenate([per_path(shard) for shard in np.split(X, 4)])
    np.testing.assert_allclose(result, expected, rtol=1e-3)
