"""Data parallelism: parameters on every device, and batches split by row."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ed_jax.core.numerics import PyTree


def data_mesh(devices: Sequence[Any] | None = None) -> Mesh:
    """One axis over all devices of all hosts. It is Auto, so models need no annotations."""
    return Mesh(np.array(devices or jax.devices()), ("data",))


def replicated(mesh: Mesh) -> NamedSharding:
    """A whole copy on each device."""
    return NamedSharding(mesh, PartitionSpec())


def by_row(mesh: Mesh, axis: int = 0) -> NamedSharding:
    """Split along one axis."""
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, "data"))


def replicate(tree: PyTree, mesh: Mesh) -> PyTree:
    """Puts host values, which must be the same on all hosts, on every device."""
    return jax.make_array_from_process_local_data(replicated(mesh), jax.tree.map(np.asarray, tree))
