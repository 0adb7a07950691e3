"""Which examples the paths join. A rule of pairing returns their rows, as integers `[P, 2]`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax.core.batches import as_array, as_batch, count_examples
from ed_jax.core.errors import (
    MAX_PATHS,
    Flaw,
    InputError,
    check_choice,
    check_integer,
    check_memory,
    numbers_per_row,
    refuse_if,
)
from ed_jax.core.numerics import PyTree, upcast
from ed_jax.core.sharding import with_auto_sharding


def pairs_within_class(labels: Any, key: jax.Array, num_paths: int) -> jax.Array:
    """Draws `pairs=` that join a random example to another of its own class.

    An example that is alone in its class is never drawn. If all are, that is an error, or under
    `jax.jit` gives rows of −1, whose ED is NaN.

    Args:
      labels: `[n]`, numbers or names.
      key: a PRNG key.
      num_paths: how many pairs. They are drawn independently.

    Examples:
      >>> labels = np.array(["a", "b", "a", "c"])
      >>> sorted(pairs_within_class(labels, jax.random.key(0), 1)[0].tolist())
      [0, 2]
    """
    return _by_class(labels, key, num_paths, within=True)


def pairs_across_classes(labels: Any, key: jax.Array, num_paths: int) -> jax.Array:
    """Draws `pairs=` that join a random example to one of any other class.

    Labels of a single class are an error, or under `jax.jit` give rows of −1, whose ED is NaN.

    Args:
      labels: `[n]`, numbers or names.
      key: a PRNG key.
      num_paths: how many pairs. They are drawn independently.

    Examples:
      >>> 3 in pairs_across_classes(np.array([7, 7, 7, 8]), jax.random.key(0), 1)[0].tolist()
      True
    """
    return _by_class(labels, key, num_paths, within=False)


def _by_class(labels: Any, key: jax.Array, num_paths: int, within: bool) -> jax.Array:
    labels = as_array(labels)
    if labels.ndim != 1:
        raise InputError(
            f"labels need one class for each example, not the shape {list(labels.shape)}; for "
            "one-hot rows, pass labels.argmax(-1)."
        )
    check_pairable(len(labels), num_paths)
    if isinstance(labels, np.ndarray):
        labels = np.unique(labels, return_inverse=True)[1]
    pairs = with_auto_sharding(_draw_by_class, labels, key, num_paths=num_paths, within=within)
    lacking = "the same label" if within else "different labels"
    refuse_if((pairs < 0).any(), f"No two examples have {lacking}; pass more examples.")
    return pairs


def _draw_by_class(labels: jax.Array, key: jax.Array, num_paths: int, within: bool) -> jax.Array:
    """Draws places in the sorted labels, where each class is one range."""
    order = jnp.argsort(labels)
    ranked = jnp.asarray(labels)[order]
    starts, ends = (jnp.searchsorted(ranked, ranked, side) for side in ("left", "right"))
    partners = ends - starts - 1 if within else len(labels) - (ends - starts)
    first_key, second_key = jax.random.split(key)
    eligible = jnp.cumsum(partners > 0)
    drawn = jax.random.randint(first_key, (num_paths,), 0, eligible[-1], jnp.int32)
    first = jnp.searchsorted(eligible, drawn, "right")
    partner = jax.random.randint(second_key, (num_paths,), 0, partners[first], jnp.int32)
    if within:
        second = starts[first] + partner + (starts[first] + partner >= first)
    else:
        second = (ends[first] + partner) % len(labels)
    return jnp.where(eligible[-1] > 0, order[jnp.stack([first, second], axis=1)], -1)


def nearest_pairs(inputs: PyTree, key: jax.Array, num_paths: int) -> jax.Array:
    """Draws `pairs=` that join a random example to its nearest neighbour that is no exact copy.

    The distance is Euclidean, over all of an example's arrays. Each pair reads all of `inputs`
    once, so for a large data set pass compact features in their place.

    Examples:
      >>> 2 in nearest_pairs(np.array([0.0, 5.0, 4.0]), jax.random.key(0), 1)[0].tolist()
      True
    """
    inputs = as_batch(inputs)
    check_pairable(count_examples(inputs), num_paths)
    pairs = with_auto_sharding(_draw_nearest, inputs, key, num_paths=num_paths)
    refuse_if((pairs < 0).any(), "The examples are all equal, or hold NaN; pass some that differ.")
    return pairs


def _draw_nearest(inputs: PyTree, key: jax.Array, num_paths: int) -> jax.Array:
    size = count_examples(inputs)
    arrays = [upcast(x).reshape(size, -1) for x in jax.tree.leaves(inputs)]

    def nearest(row: jax.Array) -> jax.Array:
        squares = jnp.stack([jnp.sum((x - x[row][None]) ** 2, axis=1) for x in arrays]).sum(axis=0)
        return jnp.where((squares > 0).any(), jnp.where(squares > 0, squares, jnp.inf).argmin(), -1)

    first = jax.random.randint(key, (num_paths,), 0, size, jnp.int32)
    return jnp.stack([first, jax.lax.map(nearest, first)], axis=1)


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
    check_pairable(count_examples(batch), num_paths)
    check_memory(2 * num_paths * numbers_per_row(batch), "The paths' ends", "lower num_paths")
    return with_auto_sharding(
        _pair, batch, key, like=(batch, batch), rows=num_paths, num_paths=num_paths, pairing=pairing
    )


def _pair(batch: PyTree, key: jax.Array, num_paths: int, pairing: str) -> tuple[PyTree, PyTree]:
    size = count_examples(batch)
    half = size // 2
    if pairing == "random":
        keys = jax.random.split(key, math.ceil(num_paths / half))
        if len(keys) == 1:  # It is the same order, and compiles faster.
            orders = jax.random.permutation(keys[0], size)[None]
        else:
            orders = jax.vmap(lambda k: jax.random.permutation(k, size))(keys)
        return _gather(batch, orders[:, : 2 * half].reshape(-1, 2)[:num_paths])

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


def check_pairable(num_examples: int, num_paths: int) -> None:
    """Requires the two examples that a path needs, and a number of paths within the limit."""
    if num_examples < 2:
        raise InputError(
            f"A path joins two examples, but there are only {num_examples}; pass at least 2."
        )
    check_integer("num_paths", num_paths, 1, MAX_PATHS)


def checked_pairs(pairs: Any, num_examples: int) -> tuple[Any, Flaw]:
    """Returns a user's `pairs=` as an array. It refuses one that is no row of the data."""
    pairs = as_array(pairs)
    if pairs.shape[1:] != (2,) or not len(pairs) or not jnp.issubdtype(pairs.dtype, jnp.integer):
        raise InputError(
            f"pairs must be integers [P, 2], the rows of each path's ends, not "
            f"{pairs.dtype}{list(pairs.shape)}. From two arrays, use np.stack([i, j], axis=1)."
        )
    check_pairable(num_examples, len(pairs))
    rows = pairs if isinstance(pairs, np.ndarray) else pairs.astype(int)
    outside = refuse_if(
        ((rows < 0) | (rows >= num_examples)).any(),
        lambda: (
            f"pairs run from {pairs.min()} to {pairs.max()}, but the {num_examples} examples have "
            f"the rows 0..{num_examples - 1}; draw them for this data."
        ),
    )
    return rows.astype(np.int32), outside


def take_pairs(batch: PyTree, pairs: Any) -> tuple[PyTree, PyTree]:
    """The first and the second example of each pair, as two batches."""
    check_memory(2 * len(pairs) * numbers_per_row(batch), "The paths' ends", "lower num_paths")
    return with_auto_sharding(_gather, batch, pairs, like=(batch, batch), rows=len(pairs))


def _gather(batch: PyTree, pairs: jax.Array) -> tuple[PyTree, PyTree]:
    batch = jax.tree.map(jnp.asarray, batch)
    x1, x2 = (jax.tree.map(lambda x, rows=rows: x[rows], batch) for rows in pairs.T)
    return x1, x2
