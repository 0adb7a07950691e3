"""How `measure_ed` shares paths out over devices, and keeps within their memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ed_jax.core.errors import InputError, check_number
from ed_jax.core.numerics import PyTree
from ed_jax.core.tracing import Program


class Layout(NamedTuple):
    """The devices of a measurement, and the axes of their mesh over which paths are shared out."""

    mesh: Mesh
    axes: tuple[str, ...]
    copies: bool  # Whether each device runs a copy of the model alone, on a mesh of our own.

    @classmethod
    def of(cls, params: Any, devices: Sequence[Any] | None) -> "Layout":
        """That of the parameters if they are sharded, or of `jax.set_mesh`, or of copies."""
        shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(params))
        split = [s for s in shardings if isinstance(s, NamedSharding) and not s.is_fully_replicated]
        mesh = split[0].mesh if split else jax.sharding.get_mesh()
        assert isinstance(mesh, Mesh)
        if mesh.empty or (devices and set(devices) != set(mesh.devices.flat)):
            return cls(Mesh(np.array(devices or jax.local_devices()), ("paths",)), ("paths",), True)
        # Paths split along an axis that splits a weight would make the compiler gather the weight.
        taken = jax.tree.leaves([tuple(sharding.spec) for sharding in split])
        return cls(mesh, tuple(axis for axis in mesh.axis_names if axis not in taken), False)

    @property
    def ways(self) -> int:
        """Into how many shares a group of paths is cut."""
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    @property
    def ambient(self) -> Mesh | None:
        """The mesh that the model is to find set."""
        return None if self.copies else self.mesh

    def put(self, tree: PyTree, axes: tuple[str, ...] = ()) -> PyTree:
        """On the mesh, with rows split along `axes`."""
        spec = PartitionSpec(axes) if axes else PartitionSpec()
        return jax.device_put(tree, NamedSharding(self.mesh, spec))

    def program(self, f: Callable[..., PyTree], params: Any, group: Any, shared: bool) -> Program:
        """`f(params, group)`, whose results every host can read.

        If `shared`, it treats each path alone, so that each copy of the model can take a share.
        """

        def whole(params: Any, group: Any) -> PyTree:
            if self.copies and shared:
                rows = PartitionSpec(self.axes)
                specs: Any = {"in_specs": (PartitionSpec(), rows), "out_specs": rows}
                return jax.shard_map(f, mesh=self.mesh, check_vma=False, **specs)(params, group)
            found, everywhere = f(params, group), NamedSharding(self.mesh, PartitionSpec())
            if self.mesh.explicit_axes:
                return found
            return jax.lax.with_sharding_constraint(found, everywhere)

        program = Program(whole, params, group)
        if self.copies:  # As with the parameters, of those that the model closes over.
            program.consts = self.put(program.consts)
        return program


def fitting_chunk(lower: Callable[[int], jax.stages.Lowered], size: int, limit: float) -> int:
    """A chunk of at most `size` points, whose compiled program needs at most `limit` bytes."""
    check_number("memory_limit", limit)
    while True:
        memory = lower(size).compile().memory_analysis()
        if memory is None:
            raise InputError("This backend does not report its memory; set chunk_size instead.")
        fixed = memory.argument_size_in_bytes + memory.output_size_in_bytes
        if fixed + memory.temp_size_in_bytes <= limit:
            return size
        if size == 1:
            needed = (fixed + memory.temp_size_in_bytes) / 2**30
            raise InputError(f"Even one point at a time needs {needed:.3g} GiB; raise the limit.")
        room = (limit - fixed) / max(memory.temp_size_in_bytes, 1)
        size = max(int(size * min(room, 0.75)), 1)
