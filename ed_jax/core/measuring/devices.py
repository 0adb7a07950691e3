"""How `measure_ed` shares paths out over devices, and keeps within their memory."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ed_jax.core.compiling import Effort
from ed_jax.core.errors import InputError, check_number
from ed_jax.core.measuring.groups import Group
from ed_jax.core.measuring.params import wrap_static
from ed_jax.core.measuring.programs import Program
from ed_jax.core.numerics import PyTree

GroupFn = Callable[[Any, Group], PyTree]  # It takes the parameters and a group.


class Placement:
    """Where a model runs. This base class is for a model on the host, which uses no device.

    Attributes:
      params: the model's parameters, where it needs them.
      shares: into how many shares a group of paths is cut, each for some of the devices.
      shares_per_call: how many of those shares one call of the model sees.
    """

    shares = shares_per_call = 1

    def __init__(self, params: Any) -> None:
        self.params = params

    def share_out(self, group: Group) -> Group:
        """Gives each device its share of the paths."""
        return group

    def replicate(self, group: Group) -> Group:
        """Gives each device all of the paths."""
        return group

    def as_one_call(self, group: Group) -> Group:
        """Places `shares_per_call` shares of paths as one call of the model sees them."""
        return self.share_out(group) if self.shares_per_call > 1 else self.replicate(group)

    def program(self, f: GroupFn, group: Group, effort: Effort, path_by_path: bool) -> Any:
        """Prepares `f(params, group)` for groups like this one. Every host can read its results.

        `path_by_path` promises that `f` treats each path alone, and returns a row for each.
        """
        return f


class _OneDevice(Placement):
    """A single device. Without a mesh, it shares traces and programs with `estimate_ed`."""

    def __init__(self, params: Any, device: Any) -> None:
        super().__init__(jax.device_put(params, device))
        self._device = device

    def share_out(self, group: Group) -> Group:
        return jax.device_put(group, self._device)

    def replicate(self, group: Group) -> Group:
        return self.share_out(group)

    def program(self, f: GroupFn, group: Group, effort: Effort, path_by_path: bool) -> Any:
        program = Program(f, self.params, group, effort=effort)
        program.consts = jax.device_put(program.consts, self._device)  # What it closes over.
        return program


class _OnMesh(Placement):
    """One model on the user's mesh. The paths are shared out over its `axes`."""

    def __init__(self, params: Any, mesh: Mesh, axes: tuple[str, ...]) -> None:
        super().__init__(params)
        self._mesh, self._rows = mesh, PartitionSpec(axes) if axes else PartitionSpec()
        self._everywhere = NamedSharding(mesh, PartitionSpec())
        self.shares = self.shares_per_call = math.prod(mesh.shape[axis] for axis in axes)

    def share_out(self, group: Group) -> Group:
        return jax.device_put(group, NamedSharding(self._mesh, self._rows))

    def replicate(self, group: Group) -> Group:
        return jax.device_put(group, self._everywhere)

    def program(self, f: GroupFn, group: Group, effort: Effort, path_by_path: bool) -> Any:
        def replicated(params: Any, group: Group) -> PyTree:
            results = f(params, group)
            if self._mesh.explicit_axes:  # Then `with_auto_sharding` has replicated them.
                return results
            return jax.lax.with_sharding_constraint(results, self._everywhere)

        return Program(replicated, self.params, group, effort=effort)


class _Copies(_OnMesh):
    """A whole copy of the model on each device, which measures its own share of the paths."""

    def __init__(self, params: Any, devices: Sequence[Any]) -> None:
        super().__init__(params, Mesh(np.array(devices), ("paths",)), ("paths",))
        self.params, self.shares_per_call = jax.device_put(params, self._everywhere), 1

    def program(self, f: GroupFn, group: Group, effort: Effort, path_by_path: bool) -> Any:
        if path_by_path:
            on_each_device = jax.shard_map(
                f,
                mesh=self._mesh,
                in_specs=(PartitionSpec(), self._rows),
                out_specs=self._rows,
                check_vma=False,
            )
            program = Program(on_each_device, self.params, group, effort=effort)
        else:
            program = super().program(f, group, effort, path_by_path)
        program.consts = jax.device_put(program.consts, self._everywhere)  # What it closes over.
        return program


@contextlib.contextmanager
def place_model(params: Any, devices: Sequence[Any] | None, on_host: bool) -> Iterator[Placement]:
    """Chooses the mesh to measure on, and sets it for the model while the context lasts.

    That is the parameters' own if they are sharded, and else the current one. If there is neither,
    or if `devices` names others, each device gets a copy of the model.
    """
    if on_host:
        with _without_mesh():
            yield Placement(params)
        return
    params = wrap_static(params)
    shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(params))
    split = [x for x in shardings if isinstance(x, NamedSharding) and not x.is_fully_replicated]
    mesh = split[0].mesh if split else jax.sharding.get_mesh()
    assert isinstance(mesh, Mesh)
    if mesh.empty or (devices and set(devices) != set(mesh.devices.flat)):
        devices = devices or jax.local_devices()
        with _without_mesh():
            yield _OneDevice(params, devices[0]) if len(devices) == 1 else _Copies(params, devices)
        return
    # Paths split along an axis that splits a weight would make the compiler gather the weight.
    taken = jax.tree.leaves([tuple(sharding.spec) for sharding in split])
    with jax.set_mesh(mesh):
        yield _OnMesh(params, mesh, tuple(axis for axis in mesh.axis_names if axis not in taken))


def _without_mesh() -> contextlib.AbstractContextManager[Any]:
    # To JAX's caches, a mesh that is set to None differs from one that was never set.
    return contextlib.nullcontext() if jax.sharding.get_mesh().empty else jax.set_mesh(None)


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
