"""The effective degree of one path."""

import functools
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ed_jax.core._cpu import fused
from ed_jax.core._cpu.batched import with_batched_gradient
from ed_jax.core._jacobi import eigh_in_fixed_steps
from ed_jax.core._sharding import automatic
from ed_jax.core.bases import basis_matrix
from ed_jax.core.config import _KERNELS, check_enough_nodes
from ed_jax.core.errors import InputError, check_choice, check_integer, check_number
from ed_jax.core.fit import fit_coefficients
from ed_jax.core.numerics import magnitude, matmul, safe_divide, unit_scale, upcast
from ed_jax.core.pca import _scores, pca_scores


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
    design, outputs = _design(alphas, outputs, degree, basis)
    values = pca_scores(outputs, pca_dim)
    coefficients = fit_coefficients(design, values, damping=damping)
    return PathFit(coefficients, values, matmul(design, coefficients))


def _design(
    alphas: ArrayLike, outputs: ArrayLike, degree: int, basis: str
) -> tuple[jax.Array, jax.Array]:
    """The checked path, as `T` and its outputs in one float type."""
    alphas, outputs = upcast(alphas), upcast(outputs)
    if alphas.ndim != 1 or outputs.ndim != 2 or len(alphas) != len(outputs):
        raise InputError(
            f"One path has alphas [r] and outputs [r, C], not {list(alphas.shape)} and "
            f"{list(outputs.shape)}. Use jax.vmap for many paths, and [:, None] for one output."
        )
    check_enough_nodes(len(alphas), degree)
    dtype = jnp.result_type(alphas, outputs)
    return basis_matrix(alphas.astype(dtype), degree, basis=basis), outputs.astype(dtype)


def effective_degree(coefficients: ArrayLike, *, normalize: bool = False) -> jax.Array:
    """`Σ_k k·|c_k|`, averaged over the outputs.

    Args:
      coefficients: `[K + 1, m]`.
      normalize: return `Σ k·|c_k| / Σ |c_k|` instead, with both sums over all outputs.
        It is 0 if every coefficient is.

    Examples:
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
      basis: `chebyshev` or `legendre`.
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
    design, outputs = _design(alphas, outputs, degree, basis)
    check_integer("pca_dim", pca_dim, 0)
    check_number("damping", damping)
    check_choice("kernel", kernel, _KERNELS)
    settings: Any = {"damping": float(damping), "pca_dim": int(pca_dim), "kernel": kernel}
    return automatic(_path_ed, design, outputs, normalize=bool(normalize), **settings)


# Jitted, so that calls outside `jit` do not compile the branches again each time.
@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _path_ed(
    design: jax.Array,
    outputs: jax.Array,
    damping: float,
    pca_dim: int,
    normalize: bool,
    kernel: str,
) -> jax.Array:
    def plain(design: jax.Array, outputs: jax.Array) -> jax.Array:
        coefficients = fit_coefficients(design, pca_scores(outputs, pca_dim), damping=damping)
        return effective_degree(coefficients, normalize=normalize)

    if kernel == "plain" or not pca_dim or len(outputs) > fused.MAX_NODES:
        return plain(design, outputs)
    rotating = functools.partial(
        _without_solver, damping=damping, pca_dim=pca_dim, normalize=normalize
    )
    degree_of = functools.partial(effective_degree, normalize=normalize)
    batched = functools.partial(
        fused.value_and_gradient,
        degree_of=degree_of,
        pca_dim=pca_dim,
        damping=damping,
        normalize=normalize,
    )
    tuned = with_batched_gradient(plain, batched)
    return jax.lax.platform_dependent(design, outputs, cpu=tuned, default=rotating)


def _without_solver(
    design: jax.Array, outputs: jax.Array, damping: float, pca_dim: int, normalize: bool
) -> jax.Array:
    """An accelerator's route: the plain one, with Jacobi rotations for its `eigh`."""
    scores = _scores(outputs, pca_dim, eigh_in_fixed_steps)
    return effective_degree(fit_coefficients(design, scores, damping=damping), normalize=normalize)
