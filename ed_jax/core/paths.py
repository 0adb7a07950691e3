"""Paths between data points, and the points along them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ed_jax.core.errors import InputError, check_memory, check_returned, find_part, numbers_per_row
from ed_jax.core.numerics import PyTree, upcast
from ed_jax.core.sharding import with_auto_sharding

Path = str | Callable[[PyTree, PyTree, jax.Array], PyTree]


class Paths(NamedTuple):
    """The ends and the nodes of a batch of paths, as `sample_paths` returns them.

    It is a pytree whose arrays have one row for each of the `P` paths. `config` is static.
    """

    alphas: jax.Array  # [P, r]
    x1: PyTree  # The inputs at α = 1,
    x2: PyTree  # and at α = 0.
    y1: jax.Array | None = None  # Their targets, if the paths are anchored.
    y2: jax.Array | None = None
    config: Any = None  # The `EDConfig` that they were drawn for.


def interpolate(x1: PyTree, x2: PyTree, alphas: jax.Array) -> PyTree:
    """Returns the points `α·x1 + (1 − α)·x2` of one path.

    They have no rounding error at the ends, or if `x1 == x2`.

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
    return jax.tree.map(lambda a, b: _line(a, b, alphas), x1, x2)


@jax.jit  # For a model on the host, it is called outside any other `jit`, once for each batch.
def _line(a: jax.Array, b: jax.Array, alphas: jax.Array) -> jax.Array:
    dtype = jnp.result_type(a)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise InputError(
            f"Inputs of type {dtype} cannot be interpolated. Convert pixels to floats; "
            "for token ids, draw the paths between their embeddings; and pass what is not "
            "to be blended, such as a mask, as `context`."
        )
    a, b = upcast(a)[None], upcast(b)[None]
    t = jnp.reshape(jnp.asarray(alphas, a.dtype), (-1,) + (1,) * (a.ndim - 1))
    # Each half is measured from its own end, which makes both ends exact.
    return jnp.where(t < 0.5, b + t * (a - b), a - (1 - t) * (a - b)).astype(dtype)


PATHS = {"line": interpolate}


def path_function(path: Path) -> Callable[..., PyTree]:
    """The function for `EDConfig.path`.

    A user's is wrapped in a new object each time, so that no cache keeps what it once closed over.
    """
    return functools.partial(path) if callable(path) else find_part("path", path, PATHS)


def points_along(paths: Paths, path: Path = "line", context: PyTree = None) -> tuple[PyTree, ...]:
    """The model's arguments: one batch with the points of each path in turn.

    The ends that anchors stand in for are left out. `context` has a row for each path. If it is
    given, a second argument repeats that row for each of the path's points.
    """
    first = 0 if paths.y2 is None else 1
    last = None if paths.y1 is None else -1
    alphas = paths.alphas[:, first:last]
    ends = paths.x1, context
    check_memory(
        alphas.size * numbers_per_row(ends), "The paths' points", "lower num_paths or num_nodes"
    )
    arrays = paths.x1, paths.x2, alphas, context
    points, context = with_auto_sharding(
        _points, *arrays, like=ends, rows=alphas.size, path=path_function(path)
    )
    return (points,) if context is None else (points, context)


def _points(
    x1: PyTree, x2: PyTree, alphas: jax.Array, context: PyTree, path: Callable[..., PyTree]
) -> tuple[PyTree, PyTree]:
    num_nodes = alphas.shape[1]

    def as_one_batch(x: jax.Array) -> jax.Array:
        one_path = jax.ShapeDtypeStruct(x.shape[1:], x.dtype)
        check_returned("path", one_path, (num_nodes, *x.shape[2:]))
        return x.reshape(alphas.size, *x.shape[2:])

    points = jax.tree.map(as_one_batch, jax.vmap(path)(x1, x2, alphas))
    return points, jax.tree.map(lambda x: jnp.repeat(x, num_nodes, axis=0), context)
