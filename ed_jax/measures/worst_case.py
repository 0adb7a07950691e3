"""Worst-case sharpness, plain and adaptive (Andriushchenko et al. 2023)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ed_jax.core.errors import check_choice, check_integer
from ed_jax.core.numerics import PyTree, safe_divide


def sharpness(
    loss: Callable[[PyTree], jax.Array],
    params: PyTree,
    key: jax.Array,
    radius: ArrayLike,
    *,
    adaptive: ArrayLike = False,
    norm: str = "linf",
    steps: int = 20,
) -> jax.Array:
    """`max L(w + δ) − L(w)` over `‖δ‖ ≤ radius`, by projected ascent from a random start.

    It is a lower bound: the best point that the ascent meets. Average it over batches.

    Args:
      loss: maps parameters to the loss of one batch.
      params: any pytree of float arrays.
      key: a PRNG key.
      radius: may be traced, as may `adaptive`.
      adaptive: bound `‖δ / |w|‖` instead.
      norm: `linf` or `l2`.
      steps: of the ascent. Their length falls from the ball's diameter to nothing.

    Examples:
      >>> round(float(sharpness(lambda w: w**2, jnp.array(3.0), jax.random.key(0), 1.0)), 3)
      7.0
    """
    check_choice("norm", norm, ("linf", "l2"))
    check_integer("steps", steps, 1)
    scales = jax.tree.map(lambda w: radius * jnp.where(adaptive, jnp.abs(w), 1), params)

    def loss_at(offset: PyTree) -> jax.Array:
        """`offset` lies in the unit ball."""
        return loss(jax.tree.map(lambda w, s, u: w + s * u, params, scales, offset))

    def steepest(gradient: PyTree) -> PyTree:
        if norm == "linf":
            return jax.tree.map(jnp.sign, gradient)
        return optax.tree.scale(safe_divide(jnp.ones(()), optax.tree.norm(gradient)), gradient)

    def project(offset: PyTree) -> PyTree:
        if norm == "linf":
            return optax.projections.projection_linf_ball(offset)
        return optax.projections.projection_l2_ball(offset)

    def ascend(offset: PyTree, length: jax.Array) -> tuple[PyTree, jax.Array]:
        value, gradient = jax.value_and_grad(loss_at)(offset)
        return project(optax.tree.add_scale(offset, length, steepest(gradient))), value

    # A start near the centre follows the gradient there, and still leaves a stationary point.
    start = optax.tree.scale(0.01, steepest(optax.tree.random_like(key, params)))
    lengths = 2 * (1 - jnp.arange(steps) / steps) ** 2
    offset, values = jax.lax.scan(ascend, start, lengths)
    return jnp.maximum(jnp.maximum(values.max(), loss_at(offset)) - loss(params), 0)


def normalize_logits(logits: jax.Array) -> jax.Array:
    """Divides each row by its standard deviation, so that a loss ignores the logits' scale."""
    return logits * jax.lax.rsqrt(jnp.var(logits, axis=-1, keepdims=True) + 1e-12)
