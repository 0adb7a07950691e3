"""The CPU's route for short paths agrees with LAPACK, and with the method's separate steps."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from sklearn.datasets import load_digits

import ed_jax
from ed_jax.core import bases, degree
from ed_jax.core.kernels import jacobi

pytestmark = pytest.mark.optimized
SECOND_COPY = (
    "On a CPU the penalty runs a second copy of pca.py and fit.py, in core/kernels/fused.py. "
    "If you have changed the mathematics in one, change it in the other too."
)


@pytest.mark.parametrize(("size", "rank"), [(1, 1), (3, 3), (4, 1), (14, 9)])
def test_jacobi_matches_lapack(size, rank):
    factors = np.random.default_rng(size).normal(size=(20, size, rank))
    matrices = factors @ factors.mT
    found = jax.jit(jacobi.eigh)(np.moveaxis(matrices, 0, -1))
    values, vectors = (np.moveaxis(np.asarray(x), -1, 0) for x in found)
    np.testing.assert_allclose(values, np.linalg.eigvalsh(matrices)[:, ::-1], atol=2e-4)
    np.testing.assert_allclose(vectors * values[:, None] @ vectors.mT, matrices, atol=2e-4)
    assert np.abs(vectors.mT @ vectors - np.eye(size)).max() < 1e-5


@pytest.mark.thorough_except("15-7")
@pytest.mark.parametrize(
    ("nodes", "degree", "width", "normalize"),
    [(4, 3, 10, False), (15, 7, 40, True), (9, 4, 2, False)],
)
def test_values_and_gradients_match_the_steps_under_nested_vmap(nodes, degree, width, normalize):
    rng = np.random.default_rng(nodes)
    alphas, outputs = reference.cosine_nodes(rng, nodes), rng.normal(size=(2, 3, nodes, width))

    def fused(alphas, outputs):
        return ed_jax.path_ed(alphas, outputs, degree=degree, normalize=normalize)

    def in_steps(alphas, outputs):
        fit = ed_jax.fit_path(alphas, outputs, degree=degree)
        return ed_jax.effective_degree(fit.coefficients, normalize=normalize)

    def results(f):
        over_paths = jax.vmap(jax.vmap(jax.value_and_grad(f, (0, 1)), (None, 0)), (None, 0))
        return jax.tree.leaves(jax.jit(over_paths)(alphas, outputs))

    for found, expected in zip(results(fused), results(in_steps), strict=True):
        tolerance = 1e-3 * np.abs(expected).max()
        np.testing.assert_allclose(found, expected, atol=tolerance, err_msg=SECOND_COPY)


def test_second_derivatives_match_the_steps():
    rng = np.random.default_rng(0)
    alphas, (outputs, change) = reference.cosine_nodes(rng, 4), rng.normal(size=(2, 4, 5))

    def curvature(f):
        return jax.jit(lambda x, change: jax.jvp(jax.grad(f), (x,), (change,))[1])(outputs, change)

    found = curvature(lambda x: ed_jax.path_ed(alphas, x, degree=3))
    expected = curvature(
        lambda x: ed_jax.effective_degree(ed_jax.fit_path(alphas, x, degree=3).coefficients)
    )
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_a_second_call_outside_jit_compiles_nothing(caplog):
    rng = np.random.default_rng(0)
    alphas = reference.cosine_nodes(rng, 4)
    compiled = []
    for outputs in rng.normal(size=(2, 4, 13)):
        caplog.clear()
        with jax.log_compiles():
            ed_jax.path_ed(alphas, outputs, degree=3)
        compiled.append("Compiling" in caplog.text)
    assert compiled == [True, False]


def confident_paths(margin, noise, nodes=4, width=10, count=256, anchored=True):
    """Nodes, logits on a line between two classes, and both classes as rows."""
    rng = np.random.default_rng([margin, noise, nodes, width])
    alphas = np.stack([reference.cosine_nodes(rng, nodes) for _ in range(count)])
    if anchored:
        alphas[:, 0], alphas[:, -1] = 0, 1
    first = rng.integers(width, size=count)
    ends = np.eye(width)[np.stack([first, (first + rng.integers(1, width, count)) % width], 1)]
    logits = np.stack([1 - alphas, alphas], -1) @ (
        margin * ends + noise * rng.normal(size=ends.shape)
    )
    return [x.astype(np.float32) for x in (alphas, logits, ends)]


@functools.partial(jax.jit, static_argnames=("kernel", "anchored", "normalize"))
def gradient_in_logits(alphas, logits, ends, kernel, anchored=True, normalize=False):
    def ed(logits, alphas, ends):
        outputs = jax.nn.softmax(logits)
        if anchored:
            outputs = jnp.concatenate([ends[:1], outputs[1:-1], ends[1:]])
        degree = min(len(alphas) - 1, 7)
        return ed_jax.path_ed(alphas, outputs, degree=degree, normalize=normalize, kernel=kernel)

    return jax.vmap(jax.grad(ed))(logits, alphas, ends)


def errors(gradient, *arrays, spare=0):
    """The relative errors of both routes against the plain one in float64.

    The `spare` worst rows are left out.
    """
    with jax.enable_x64():
        wide = jax.tree.map(lambda x: np.asarray(x, float) if x.dtype == "f4" else x, arrays)
        exact = np.asarray(gradient(*wide, kernel="plain"))
    assert exact.dtype == np.float64
    for kernel in ("auto", "plain"):
        gaps = (np.asarray(gradient(*arrays, kernel=kernel)) - exact).reshape(len(exact), -1)
        rows = np.sort(np.linalg.norm(gaps, axis=1))[: len(exact) - spare]
        yield np.linalg.norm(rows) / np.linalg.norm(exact)


@pytest.mark.parametrize(("margin", "noise"), [(8, 0), (14, 1), (30, 1), (40, 1), (60, 1)])
def test_the_gradient_is_right_where_the_model_is_confident(margin, noise):
    tuned, plain = errors(gradient_in_logits, *confident_paths(margin, noise))
    assert tuned < 0.01 and plain < 0.01


def kinks(nodes):
    """On how many of 64 paths a coefficient within rounding of 0 may take the other sign.

    That happens in either route, and the processor decides where. On these smooth paths it is
    rare at a low degree. At degree 7 the last coefficients are often 1e-7 of the first.
    """
    return 1 if nodes < 8 else 10


# The route decomposes the rows if `width >= nodes`, and else the columns.
SWEEP = [
    (3, 2, True, True), (3, 10, False, False), (4, 3, True, False), (4, 4, False, True),
    (4, 1000, True, True), (6, 100, True, False), (9, 5, False, False), (16, 1000, False, True),
    (16, 10, True, True), (15, 37, True, False),
]  # fmt: skip


@pytest.mark.thorough_except("4-3-", "4-1000-", "16-10-")
@pytest.mark.parametrize(("nodes", "width", "anchored", "normalize"), SWEEP)
def test_the_routes_agree_at_every_margin(nodes, width, anchored, normalize):
    gradient = functools.partial(gradient_in_logits, anchored=anchored, normalize=normalize)
    for margin in (0, 4, 8, 14, 20, 30, 40, 60):
        for noise in (0, 1) if margin else (1,):
            paths = confident_paths(margin, noise, nodes, width, 64, anchored)
            tuned, plain = errors(gradient, *paths, spare=kinks(nodes))
            assert tuned < 0.01 + 2 * plain, (margin, noise)


@pytest.mark.thorough_except("4-3-", "4-1000-", "16-10-")
@pytest.mark.parametrize(("nodes", "width", "anchored", "normalize"), SWEEP[::2] + SWEEP[7:8])
def test_the_accelerators_route_agrees_at_every_margin(nodes, width, anchored, normalize):
    @jax.jit
    @jax.vmap
    def rotating(alphas, logits, ends):
        def ed(logits):
            outputs = jax.nn.softmax(logits)
            if anchored:
                outputs = jnp.concatenate([ends[:1], outputs[1:-1], ends[1:]])
            terms = bases.path_design(alphas, min(nodes - 1, 7), "chebyshev", "linear")
            head = degree.FitSettings(1e-6, 3, normalize)
            return degree.fit_and_ed(terms, outputs, head, jacobi.eigh_in_fixed_steps)[1]

        return jax.grad(ed)(logits)

    def gradient(*paths, kernel):
        options = {"kernel": kernel, "anchored": anchored, "normalize": normalize}
        return rotating(*paths) if kernel == "auto" else gradient_in_logits(*paths, **options)

    for margin in (0, 4, 8, 14, 20, 30, 40, 60):
        for noise in (0, 1) if margin else (1,):
            paths = confident_paths(margin, noise, nodes, width, 64, anchored)
            tuned, plain = errors(gradient, *paths, spare=kinks(nodes))
            assert tuned < 0.01 + 2 * plain, (margin, noise)


@pytest.mark.thorough
def test_the_routes_agree_on_a_trained_model():
    images, labels = load_digits(return_X_y=True)
    images, rng = (images / 16).astype(np.float32), np.random.default_rng(0)
    params = [
        rng.normal(size=(64, 128)).astype("f4") / 8,
        rng.normal(size=(128, 10)).astype("f4") / 11,
    ]
    optimizer = optax.adam(1e-2)

    def network(params, x):
        return jax.nn.relu(x @ params[0]) @ params[1]

    def step(carry, _):
        def loss(params):
            logits = network(params, images)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    (params, _), _ = jax.lax.scan(step, (params, optimizer.init(params)), length=1500)
    top = np.sort(network(params, images))
    assert np.median(top[:, -1] - top[:, -2]) > 12

    @functools.partial(jax.jit, static_argnames="kernel")
    def gradient(params, paths, kernel):
        def penalty(params):
            config = ed_jax.EDConfig(kernel=kernel)
            return ed_jax.paths_ed(functools.partial(network, params), paths, config=config).mean()

        return jnp.concatenate([part.ravel() for part in jax.grad(penalty)(params)])

    for seed in range(40):
        batch = rng.choice(len(images), 128, replace=False)
        paths = ed_jax.sample_paths(images[batch], jax.random.key(seed), targets=labels[batch])
        tuned, plain = errors(gradient, params, paths)
        assert tuned < 0.01 + 2 * plain, seed


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_only_the_plain_kernel_calls_a_solver(platform):
    def program(kernel):
        config, x = ed_jax.EDConfig(kernel=kernel), np.eye(4, dtype=np.float32)
        penalty = jax.jit(lambda x: ed_jax.ed_penalty(jnp.sin, x, jax.random.key(0), config=config))
        return penalty.trace(x).lower(lowering_platforms=(platform,)).as_text()

    solver = re.compile("lapack|solver_syev|@Eigh")
    assert solver.search(program("plain")) and not solver.search(program("auto"))
