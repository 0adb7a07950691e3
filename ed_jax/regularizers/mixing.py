"""Mixup (Zhang et al. 2018)."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ed_jax.core.errors import InputError, check_choice
from ed_jax.core.paths import PyTree, count_examples, interpolate


def mixup(
    inputs: PyTree, targets: jax.Array, key: jax.Array, alpha: ArrayLike, *, pairing: str = "random"
) -> tuple[PyTree, jax.Array]:
    """Blends each example and its target with another's, by one Beta(α, α) draw a batch.

    Args:
      inputs: a float array, or a pytree of them, with one row for each example.
      targets: rows `[B, C]`, already smoothed if they are to be.
      key: a PRNG key.
      alpha: α. At 0 nothing changes.
      pairing: `random` permutes the batch. `adjacent` swaps neighbours, which needs a
        shuffled batch and keeps a sharded one in place; an odd last example stays unmixed.

    >>> x, y = mixup(jnp.eye(2), jnp.eye(2), jax.random.key(0), 1.0, pairing="adjacent")
    >>> bool((x == y).all()), bool(jnp.allclose(y.sum(axis=1), 1))
    (True, True)
    """
    check_choice("pairing", pairing, ("random", "adjacent"))
    if jnp.ndim(targets) != 2:
        raise InputError("mixup blends target rows [B, C]; pass labels through jax.nn.one_hot.")
    size = count_examples((inputs, targets))
    share_key, order_key = jax.random.split(key)
    share = jnp.where(jnp.equal(alpha, 0), 1.0, jax.random.beta(share_key, alpha, alpha))

    def partners(x: jax.Array) -> jax.Array:
        if pairing == "random":
            return jax.random.permutation(order_key, x)
        pairs = x[: size - size % 2].reshape(-1, 2, *x.shape[1:])
        swapped = pairs[:, ::-1].reshape(-1, *x.shape[1:])
        return jnp.concatenate([swapped, x[-1:]]) if size % 2 else swapped

    return jax.tree.map(lambda x: interpolate(x, partners(x), share[None])[0], (inputs, targets))
