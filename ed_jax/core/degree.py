"""The effective degree of one path: PCA, the fit, and the weighted sum of its coefficients."""

import functools
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ed_jax.core.bases import (
    Basis,
    Design,
    Weights,
    check_enough_nodes,
    degree_weights,
    path_design,
)
from ed_jax.core.errors import InputError, check_choice, check_integer, check_number
from ed_jax.core.fit import fit_coefficients
from ed_jax.core.kernels import tuned
from ed_jax.core.numerics import magnitude, matmul, safe_divide, unit_scale, upcast
from ed_jax.core.pca import Solver, library_eigh, scores_by
from ed_jax.core.sharding import with_auto_sharding

KERNELS = ("auto", "plain")


class PathFit(NamedTuple):
    """Polynomials fitted to one path, for each of its `m` outputs or principal axes."""

    coefficients: jax.Array  # [K + 1, m]
    values: jax.Array  # [r, m]: what was fitted, after PCA.
    fitted: jax.Array  # [r, m]: the polynomials at the nodes.


class FitSettings(NamedTuple):
    """The settings of `path_ed` that are plain values, and so can be static under `jax.jit`."""

    damping: float
    pca_dim: int
    normalize: bool = False
    kernel: str = "plain"

    @classmethod
    def from_config(cls, config: Any) -> "FitSettings":
        """Takes them from an `EDConfig`."""
        return cls(config.damping, config.pca_dim, config.normalize, config.kernel)


def fit_and_ed(
    design: Design, outputs: jax.Array, settings: FitSettings, solver: Solver = library_eigh
) -> tuple[PathFit, jax.Array]:
    """The paper's last three steps for one path's outputs `[r, C]`: PCA, the fit, and ED."""
    scores = scores_by(solver, outputs, settings.pca_dim)
    coefficients = fit_coefficients(design.matrix, scores, damping=settings.damping)
    ed = weighted_size(coefficients, design.weights, settings.normalize)
    return PathFit(coefficients, scores, matmul(design.matrix, coefficients)), ed


def weighted_size(coefficients: jax.Array, weights: jax.Array, normalize: bool) -> jax.Array:
    """`Σ_k w_k·|c_k|` for coefficients `[K + 1, m]`, divided by `m` or by `Σ |c_k|`."""
    sizes = magnitude(coefficients)
    if not normalize:
        return jnp.sum(weights[:, None] * sizes) / sizes.shape[1]
    sizes, _ = unit_scale(sizes)
    return safe_divide(jnp.sum(weights[:, None] * sizes), jnp.sum(sizes))


@functools.partial(jax.jit, static_argnames="settings")  # Or each eager call would compile again.
def path_ed_from_design(design: Design, outputs: jax.Array, settings: FitSettings) -> jax.Array:
    """Returns the ED of one path's outputs `[r, C]`, given the basis at its nodes.

    The value is always that of `fit_and_ed`. A short path may get it from a faster kernel, which is
    handed the plain computation too, for the derivatives that it does not have itself.
    """

    def plain(design: Design, outputs: jax.Array, solver: Solver = library_eigh) -> jax.Array:
        return fit_and_ed(design, outputs, settings, solver)[1]

    if settings.kernel == "plain" or not tuned.suits(outputs, settings.pca_dim):
        return plain(design, outputs)
    return tuned.tuned_path_ed(
        plain,
        weighted_size,
        design,
        outputs,
        pca_dim=settings.pca_dim,
        damping=settings.damping,
        normalize=settings.normalize,
    )


def fit_path(
    alphas: ArrayLike,
    outputs: ArrayLike,
    *,
    degree: int,
    damping: float = 1e-6,
    pca_dim: int = 3,
    basis: Basis = "chebyshev",
) -> PathFit:
    """Reduces one path's outputs by PCA and fits polynomials. Arguments as for `path_ed`."""
    alphas, outputs = _checked(alphas, outputs, degree, damping, pca_dim)
    design = path_design(alphas, degree, basis, "linear")
    return fit_and_ed(design, outputs, FitSettings(damping, pca_dim))[0]


def effective_degree(
    coefficients: ArrayLike, *, weights: Weights = "linear", normalize: bool = False
) -> jax.Array:
    """`Σ_k w_k·|c_k|`, averaged over the outputs.

    A coefficient of 0 has no gradient, and one within rounding of 0 may take either sign.

    Args:
      coefficients: `[K + 1, m]`.
      weights: `linear` is the paper's `w_k = k`. A function maps `k [K + 1]` to `w [K + 1]`.
      normalize: return `Σ w_k·|c_k| / Σ |c_k|` instead, with both sums over all outputs.
        It is 0 if every coefficient is.

    Examples:
      >>> float(effective_degree(jnp.array([[9.0], [1.0], [-2.0]])))
      5.0
    """
    c = upcast(coefficients)
    chex.assert_rank(c, 2)
    return weighted_size(c, degree_weights(len(c) - 1, weights, c.dtype), normalize)


def path_ed(
    alphas: ArrayLike,
    outputs: ArrayLike,
    *,
    degree: int,
    damping: float = 1e-6,
    pca_dim: int = 3,
    basis: Basis = "chebyshev",
    weights: Weights = "linear",
    normalize: bool = False,
    kernel: str = "auto",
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
      basis: `chebyshev`, `legendre`, or a function, as for `basis_matrix`.
      weights: `linear`, or a function, as for `effective_degree`.
      normalize: divide by `Σ |c_k|`, which removes the outputs' scale.
      kernel: for up to 16 nodes with PCA, `auto` takes a tuned route that calls no solver.
        `plain` is `effective_degree` of `fit_path`, on every platform.

    Returns:
      A scalar: float64 for float64 input, and otherwise float32.

    Examples:
      >>> alphas = jnp.linspace(0, 1, 8)
      >>> t = 2 * alphas[:, None] - 1
      >>> round(float(path_ed(alphas, 4 * t**3 - 3 * t, degree=5)), 3)  # T_3 itself.
      3.0
    """
    alphas, outputs = _checked(alphas, outputs, degree, damping, pca_dim)
    check_choice("kernel", kernel, KERNELS)
    design = path_design(alphas, degree, basis, weights)
    settings = FitSettings(float(damping), int(pca_dim), bool(normalize), kernel)
    return with_auto_sharding(path_ed_from_design, design, outputs, settings=settings)


def _checked(
    alphas: ArrayLike, outputs: ArrayLike, degree: int, damping: float, pca_dim: int
) -> tuple[jax.Array, jax.Array]:
    """One path's nodes and outputs, in one float type."""
    alphas, outputs = upcast(alphas), upcast(outputs)
    if alphas.ndim != 1 or outputs.ndim != 2 or len(alphas) != len(outputs):
        raise InputError(
            f"One path has alphas [r] and outputs [r, C], not {list(alphas.shape)} and "
            f"{list(outputs.shape)}. Use jax.vmap for many paths, and [:, None] for one output."
        )
    check_enough_nodes(len(alphas), degree)
    check_number("damping", damping)
    check_integer("pca_dim", pca_dim, 0)
    dtype = jnp.result_type(alphas, outputs)
    return alphas.astype(dtype), outputs.astype(dtype)
