"""Parts of the method from outside the package."""

import jax.numpy as jnp

NAMES = {
    "path": "eased",
    "nodes": "crowded",
    "basis": "powers",
    "weights": "squares",
    "pairs": "mirrored",
}


def eased(x1, x2, alphas):
    shares = alphas.reshape(-1, *(1,) * x1.ndim) ** 2
    return shares * x1[None] + (1 - shares) * x2[None]


def crowded(key, count):
    return jnp.linspace(0, 1, count) ** 1.5


def powers(alphas, degree):
    return jnp.vander(2 * alphas - 1, degree + 1, increasing=True)


def squares(k):
    return k**2


def mirrored(inputs, targets, key, num_paths):
    first = jnp.arange(num_paths)
    return jnp.stack([first, len(inputs) - 1 - first], axis=1)
