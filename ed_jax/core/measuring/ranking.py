"""What the ranking form fits, and the unit that it divides by. See `EDConfig.for_ranking`."""

import jax
import jax.numpy as jnp

from ed_jax.core.numerics import safe_divide, upcast

# A logit below this, such as −1e9 or −inf, marks a class that the model has masked out.
MASKED_BELOW = -1e8


def centred_and_size(values: jax.Array, output: str, pca_dim: int) -> tuple[jax.Array, jax.Array]:
    """The changes of one path's outputs `[r, C]`, and the size of the outputs at its ends.

    A class that is masked out anywhere on the path counts as if the model did not have it.
    """
    values = upcast(values)
    present = ~(values < MASKED_BELOW).any(axis=0, keepdims=True)
    num_present = present.sum().astype(values.dtype)
    values = jnp.where(present, values, 0)
    ends, changes = values[jnp.array([0, -1])], values - values[:1]

    if output == "raw":
        size = safe_divide(jnp.abs(changes[-1]).sum(), 2 * num_present)
    elif output == "sigmoid" or values.shape[1] == 1:  # One logit z stands for the two (0, z).
        changes = changes / 2
        size = safe_divide(jnp.abs(ends).sum(), 2 * num_present)
    else:
        mean_change = safe_divide(changes.sum(axis=1, keepdims=True), num_present)
        changes = jnp.where(present, changes - mean_change, 0)
        top_two = jax.lax.top_k(jnp.where(present, ends, -jnp.inf), 2)[0]
        size = jnp.where(num_present > 1, jnp.mean(top_two[:, 0] - top_two[:, 1]), 0)

    if not pca_dim:  # ED is then a mean over all C columns, among which the masked ones are 0.
        changes = changes * safe_divide(values.shape[1], num_present)
    return changes, size
