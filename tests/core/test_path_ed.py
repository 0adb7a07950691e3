"""One path's ED against independent references, and the paper's two results."""

import functools
import json
import os
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import ed_jax


def value_and_gradient(alphas, outputs, **options):
    f = jax.value_and_grad(functools.partial(ed_jax.path_ed, **options), argnums=1)
    return jax.jit(f)(jnp.asarray(alphas), jnp.asarray(outputs))


def relative_error(actual, expected):
    return np.linalg.norm(actual - np.asarray(expected)) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("nodes", "width", "options"),
    [
        (4, 10, dict(degree=3)),
        (4, 4, dict(degree=2, normalize=True)),
        (6, 2, dict(degree=4)),
        (15, 5, dict(degree=7, pca_dim=0)),
        (15, 5, dict(degree=7, pca_dim=0, normalize=True)),
        (15, 20, dict(degree=7, pca_dim=2, basis="legendre")),
        (15, 5, dict(degree=7, damping=0.5)),
        (9, 3, dict(degree=4, damping=0.0)),
        (64, 4, dict(degree=40)),
    ],
)
def test_matches_numpy_and_finite_differences(nodes, width, options):
    rng = np.random.default_rng(nodes * width)
    alphas = reference.cosine_nodes(rng, nodes)
    outputs = rng.normal(size=(nodes, width)) * 0.7 ** np.arange(width)
    exact = functools.partial(reference.path_ed, alphas, **options)
    value, gradient = value_and_gradient(alphas, outputs, **options)
    assert value.dtype == jnp.float32
    assert value == pytest.approx(exact(outputs), rel=1e-4)
    assert relative_error(gradient, reference.gradient(exact, outputs)) < 1e-3


def test_matches_stored_cases():
    if "ED_JAX_CASES" not in os.environ:
        pytest.skip("needs ED_JAX_CASES, a JSON file of float64 reference values")
    cases = json.loads(pathlib.Path(os.environ["ED_JAX_CASES"]).read_text())
    assert cases
    for case in cases:
        value, gradient = value_and_gradient(case["alphas"], case["outputs"], **case["options"])
        assert value == pytest.approx(case["ed"], rel=1e-4), case["name"]
        if "gradient" in case:
            assert relative_error(gradient, case["gradient"]) < 1e-3, case["name"]


def test_random_training_paths_match_numpy():
    rng = np.random.default_rng(0)
    alphas = np.stack([reference.cosine_nodes(rng, 4) for _ in range(200)])
    outputs = reference.softmax(2 * rng.normal(size=(200, 4, 10)))
    actual = jax.jit(jax.vmap(functools.partial(ed_jax.path_ed, degree=3)))(alphas, outputs)
    expected = [reference.path_ed(a, y, degree=3) for a, y in zip(alphas, outputs, strict=True)]
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_proposition_5_1():
    rng = np.random.default_rng(1)
    alphas, y = reference.cosine_nodes(rng, 12), rng.normal(size=(12, 1))
    t = reference.design(alphas, 5)
    c = np.linalg.solve(t.T @ t, t.T @ y)
    expected = t @ np.linalg.solve(t.T @ t, np.sign(c) * np.arange(6)[:, None])
    _, gradient = value_and_gradient(alphas, y, degree=5, damping=0.0, pca_dim=0)
    assert relative_error(gradient, expected) < 1e-5


def test_theorem_3_1_random_paths_keep_the_order_of_degrees():
    rng = np.random.default_rng(2)
    data = rng.normal(size=(500, 6)).astype(np.float32)
    factors = rng.normal(size=(6, 6)).astype(np.float32) / np.sqrt(6)
    config = ed_jax.EDConfig(num_paths=300, num_nodes=24, degree=9, pca_dim=0, output="raw")

    def polynomial(degree, x):  # A product of `degree` affine functions of six variables.
        return jnp.where(jnp.arange(6)[None] < degree, x @ factors + 0.5, 1).prod(1)[:, None]

    means = []
    for degree in range(1, 6):
        result = ed_jax.estimate_ed(polynomial, degree, data, jax.random.key(0), config=config)
        present = np.flatnonzero(result.spectrum > 1e-4 * result.spectrum.max())
        assert present.max() == degree
        means.append(float(result.mean / result.spectrum.sum()))
    assert means == sorted(means)


