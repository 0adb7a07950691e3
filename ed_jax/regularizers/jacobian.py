"""Jacobian regularisation (Hoffman et al. 2019)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from ed_jax.core.numerics import PyTree, upcast


def jacobian_penalty(f: Callable[[PyTree], jax.Array], inputs: PyTree, key: jax.Array) -> jax.Array:
    """`½·C·mean ‖vᵀJ‖²`, an unbiased estimate of `½·mean ‖J‖²` by one backward pass.

    `J` is the Jacobian of an example's logits in its input, and `v` a random unit vector.

    Args:
      f: maps a batch to logits `[n, C]`, each row from its own example alone. So
        BatchNorm must use given statistics.
      inputs: a float array, or a pytree of them, with one row for each example.
      key: a typed PRNG key or a legacy one, or `n` typed keys, one for each example.

    Examples:
      >>> round(float(jacobian_penalty(lambda x: 3 * x, jnp.ones((4, 2)), jax.random.key(0))), 3)
      9.0
    """
    logits, pull_back = jax.vjp(f, inputs)
    size, width = logits.shape
    per_example = jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.ndim == 1
    keys = key if per_example else jax.random.split(key, size)
    v = jax.vmap(lambda k: jax.random.normal(k, (width,)))(keys)
    v = (v / jnp.linalg.norm(v, axis=1, keepdims=True)).astype(logits.dtype)
    return 0.5 * width * squared_jacobian_norms(pull_back, v).mean()


def squared_jacobian_norms(pull_back: Callable[[jax.Array], PyTree], v: jax.Array) -> jax.Array:
    """`‖vᵀJ‖²` for each example, from `jax.vjp`'s function and the directions `v [n, C]`."""
    leaves = jax.tree.leaves(pull_back(v))
    return jnp.stack([jnp.sum(upcast(x).reshape(len(v), -1) ** 2, axis=1) for x in leaves]).sum(0)
