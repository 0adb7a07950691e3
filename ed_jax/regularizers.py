"""ED's rivals, as pure functions that need no trainer."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ed_jax.core.batches import count_examples
from ed_jax.core.errors import InputError, check_choice
from ed_jax.core.numerics import PyTree, safe_divide, upcast
from ed_jax.core.paths import interpolate

__all__ = ["cutmix", "jacobian_penalty", "mixup", "sam_gradient", "sam_perturbation"]


def mixup(
    inputs: PyTree, targets: jax.Array, key: jax.Array, alpha: ArrayLike, *, pairing: str = "random"
) -> tuple[PyTree, jax.Array]:
    """Blends each example and its target with another's, with one Beta(α, α) weight per batch.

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
    """Pastes a box from another image into each image of a batch `[B, height, width, channels]`.

    A batch has one box, whose share of the image is a Beta(α, α) draw before the edges cut it.
    Targets are blended by the pixels that came from each. The other arguments are `mixup`'s.
    """
    check_images(images)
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


def check_images(images: PyTree) -> None:
    """Requires a batch of images, as CutMix does."""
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


Value = TypeVar("Value")


def sam_perturbation(
    params: PyTree, grads: PyTree, rho: ArrayLike, *, adaptive: bool = False, eta: float = 0.01
) -> PyTree:
    """Returns the perturbation of the weights that SAM or ASAM makes for a gradient `g`.

    It is `ρ·S²g / ‖Sg‖`, or 0 for a zero gradient.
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
    auxiliary output such as BatchNorm's statistics, is that of the unperturbed pass. Parameters
    in bfloat16 or float16 keep their type, and are rounded at random so that no ascent is lost.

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
        return value, value_and_grad(jax.tree.map(_add, params, ascent), *args, **kwargs)[1]

    return sharpness_aware


def _add(weights: jax.Array, step: jax.Array) -> jax.Array:
    """`weights + step`, which in bfloat16 or float16 is rounded up or down at random.

    Most of an ascent is below half the gap between two such weights, so rounding to the nearest
    would drop it. The draw depends on the step alone, which keeps `sam_gradient` pure.
    """
    dtype = jnp.result_type(weights)
    if dtype.itemsize >= 4:
        return weights + step
    exact, info = upcast(weights) + upcast(step), jnp.finfo(dtype)
    nearest = jax.lax.reduce_precision(exact, info.nexp, info.nmant).astype(dtype)
    error = exact - upcast(nearest)
    neighbour = jnp.nextafter(nearest, jnp.where(error > 0, jnp.inf, -jnp.inf).astype(dtype))
    chance = safe_divide(error, upcast(neighbour) - upcast(nearest))
    seed = jax.lax.bitcast_convert_type(jnp.sum(upcast(step)), jnp.uint32)
    draws = jax.random.uniform(jax.random.key(seed), exact.shape)
    return jnp.where(draws < chance, neighbour, nearest)


def jacobian_penalty(f: Callable[[PyTree], jax.Array], inputs: PyTree, key: jax.Array) -> jax.Array:
    """Estimates half the squared norm of the model's input Jacobian, with one backward pass.

    The estimate is `½·C·mean ‖vᵀJ‖²` for `C` outputs, and is unbiased.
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
