"""ED in float64 NumPy, straight from its definition. It shares no code with the library."""

import numpy as np
from numpy.polynomial import chebyshev, legendre


def design(alphas, degree, basis="chebyshev"):
    if callable(basis):
        return basis(np.asarray(alphas, np.float64), degree)
    vander = chebyshev.chebvander if basis == "chebyshev" else legendre.legvander
    return vander(2 * np.asarray(alphas, np.float64) - 1, degree)


def coefficients(alphas, outputs, *, degree, damping=1e-6, pca_dim=3, basis="chebyshev"):
    y = np.asarray(outputs, np.float64)
    if pca_dim:
        u, s, _ = np.linalg.svd(y - y.mean(0), full_matrices=False)
        y = (u * s)[:, : min(pca_dim, y.shape[1], len(y) - 1)]
    t = design(alphas, degree, basis)
    return np.linalg.solve(t.T @ t + damping * np.eye(degree + 1), t.T @ y)


def path_ed(alphas, outputs, *, normalize=False, weights=lambda k: k, **options):
    sizes = np.abs(coefficients(alphas, outputs, **options))
    weighted = (weights(np.arange(len(sizes))) @ sizes).sum()
    return weighted / (sizes.sum() if normalize else sizes.shape[1])


def gradient(f, x, step=1e-6):
    """Central differences."""
    x = np.asarray(x, np.float64)
    shifts = step * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(f(x + shift) - f(x - shift)) / (2 * step) for shift in shifts], x.shape)


def cosine_nodes(rng, count):
    return (1 - np.cos((np.arange(count) + rng.random(count)) * np.pi / count)) / 2


def softmax(logits):
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)
