"""Sharpness-aware minimisation (Foret et al. 2021) and its adaptive form (Kwon et al. 2021)."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ed_jax.core.numerics import PyTree, safe_divide, upcast

Value = TypeVar("Value")


def sam_perturbation(
    params: PyTree, grads: PyTree, rho: ArrayLike, *, adaptive: bool = False, eta: float = 0.01
) -> PyTree:
    """The ascent step `ρ·S²g / ‖Sg‖`, which is 0 for a zero gradient.

    For SAM, `S = 1`. For ASAM, `S = |w| + eta`, except on parameters named `bias`.

    Examples:
      >>> [round(x, 3) for x in sam_perturbation(jnp.zeros(2), jnp.array([3.0, 4.0]), 5.0).tolist()]
      [3.0, 4.0]
    """

    def scale(path: tuple[Any, ...], w: jax.Array) -> ArrayLike:
        names = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
        return jnp.abs(w) + eta if adaptive and "bias" not in names else 1.0

    scales = jax.tree.map_with_path(scale, params)
    scaled = jax.tree.map(lambda s, g: s * upcast(g), scales, grads)
    norm = jnp.sqrt(sum(jnp.sum(g * g) for g in jax.tree.leaves(scaled)))
    step = safe_divide(rho, norm)
    return jax.tree.map(lambda w, s, g: (step * s * g).astype(w.dtype), params, scales, scaled)


def sam_gradient(
    value_and_grad: Callable[..., tuple[Value, PyTree]], rho: ArrayLike, *, adaptive: bool = False
) -> Callable[..., tuple[Value, PyTree]]:
    """Turns a `jax.value_and_grad` function into its sharpness-aware version.

    Both passes get the same arguments, and so the same batch and key. The value, with any
    auxiliary output such as BatchNorm's statistics, is that of the unperturbed pass.

    Args:
      value_and_grad: maps `(params, *args)` to `(value, grads)`. If it accumulates over
        microbatches, there is one ascent for the whole batch.
      rho: the radius. A Python 0 returns `value_and_grad` itself.
      adaptive: use ASAM.

    Examples:
      >>> value, grad = sam_gradient(jax.value_and_grad(jnp.square), 0.5)(jnp.array(1.0))
      >>> float(value), float(grad)  # The slope at 1.5.
      (1.0, 3.0)
    """
    if isinstance(rho, int | float) and rho == 0:
        return value_and_grad

    def sharpness_aware(params: PyTree, *args: Any, **kwargs: Any) -> tuple[Value, PyTree]:
        value, grads = value_and_grad(params, *args, **kwargs)
        ascent = sam_perturbation(params, grads, rho, adaptive=adaptive)
        return value, value_and_grad(jax.tree.map(jnp.add, params, ascent), *args, **kwargs)[1]

    return sharpness_aware
