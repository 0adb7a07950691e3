"""Mixup (Zhang et al. 2018) and CutMix (Yun et al. 2019)."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ed_jax.core.batches import count_examples
from ed_jax.core.errors import InputError, check_choice
from ed_jax.core.numerics import PyTree
from ed_jax.core.paths import interpolate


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

    Examples:
      >>> x, y = mixup(jnp.eye(2), jnp.eye(2), jax.random.key(0), 1.0, pairing="adjacent")
      >>> bool((x == y).all()), bool(jnp.allclose(y.sum(axis=1), 1))
      (True, True)
    """
    share_key, order_key = jax.random.split(key)
    others = _partners((inputs, targets), order_key, pairing)
    share = _share(share_key, alpha)[None]
    return jax.tree.map(lambda x, other: interpolate(x, other, share)[0], (inputs, targets), others)


def cutmix(
    images: jax.Array,
    targets: jax.Array,
    key: jax.Array,
    alpha: ArrayLike,
    *,
    pairing: str = "random",
) -> tuple[jax.Array, jax.Array]:
    """Pastes a box from another image into each of `[B, height, width, channels]`.

    A batch has one box, whose share of the image is a Beta(α, α) draw before the edges cut it.
    Targets are blended by the pixels that came from each. The other arguments are `mixup`'s.
    """
    _check_images(images)
    share_key, order_key, centre_key = jax.random.split(key, 3)
    other_images, other_targets = _partners((images, targets), order_key, pairing)
    sides = jnp.array(images.shape[1:3])
    centre = jax.random.randint(centre_key, (2,), 0, sides)
    half = (sides * jnp.sqrt(1 - _share(share_key, alpha))).astype(int) // 2
    rows, columns = (
        (jnp.arange(side) >= middle - reach) & (jnp.arange(side) < middle + reach)
        for side, middle, reach in zip(images.shape[1:3], centre, half, strict=True)
    )
    box = rows[:, None] & columns[None]
    blended = interpolate(targets, other_targets, 1 - box.mean()[None])[0]
    return jnp.where(box[None, :, :, None], other_images, images), blended


def _check_images(images: PyTree) -> None:
    if len(getattr(images, "shape", ())) != 4:
        raise InputError(
            "CutMix needs images [batch, height, width, channels]; for other inputs, use mixup."
        )


def _share(key: jax.Array, alpha: ArrayLike) -> jax.Array:
    """What an example keeps of itself."""
    return jnp.where(jnp.equal(alpha, 0), 1.0, jax.random.beta(key, alpha, alpha))


def _partners(batch: tuple[PyTree, jax.Array], key: jax.Array, pairing: str) -> PyTree:
    check_choice("pairing", pairing, ("random", "adjacent"))
    if jnp.ndim(batch[1]) != 2:
        raise InputError("mixup blends target rows [B, C]; pass labels through jax.nn.one_hot.")
    size = count_examples(batch)

    def partners(x: jax.Array) -> jax.Array:
        if pairing == "random":
            return jax.random.permutation(key, x)
        pairs = x[: size - size % 2].reshape(-1, 2, *x.shape[1:])
        swapped = pairs[:, ::-1].reshape(-1, *x.shape[1:])
        return jnp.concatenate([swapped, x[-1:]]) if size % 2 else swapped

    return jax.tree.map(partners, batch)
