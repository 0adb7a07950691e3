"""Straight lines between data points, and a model's outputs along them."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax.core._limits import MAX_PATHS, check_count, check_fits
from ed_jax.core._outputs import activate, by_path, check_outputs
from ed_jax.core._sharding import automatic
from ed_jax.core.errors import InputError, check_choice
from ed_jax.core.numerics import upcast

PyTree = Any


def count_examples(batch: PyTree) -> int:
    """The length of the leading axis that all of a batch's arrays share."""
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(batch)]
    if not shapes or not all(shapes) or len({shape[0] for shape in shapes}) > 1:
        raise InputError(
            f"A batch is an array, or a pytree of arrays, with one row for each example; "
            f"got shapes {shapes[:8]}."
        )
    return shapes[0][0]


def check_has_pair(num_examples: int) -> None:
    """Requires the two examples that a path needs."""
    if num_examples < 2:
        raise InputError(
            f"A path joins two examples, but there are only {num_examples}; pass at least 2."
        )


def interpolate(x1: PyTree, x2: PyTree, alphas: jax.Array) -> PyTree:
    """`x(α) = α·x1 + (1 − α)·x2` on one path: exact at both ends, and if `x1 == x2`.

    Args:
      x1: one example, a float array or a pytree of them. It lies at α = 1.
      x2: another, at α = 0.
      alphas: `[r]`.

    Returns:
      A batch of `r` examples, in the dtypes of `x1`.

    Examples:
      >>> interpolate(jnp.array(4.0), jnp.array(0.0), jnp.array([0.0, 0.25, 1.0])).tolist()
      [0.0, 1.0, 4.0]
    """

    def line(a: jax.Array, b: jax.Array) -> jax.Array:
        dtype = jnp.result_type(a)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise InputError(
                f"Inputs of type {dtype} cannot be interpolated. Convert pixels to floats; "
                "for token ids, draw the paths between their embeddings; and pass what is not "
                "to be blended, such as a mask, as `context`."
            )
        a, b = upcast(a)[None], upcast(b)[None]
        t = jnp.reshape(jnp.asarray(alphas, a.dtype), (-1,) + (1,) * (a.ndim - 1))
        return jnp.where(t < 0.5, b + t * (a - b), a - (1 - t) * (a - b)).astype(dtype)

    return jax.tree.map(line, x1, x2)


def pair_examples(
    batch: PyTree, key: jax.Array, num_paths: int, *, pairing: str = "random"
) -> tuple[PyTree, PyTree]:
    """Picks the two ends of each path from a batch. No example is paired with itself.

    Args:
      batch: an array or a pytree of arrays, with one row for each example.
      key: a PRNG key, which only `random` uses.
      num_paths: how many pairs. Up to half the batch, no example is used twice.
      pairing: `random` is right for any batch, even one sorted by class. `adjacent` pairs
        neighbours, spread evenly over the batch. It needs a shuffled batch, and moves no
        example between devices if their number divides `num_paths` and half the batch.

    Returns:
      Two batches of `num_paths` rows.

    Examples:
      >>> [x.tolist() for x in pair_examples(jnp.arange(8), None, 2, pairing="adjacent")]
      [[0, 4], [1, 5]]
    """
    check_choice("pairing", pairing, ("random", "adjacent"))
    size = count_examples(batch)
    check_has_pair(size)
    check_count("num_paths", num_paths, 1, MAX_PATHS)
    check_fits(batch, 2 * num_paths, "The paths' ends", "lower num_paths")
    settings: dict[str, Any] = {"num_paths": num_paths, "pairing": pairing}
    return automatic(_pair, batch, key, like=(batch, batch), rows=num_paths, **settings)


def _pair(batch: PyTree, key: jax.Array, num_paths: int, pairing: str) -> tuple[PyTree, PyTree]:
    size = count_examples(batch)
    half = size // 2
    if pairing == "random":
        keys = jax.random.split(key, math.ceil(num_paths / half))
        orders = jax.vmap(lambda k: jax.random.permutation(k, size))(keys)
        pairs = orders[:, : 2 * half].reshape(-1, 2)[:num_paths]
        first, second = (
            jax.tree.map(lambda x, rows=rows: jnp.asarray(x)[rows], batch) for rows in pairs.T
        )
        return first, second

    # Every group of neighbours supplies as many paths, so indexing stays within a group.
    groups = math.gcd(half, num_paths)
    group_size = 2 * half // groups
    laps, starts = np.divmod(2 * np.arange(num_paths // groups), group_size)

    def take(rows: np.ndarray) -> PyTree:
        def from_groups(x: jax.Array) -> jax.Array:
            grouped = jnp.asarray(x)[: 2 * half].reshape(groups, group_size, *x.shape[1:])
            return grouped[:, rows].reshape(num_paths, *x.shape[1:])

        return jax.tree.map(from_groups, batch)

    return take(starts), take((starts + 1 + 2 * laps) % group_size)


def path_outputs(
    f: Callable[[PyTree], jax.Array], x1: PyTree, x2: PyTree, alphas: jax.Array, output: str
) -> jax.Array:
    """Runs `f` once, on all the nodes `alphas [P, n]` of `P` paths, to give `[P, n, ..., C]`."""
    return activate(by_path(_run_model(f, x1, x2, alphas, None, output), len(alphas)), output)


def _run_model(
    f: Callable[..., jax.Array],
    x1: PyTree,
    x2: PyTree,
    alphas: jax.Array,
    context: PyTree,
    output: str,
) -> jax.Array:
    """What `f` returns for all points, path after path. `context` has one row for each path."""
    ends = (x1, context)
    check_fits(ends, alphas.size, "The paths' points", "lower num_paths or num_nodes")
    points, context = automatic(_points, x1, x2, alphas, context, like=ends, rows=alphas.size)
    values = f(points) if context is None else f(points, context)
    check_outputs(values, alphas.size, output)
    return values


def _points(x1: PyTree, x2: PyTree, alphas: jax.Array, context: PyTree) -> tuple[PyTree, PyTree]:
    points = jax.vmap(interpolate)(x1, x2, alphas)
    return (
        jax.tree.map(lambda x: x.reshape(alphas.size, *x.shape[2:]), points),
        jax.tree.map(lambda x: jnp.repeat(x, alphas.shape[1], axis=0), context),
    )
