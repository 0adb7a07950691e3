"""The damped least-squares fit of polynomials to a path's outputs.

On a CPU, the penalty runs a second copy of this step, in `kernels/fused.py`. If you change the
mathematics here, change it there too, or set `kernel="plain"`.
"""

import math

import chex
import jax
import jax.numpy as jnp

from ed_jax.core.errors import check_number
from ed_jax.core.numerics import matmul, safe_divide, safe_norm, upcast


def fit_coefficients(design: jax.Array, outputs: jax.Array, *, damping: float = 1e-6) -> jax.Array:
    """Solves `(TᵀT + εI) c = Tᵀy` for each column `y` of `outputs`.

    Args:
      design: `T`, of shape `[r, K + 1]`, from `basis_matrix`.
      outputs: `[r, C]`.
      damping: `ε`.

    Returns:
      The coefficients `[K + 1, C]`.

    Examples:
      >>> design = jnp.array([[1.0, -1.0], [1.0, 1.0]])
      >>> fit_coefficients(design, jnp.array([[1.0], [5.0]])).round().tolist()
      [[3.0], [2.0]]
    """
    check_number("damping", damping)
    chex.assert_rank([design, outputs], 2)
    chex.assert_equal_shape_prefix([design, outputs], 1)
    return matmul(_damped_pseudoinverse(upcast(design), damping), upcast(outputs))


def _damped_pseudoinverse(design: jax.Array, damping: float) -> jax.Array:
    """Returns `(TᵀT + εI)⁻¹ Tᵀ = R⁻¹ Q[:r]ᵀ`, where `QR = [T; √ε·I]`.

    Forming `TᵀT` would square the condition number, to 1e8 with uniform nodes, which
    float32 cannot hold. The factorisation is Gram-Schmidt and not a LAPACK call, because
    two batched LAPACK calls in one program can deadlock XLA's CPU thread pool.
    """
    num_nodes, size = design.shape
    rows = num_nodes + size
    eye = jnp.eye(size, dtype=design.dtype)
    # The trailing identity undergoes the same operations, and so becomes R⁻ᵀ.
    columns = jnp.concatenate([design.T, math.sqrt(damping) * eye, eye], axis=1)
    before_identity = jnp.arange(rows + size) < rows

    def orthonormalize(done: jax.Array, k: jax.Array) -> tuple[jax.Array, None]:
        column = columns[k]
        for _ in range(2):  # The second pass removes the first one's rounding.
            # A slice of `done` in place of this mask would copy the matrix at every step.
            overlaps = matmul(done, jnp.where(before_identity, column, 0))
            column -= matmul(overlaps, done)
        return done.at[k].set(safe_divide(column, safe_norm(column[:rows]))), None

    done, _ = jax.lax.scan(orthonormalize, jnp.zeros_like(columns), jnp.arange(size))
    return matmul(done[:, rows:].T, done[:, :num_nodes])
