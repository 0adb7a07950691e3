"""Paths between data points, and a model's outputs along them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ed_jax.core.errors import InputError, check_fits, check_returned, find_part, refuse_if
from ed_jax.core.numerics import PyTree, upcast
from ed_jax.core.sharding import automatic

Path = str | Callable[[PyTree, PyTree, jax.Array], PyTree]


class Paths(NamedTuple):
    """A batch of `P` paths. Every array has one row for each, and `config` is static."""

    alphas: jax.Array  # [P, r]
    x1: PyTree  # The inputs at α = 1,
    x2: PyTree  # and at α = 0.
    y1: jax.Array | None = None  # Their targets, if the paths are anchored.
    y2: jax.Array | None = None
    config: Any = None  # The `EDConfig` that they were drawn for.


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


PATHS = {"line": interpolate}


def outputs_along(
    f: Callable[..., Any], paths: Paths, path: Path = "line", context: PyTree = None
) -> Any:
    """Calls `f` once, on the points of all paths in turn, except those that anchors stand in for.

    `context` has a row for each path. If it is given, `f` also gets that row for each point.
    """
    alphas = paths.alphas if paths.y1 is None else paths.alphas[:, 1:-1]
    ends = paths.x1, context
    check_fits(ends, alphas.size, "The paths' points", "lower num_paths or num_nodes")
    arrays = paths.x1, paths.x2, alphas, context
    points, context = automatic(_points, *arrays, like=ends, rows=alphas.size, path=_function(path))
    return f(points) if context is None else f(points, context)


def _function(path: Path) -> Callable[..., PyTree]:
    """A user's is a new object each time, so that no cache keeps what it once closed over."""
    return functools.partial(path) if callable(path) else find_part("path", path, PATHS)


def _points(
    x1: PyTree, x2: PyTree, alphas: jax.Array, context: PyTree, path: Callable[..., PyTree]
) -> tuple[PyTree, PyTree]:
    def flat(x: jax.Array) -> jax.Array:
        check_returned("path", jax.ShapeDtypeStruct(x.shape[1:], x.dtype), (count, *x.shape[2:]))
        return x.reshape(alphas.size, *x.shape[2:])

    count = alphas.shape[1]
    points = jax.tree.map(flat, jax.vmap(path)(x1, x2, alphas))
    return points, jax.tree.map(lambda x: jnp.repeat(x, count, axis=0), context)


def refuse_reversed(paths: Paths, path: Path) -> Any:
    """`refuse_if` a user's path runs from `x1` to `x2`, which would swap its anchors."""
    return callable(path) and refuse_if(
        automatic(_is_reversed, paths.x1, paths.x2, path=_function(path)),
        "The function for path gives x1 at α = 0, where the anchor of x2 stands. It must give x1 "
        "at α = 1, as α·x1 + (1 − α)·x2 does; swap the two.",
    )


def _is_reversed(x1: PyTree, x2: PyTree, path: Callable[..., PyTree]) -> jax.Array:
    """The first path tells."""
    x1, x2 = jax.tree.map(lambda x: x[0], (x1, x2))
    found = path(x1, x2, jnp.array([0.0, 1.0]))
    if [x.shape[1:] for x in jax.tree.leaves(found)] != [x.shape for x in jax.tree.leaves(x1)]:
        return jnp.array(False)  # It leads into another space.
    leaves = (map(upcast, jax.tree.leaves(tree)) for tree in (found, x1, x2))
    along = [jnp.sum((x[1] - x[0]) * (a - b)) for x, a, b in zip(*leaves, strict=True)]
    return jnp.stack(along).sum() < 0
