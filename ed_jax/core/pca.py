"""Principal components of one path's outputs, with a true and finite gradient.

On a CPU, the penalty runs a second copy of this step, in `kernels/fused.py`. If you change the
mathematics here, change it there too, or set `kernel="plain"`.
"""

import functools
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ed_jax.core.errors import check_integer
from ed_jax.core.numerics import matmul, safe_divide, safe_norm, unit_scale, upcast

# Eigenvalues closer than this share of their sum count as tied. Damping each 1 / gap by it keeps
# the gradient finite on constant, straight and saturated paths, and true away from ties.
_TIE_WIDTH = 1e-3
Solver = Callable[[jax.Array], tuple[jax.Array, jax.Array]]


def pca_scores(outputs: ArrayLike, pca_dim: int) -> jax.Array:
    """Centres a path's outputs over its nodes, and projects them on their top axes.

    Only a matrix of side `min(r, C)` is decomposed. The gradient flows through the axes
    too. Each axis has an arbitrary sign, on which ED does not depend.

    Args:
      outputs: `[r, C]`.
      pca_dim: the most axes to keep. 0 returns the outputs as they are, uncentred.

    Returns:
      The scores `[r, min(pca_dim, C, r − 1)]`, by falling variance.

    Examples:
      >>> scores = pca_scores(jnp.array([[0.0, 0.0], [6.0, 8.0]]), 3)
      >>> [[round(abs(x), 3) for x in row] for row in scores.tolist()]
      [[5.0], [5.0]]
    """
    check_integer("pca_dim", pca_dim, 0)
    return scores_by(library_eigh, outputs, pca_dim)


def scores_by(solver: Solver, outputs: ArrayLike, pca_dim: int) -> jax.Array:
    """`pca_scores`, with the eigenvalues (falling) and eigenvectors of this solver."""
    outputs = upcast(outputs)
    chex.assert_rank(outputs, 2)
    if pca_dim == 0:
        return outputs
    num_nodes, width = outputs.shape
    keep = min(pca_dim, width, num_nodes - 1)
    # Subtracting one row first centres a constant path to exactly zero.
    shifted, scale = unit_scale(outputs - outputs[:1])
    centred = shifted - shifted.mean(axis=0, keepdims=True)
    if width < num_nodes:
        _, axes = _eigh(solver, matmul(centred.T, centred))
        return scale * matmul(centred, axes[:, :keep])
    directions = _eigh(solver, matmul(centred, centred.T))[1][:, :keep]
    # The root of an eigenvalue would turn rounding of 1e-7 into a score of 3e-4.
    lengths = safe_norm(matmul(directions.T, centred), axis=1)
    return scale * (directions * lengths[None, :])


def _decompose(gram: jax.Array) -> tuple[jax.Array, jax.Array]:
    # A confident model's entries span 30 orders of magnitude. LAPACK's products of them underflow,
    # which XLA flushes to zero, and it then fails to converge. Entries far below rounding are
    # dropped, and a shift by the rounding, which moves no eigenvector, ends its search there.
    eps = jnp.finfo(gram.dtype).eps
    rounding = eps * jnp.trace(gram)
    gram = jnp.where(jnp.abs(gram) < eps * rounding, 0, gram)
    values, vectors = jnp.linalg.eigh(gram + rounding * jnp.eye(len(gram), dtype=gram.dtype))
    return values[::-1] - rounding, vectors[:, ::-1]


def library_eigh(gram: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The platform's own solver."""
    # A batched LAPACK call waits on XLA's CPU thread pool from inside it, so two of them
    # (two penalties in one loss) can deadlock. An unbatched call uses no other thread.
    one_by_one = jax.custom_batching.sequential_vmap(_decompose)
    return jax.lax.platform_dependent(gram, cpu=one_by_one, default=_decompose)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _eigh(solver: Solver, gram: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Eigenvalues, falling, and eigenvectors of a positive semi-definite matrix."""
    return solver(gram)


@_eigh.defjvp
def _eigh_jvp(
    solver: Solver, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[tuple[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]:
    values, vectors = _eigh(solver, *primals)
    change = matmul(matmul(vectors.T, tangents[0]), vectors)
    rotation = change * inverse_gaps(values)
    return (values, vectors), (jnp.diagonal(change), matmul(vectors, rotation))


def inverse_gaps(values: jax.Array) -> jax.Array:
    """`1 / (λ_j − λ_i)` for falling `[n, ...]`, `1 / gap` damped to `gap / (gap² + width²)`."""
    gaps = values[None, :] - values[:, None]
    rounding = jnp.finfo(values.dtype).eps * values[None, :1]
    widths = _TIE_WIDTH * jnp.abs(values[None, :] + values[:, None]) + rounding
    return safe_divide(gaps, gaps**2 + widths**2)
