"""Chooses the tuned route for the ED of one short path, by the platform that runs it."""

import functools
from collections.abc import Callable

import jax

from ed_jax.core.bases import Design
from ed_jax.core.kernels import fused
from ed_jax.core.kernels.batched import with_batched_gradient
from ed_jax.core.kernels.jacobi import eigh_in_fixed_steps


def suits(outputs: jax.Array, pca_dim: int) -> bool:
    """Whether a path with these outputs `[r, C]` has a tuned route."""
    return pca_dim > 0 and len(outputs) <= fused.MAX_NODES


def tuned_path_ed(
    plain: Callable[..., jax.Array],
    weighted_size: Callable[..., jax.Array],
    design: Design,
    outputs: jax.Array,
    *,
    pca_dim: int,
    damping: float,
    normalize: bool,
) -> jax.Array:
    """The value of `plain(design, outputs)`, without a call to the platform's eigensolver.

    A CPU runs the fused kernel. An accelerator runs `plain` itself, with Jacobi's method.
    """
    all_paths_at_once = functools.partial(
        fused.value_and_gradient,
        degree_of=functools.partial(weighted_size, normalize=normalize),
        pca_dim=pca_dim,
        damping=damping,
        normalize=normalize,
    )
    with_jacobi = functools.partial(plain, solver=eigh_in_fixed_steps)
    path_by_path = jax.vmap(jax.value_and_grad(with_jacobi, argnums=1))
    tuned = with_batched_gradient(plain, cpu=all_paths_at_once, default=path_by_path)
    return tuned(design, outputs)
