"""The effective degree of one path."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ed_jax.core.bases import basis_matrix
from ed_jax.core.config import check_enough_nodes
from ed_jax.core.errors import InputError
from ed_jax.core.fit import fit_coefficients
from ed_jax.core.numerics import magnitude, matmul, safe_divide, unit_scale, upcast
from ed_jax.core.pca import pca_scores


class PathFit(NamedTuple):
    """Polynomials fitted to one path, for each of its `m` outputs or principal axes."""

    coefficients: jax.Array  # [K + 1, m]
    values: jax.Array  # [r, m]: what was fitted, after PCA.
    fitted: jax.Array  # [r, m]: the polynomials at the nodes.


def fit_path(
    alphas: ArrayLike,
    outputs: ArrayLike,
    *,
    degree: int,
    damping: float = 1e-6,
    pca_dim: int = 3,
    basis: str = "chebyshev",
) -> PathFit:
    """Reduces one path's outputs by PCA and fits polynomials. Arguments as for `path_ed`."""
    alphas, outputs = upcast(alphas), upcast(outputs)
    if alphas.ndim != 1 or outputs.ndim != 2 or len(alphas) != len(outputs):
        raise InputError(
            f"One path has alphas [r] and outputs [r, C], not {list(alphas.shape)} and "
            f"{list(outputs.shape)}. Use jax.vmap for many paths, and [:, None] for one output."
        )
    check_enough_nodes(len(alphas), degree)
    values = pca_scores(outputs, pca_dim)
    design = basis_matrix(alphas.astype(jnp.result_type(alphas, outputs)), degree, basis=basis)
    coefficients = fit_coefficients(design, values, damping=damping)
    return PathFit(coefficients, values, matmul(design, coefficients))


def effective_degree(coefficients: ArrayLike, *, normalize: bool = False) -> jax.Array:
    """`Σ_k k·|c_k|`, averaged over the outputs.

    Args:
      coefficients: `[K + 1, m]`.
      normalize: return `Σ k·|c_k| / Σ |c_k|` instead, with both sums over all outputs.
        It is 0 if every coefficient is.

    >>> float(effective_degree(jnp.array([[9.0], [1.0], [-2.0]])))
    5.0
    """
    sizes = magnitude(upcast(coefficients))
    chex.assert_rank(sizes, 2)
    degrees = jnp.arange(len(sizes), dtype=sizes.dtype)[:, None]
    if not normalize:
        return jnp.sum(degrees * sizes) / sizes.shape[1]
    sizes, _ = unit_scale(sizes)
    return safe_divide(jnp.sum(degrees * sizes), jnp.sum(sizes))


def path_ed(
    alphas: ArrayLike,
    outputs: ArrayLike,
    *,
    degree: int,
    damping: float = 1e-6,
    pca_dim: int = 3,
    basis: str = "chebyshev",
    normalize: bool = False,
) -> jax.Array:
    """The effective degree of one path. Use `jax.vmap` for many.

    Reference: Zhang et al., "Quantifying and Optimizing Simplicity via Polynomial
    Representations", ICML 2026, arXiv 2605.29823.

    Args:
      alphas: the nodes `[r]`, in [0, 1].
      outputs: the function's values there, `[r, C]`.
      degree: `K`, the degree of the fit; less than `r`.
      damping: `ε` in `(TᵀT + εI) c = Tᵀy`.
      pca_dim: how many principal axes to fit; 0 fits the outputs themselves.
      basis: `chebyshev` or `legendre`.
      normalize: divide by `Σ |c_k|`, which removes the outputs' scale.

    Returns:
      A scalar: float64 for float64 input, and otherwise float32.

    >>> alphas = jnp.linspace(0, 1, 8)
    >>> t = 2 * alphas[:, None] - 1
    >>> round(float(path_ed(alphas, 4 * t**3 - 3 * t, degree=5)), 3)  # T_3 itself.
    3.0
    """
    fit = fit_path(alphas, outputs, degree=degree, damping=damping, pca_dim=pca_dim, basis=basis)
    return effective_degree(fit.coefficients, normalize=normalize)
