"""The method's parts as functions, and rules of pairing, against float64 NumPy."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from scipy.spatial.distance import cdist

import ed_jax
from ed_jax import EDConfig, InputError, ed_penalty, estimate_ed
from ed_jax.core import bases, degree
from ed_jax.core.kernels import jacobi

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(12, 5)).astype("f4"), RNG.normal(size=(5, 4)).astype("f4")
LABELS, KEY = np.arange(12) % 4, jax.random.key(0)
PAIRS = np.array([[0, 5], [7, 2], [7, 11]])
measure_ed = functools.partial(ed_jax.measure_ed, progress=False)
MEASURERS = [estimate_ed, measure_ed, functools.partial(measure_ed, on_host=True)]


# Each of these works on NumPy's arrays too, and so serves the reference in float64.
def network(w, x):
    return 2 * x.__array_namespace__().tanh(x @ w)


def bent(x1, x2, alphas):
    t = alphas[:, None]
    return t * x1[None] + (1 - t) * x2[None] + t * (1 - t) * (x1 * x2)[None]


def cosines(alphas, degree):
    return alphas.__array_namespace__().cos(np.pi * alphas[:, None] * np.arange(degree + 1)[None])


PARTS = {
    "path": bent,
    "nodes": lambda key, r: np.linspace(0.95, 0.1, r) ** 1.5,
    "basis": cosines,
    "weights": lambda k: k**2 + 0.5,
}


def reference_eds(config, w=W, anchored=False):
    nodes = config.nodes if callable(config.nodes) else lambda _, r: np.linspace(0, 1, r)
    alphas = np.sort(nodes(None, config.num_nodes))
    if anchored:
        alphas[[0, -1]] = 0, 1
    options = {"degree": config.degree, "basis": config.basis, "normalize": config.normalize}
    options |= {"weights": config.weights} if callable(config.weights) else {}
    found = []
    for i, j in PAIRS:
        x1, x2 = X[i].astype(float), X[j].astype(float)
        line = np.outer(alphas, x1) + np.outer(1 - alphas, x2)
        points = config.path(x1, x2, alphas) if callable(config.path) else line
        outputs = reference.softmax(network(np.asarray(w, float), points))
        if anchored:
            outputs[[0, -1]] = np.eye(4)[LABELS[[j, i]]]
        found.append(reference.path_ed(alphas, outputs, **options))
    return np.array(found)


@pytest.mark.thorough_except("weights", "all")
@pytest.mark.parametrize("part", [*PARTS, "all"])
def test_one_function_changes_the_penalty_and_the_measure_alike(part):
    usual = EDConfig(num_nodes=7, degree=4, nodes="uniform")
    config = dataclasses.replace(usual, **(PARTS if part == "all" else {part: PARTS[part]}))
    expected = reference_eds(config)
    assert abs(expected.mean() / reference_eds(usual).mean() - 1) > 0.01
    for kernel in ("auto", "plain"):
        own = dataclasses.replace(config, kernel=kernel)
        found = jax.jit(
            lambda w, own=own: ed_penalty(lambda x: network(w, x), X, KEY, pairs=PAIRS, config=own)
        )(W)
        assert found == pytest.approx(expected.mean(), rel=1e-4)
    for measurer in MEASURERS:
        estimate = measurer(network, W, X, KEY, pairs=PAIRS, config=config)
        np.testing.assert_allclose(estimate.per_path, expected, rtol=1e-4)


@pytest.mark.thorough_except("auto-False")
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("kernel", ["auto", "plain"])
def test_the_gradient_of_an_anchored_variant(kernel, normalize):
    config = EDConfig(num_nodes=6, kernel=kernel, normalize=normalize, **PARTS)

    def penalty(w):
        f = functools.partial(network, w)
        return ed_penalty(f, X, KEY, targets=LABELS, pairs=PAIRS, config=config)

    expected = reference.gradient(lambda w: reference_eds(config, w, anchored=True).mean(), W)
    np.testing.assert_allclose(jax.jit(jax.grad(penalty))(W), expected, atol=2e-3 * expected.max())


def test_the_accelerators_route_takes_the_same_parts():
    alphas, outputs = reference.cosine_nodes(RNG, 6), RNG.normal(size=(6, 4))
    design = bases.path_design(jnp.asarray(alphas), 3, cosines, PARTS["weights"])
    _, found = degree.fit_and_ed(
        design, outputs, degree.FitSettings(1e-6, 3), jacobi.eigh_in_fixed_steps
    )
    options = {"degree": 3, "basis": cosines, "weights": PARTS["weights"]}
    assert found == pytest.approx(reference.path_ed(alphas, outputs, **options), rel=1e-4)


@pytest.mark.thorough
def test_a_part_can_be_mapped_over_and_differentiated():
    def penalty(power):
        config = EDConfig(nodes="uniform", weights=lambda k: (k + 1) ** power)
        return ed_penalty(lambda x: network(W, x), X, KEY, pairs=PAIRS, config=config)

    def exact(power):
        return reference_eds(EDConfig(nodes="uniform", weights=lambda k: (k + 1) ** power)).mean()

    powers = np.array([1.0, 2.0])
    np.testing.assert_allclose(jax.jit(jax.vmap(penalty))(powers), [exact(1), exact(2)], rtol=1e-4)
    assert jax.jit(jax.grad(penalty))(2.0) == pytest.approx(reference.gradient(exact, 2.0), 1e-3)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"path": lambda a, b, t: a}, r"function for path must return the shape \[2"),
        ({"path": lambda a, b, t: ed_jax.interpolate(b, a, t)}, "swap the two"),
        ({"nodes": lambda key, r: jnp.zeros(r + 1)}, r"function for nodes.*\[4\]"),
        ({"nodes": lambda key, r: jnp.linspace(-1, 1, r)}, r"lie in \[0, 1\]"),
        ({"basis": lambda alphas, degree: jnp.ones((len(alphas), degree))}, r"basis.*\[4, 4\]"),
        ({"weights": lambda k: 1.0}, r"weights.*\[4\]"),
    ],
)
def test_a_wrong_part_is_named(part, message):
    with pytest.raises(InputError, match=message):
        ed_penalty(lambda x: network(W, x), X, KEY, targets=LABELS, config=EDConfig(**part))


@pytest.mark.parametrize("pairs", [[0, 1], [[0, 1, 2]], [[0.0, 1.0]], np.zeros((0, 2), int)])
def test_pairs_must_be_rows(pairs):
    with pytest.raises(InputError, match=r"integers \[P, 2\]"):
        estimate_ed(network, W, X, KEY, pairs=pairs)


@pytest.mark.parametrize("within", [True, False])
def test_rules_by_class_reach_every_such_pair_and_no_other(within):
    labels = np.array([2, 0, 2, 5, 0, 2, 9])
    rule = ed_jax.pairs_within_class if within else ed_jax.pairs_across_classes
    pairs = rule(labels, KEY, 2000)
    allowed = {(i, j) for i, j in np.ndindex(7, 7) if i != j and (labels[i] == labels[j]) == within}
    assert set(map(tuple, pairs.tolist())) == allowed
    np.testing.assert_array_equal(rule(labels.astype(str), KEY, 2000), pairs)
    np.testing.assert_array_equal(jax.jit(rule, static_argnums=2)(labels, KEY, 2000), pairs)


def test_nearest_pairs_match_scipy_and_pass_over_copies():
    x = np.concatenate([X, X[:3], X[:4] / 100 + 1e4]).astype("f4")
    first, second = np.asarray(ed_jax.nearest_pairs({"a": x[:, :2], "b": x[:, 2:]}, KEY, 200)).T
    distances = cdist(x, x)
    nearest = np.where(distances > 0, distances, np.inf).min(axis=1)
    np.testing.assert_allclose(distances[first, second], nearest[first])
    assert len(set(first)) == len(x)


@pytest.mark.parametrize(
    ("rule", "values"),
    [
        (ed_jax.pairs_within_class, np.arange(12)),
        (ed_jax.pairs_across_classes, np.zeros(12, int)),
        (ed_jax.nearest_pairs, np.ones((12, 2))),
    ],
)
def test_a_rule_with_no_pair_to_give_is_refused_or_gives_nan(rule, values):
    def penalty(values):
        return ed_penalty(lambda x: network(W, x), X, KEY, pairs=rule(values, KEY, 6))

    with pytest.raises(InputError, match="examples"):
        penalty(values)
    assert np.isnan(jax.jit(penalty)(values))
