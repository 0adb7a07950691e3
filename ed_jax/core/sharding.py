"""Lets the method's own steps run on a mesh with Explicit axes.

They gather, pad and reshape across examples, for which JAX cannot infer a sharding. So the compiler
chooses inside them, while the user's model runs outside, with the types that it was written for.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from ed_jax.core.numerics import PyTree


def with_auto_sharding(
    step: Callable[..., Any], *arrays: Any, like: PyTree = None, rows: int = 1, **static: Any
) -> Any:
    """`step(*arrays, **static)`, with any Explicit axes turned to Auto while it runs.

    The results are replicated, unless they mirror the pytree `like`, with `rows` rows. Each is then
    sharded as its model is, except along rows that do not divide evenly.
    """
    meshes = [
        jax.sharding.get_abstract_mesh(),
        *(_sharding(x).mesh for x in jax.tree.leaves(arrays)),
    ]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return step(*arrays, **static)

    def spec(x: Any) -> PartitionSpec:
        first, *others = _sharding(x).spec or (None,)
        ways = math.prod(mesh.shape[axis] for axis in jax.tree.leaves(first))
        return PartitionSpec(None if rows % ways else first, *others)

    specs, tree = jax.tree.flatten(PartitionSpec() if like is None else jax.tree.map(spec, like))
    return _run(step, tuple(static.items()), mesh, tuple(specs), tree, arrays)


def _sharding(x: Any) -> NamedSharding:
    return jax.typeof(x).sharding


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def _run(
    step: Callable[..., Any],
    static: tuple[tuple[str, Any], ...],
    mesh: AbstractMesh,
    specs: tuple[PartitionSpec, ...],
    tree: Any,
    arrays: tuple[Any, ...],
) -> Any:
    shardings = tree.unflatten([NamedSharding(mesh, spec) for spec in specs])
    bound = functools.partial(step, **dict(static))
    return jax.sharding.auto_axes(bound, axes=mesh.explicit_axes, out_sharding=shardings)(*arrays)
