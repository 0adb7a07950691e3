"""The device's share of image processing. Each function takes one image; `vmap` it."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from ed_jax.core.errors import InputError


def pad_and_crop(image: jax.Array, key: jax.Array, padding: int) -> jax.Array:
    """Shifts an image by up to `padding` pixels each way, filling with black."""
    padded = jnp.pad(image, ((padding, padding), (padding, padding), (0, 0)))
    top, left = jax.random.randint(key, (2,), 0, 2 * padding + 1)
    return jax.lax.dynamic_slice(padded, (top, left, 0), image.shape)


def random_flip(image: jax.Array, key: jax.Array) -> jax.Array:
    """Mirrors an image left to right, half of the time."""
    return jnp.where(jax.random.bernoulli(key), image[:, ::-1], image)


def normalize(image: jax.Array, mean: Sequence[float], std: Sequence[float]) -> jax.Array:
    """Computes `(pixel − mean) / std` in float32, from uint8 or from floats with white at 1.

    `mean` and `std` have one value, or one for each channel. Grey images use their averages.
    """
    pixels = image / 255 if image.dtype == jnp.uint8 else image
    channels = image.shape[-1]

    def per_channel(values: Sequence[float]) -> jax.Array:
        if channels > 1 and len(values) not in (1, channels):
            raise InputError(
                f"data.mean and data.std need 1 value or {channels}, as the images have "
                f"{channels} channels; got {tuple(values)}."
            )
        array = jnp.asarray(values, jnp.float32)
        if channels == 1:
            return array.mean()
        leading_axes = (1,) * (image.ndim - 1)
        return array.reshape(*leading_axes, -1)

    return (pixels.astype(jnp.float32) - per_channel(mean)) / per_channel(std)
