"""The CPU's route for short paths agrees with LAPACK, and with the method's separate steps."""

import jax
import numpy as np
import pytest
import reference

import ed_jax
from ed_jax.core import jacobi


@pytest.mark.parametrize(("size", "rank"), [(1, 1), (3, 3), (4, 1), (14, 9)])
def test_jacobi_matches_lapack(size, rank):
    factors = np.random.default_rng(size).normal(size=(20, size, rank))
    matrices = factors @ factors.mT
    found = jax.jit(jacobi.eigh)(np.moveaxis(matrices, 0, -1))
    values, vectors = (np.moveaxis(np.asarray(x), -1, 0) for x in found)
    np.testing.assert_allclose(values, np.linalg.eigvalsh(matrices)[:, ::-1], atol=2e-4)
    np.testing.assert_allclose(vectors * values[:, None] @ vectors.mT, matrices, atol=2e-4)
    assert np.abs(vectors.mT @ vectors - np.eye(size)).max() < 1e-5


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
        np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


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
