"""The L2 norm, the input Jacobian's norm, and mixup accuracy."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from ed_jax.core.numerics import PyTree
from ed_jax.regularizers.jacobian import squared_jacobian_norms

Model = Callable[[PyTree], jax.Array]


def l2_norm(params: PyTree) -> jax.Array:
    """The Euclidean norm of all parameters together."""
    return optax.tree.norm(params)


def jacobian_norms(f: Model, inputs: PyTree, key: jax.Array, *, probes: int = 8) -> jax.Array:
    """The Frobenius norm `[n]` of the logits' Jacobian in each input.

    It is exact for up to `2 · probes` outputs. For more, its square is estimated without bias
    from `probes` random directions.

    Examples:
      >>> jacobian_norms(lambda x: 2 * x, jnp.ones((1, 4)), jax.random.key(0)).tolist()
      [4.0]
    """
    logits, pull_back = jax.vjp(f, inputs)
    size, width = logits.shape
    if width <= 2 * probes:
        directions = jnp.broadcast_to(jnp.eye(width)[:, None], (width, size, width))
    else:
        directions = jax.random.rademacher(key, (probes, size, width)) / probes**0.5
    squares = jax.lax.map(
        lambda v: squared_jacobian_norms(pull_back, v), directions.astype(logits.dtype)
    )
    return jnp.sqrt(squares.sum(axis=0))


def mixup_hits(f: Model, inputs: PyTree, labels: jax.Array) -> jax.Array:
    """1 or 0 for whether the point halfway to the next example of the class is classified right.

    The result is `[n]`, with NaN for a class's last example. Its `nanmean` is the mixup accuracy.
    """
    order = jnp.argsort(labels, stable=True)
    partners = jnp.roll(order, -1)
    halfway = jax.tree.map(lambda x: (x[order] + x[partners]) / 2, inputs)
    paired = (labels[order] == labels[partners]).at[-1].set(False)
    return jnp.where(paired, f(halfway).argmax(axis=1) == labels[order], jnp.nan)