@pytest.mark.thorough
@pytest.mark.parametrize("pca_dim", [0, 3])
def test_normalised_ed_orders_polynomial_networks_of_degree_1_2_and_5(pca_dim):
    config = ed_jax.EDConfig(
        num_paths=200, num_nodes=24, degree=8, output="raw", normalize=True, pca_dim=pca_dim
    )

    def network(params, x):
        first, second, degree = params
        return (x @ first) ** degree @ second

    for seed in range(5):
        rng = np.random.default_rng(seed)
        data, first, second = (rng.normal(size=s) for s in ((500, 8), (8, 32), (32, 4)))
        eds = []
        for degree in (1, 2, 5):
            layers = first, second, degree
            eds.append(ed_jax.estimate_ed(network, layers, data, jax.random.key(0), config=config))
        assert eds[0].mean < eds[1].mean < eds[2].mean


def test_pca_ignores_rotation_and_offset_and_scales_linearly():
    rng = np.random.default_rng(3)
    alphas, outputs = reference.cosine_nodes(rng, 8), rng.normal(size=(8, 5))
    rotation = np.linalg.qr(rng.normal(size=(5, 5)))[0]
    ed = jax.jit(functools.partial(ed_jax.path_ed, degree=4))
    plain = float(ed(alphas, outputs))
    assert ed(alphas, 3 * outputs @ rotation + 2) == pytest.approx(3 * plain, rel=1e-4)
    assert ed(1 - alphas, outputs) == pytest.approx(plain, rel=1e-4)


def test_forward_mode_and_second_derivatives():
    rng = np.random.default_rng(4)
    alphas, outputs = reference.cosine_nodes(rng, 5), rng.normal(size=(5, 6)) * 0.5 ** np.arange(6)
    direction = rng.normal(size=outputs.shape)
    with jax.enable_x64():
        gradient = jax.jit(jax.grad(lambda y: ed_jax.path_ed(alphas, y, degree=3)))
        _, curvature = jax.jit(lambda y, v: jax.jvp(gradient, (y,), (v,)))(outputs, direction)
        shift = 1e-6 * direction
        expected = (gradient(outputs + shift) - gradient(outputs - shift)) / 2e-6
        assert relative_error(curvature, expected) < 1e-3


@pytest.mark.parametrize("basis", ["chebyshev", "legendre"])
def test_bases_match_numpy(basis):
    alphas = np.linspace(0, 1, 33)
    actual = ed_jax.basis_matrix(alphas, 40, basis=basis)
    np.testing.assert_allclose(actual, reference.design(alphas, 40, basis), atol=2e-5)


def test_random_nodes_are_uniform_within_their_strata():
    keys = jax.random.split(jax.random.key(0), 2000)
    alphas = np.asarray(jax.vmap(lambda key: ed_jax.sample_nodes(key, 5))(keys), np.float64)
    offsets = np.arccos(1 - 2 * alphas) * 5 / np.pi - np.arange(5)
    assert offsets.min() > -1e-3 and offsets.max() < 1 + 1e-3
    np.testing.assert_allclose(offsets.mean(0), 0.5, atol=0.03)
    np.testing.assert_allclose(np.cov(offsets.T), np.eye(5) / 12, atol=0.01)


def test_fixed_nodes_and_anchors():
    key = jax.random.key(0)
    middle = ed_jax.sample_nodes(key, 6, nodes="chebyshev")
    np.testing.assert_allclose(2 * middle - 1, np.polynomial.chebyshev.chebpts1(6), atol=1e-6)
    anchored, free = ed_jax.sample_nodes(key, 6, anchored=True), ed_jax.sample_nodes(key, 6)
    np.testing.assert_array_equal(anchored, [0, *free[1:-1], 1])


def test_ramp_is_a_quarter_sine_and_an_optax_schedule():
    import optax

    steps = np.arange(15)
    expected = 3 * np.sin(np.pi / 2 * np.minimum(steps / 10, 1))
    np.testing.assert_allclose(jax.vmap(ed_jax.ramp_schedule(3.0, 10))(steps), expected, rtol=1e-6)
    joined = optax.join_schedules([ed_jax.ramp_schedule(3.0, 0), optax.constant_schedule(0)], [5])
    assert [joined(0), joined(6)] == [3, 0]
