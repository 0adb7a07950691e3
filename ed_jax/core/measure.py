"""The host-side loop that measures ED on data of any size."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ed_jax.core import _outputs, estimate
from ed_jax.core._modules import wrap_static
from ed_jax.core._tally import Group, MeasuredModel, Tally, tally, tally_on_host
from ed_jax.core.config import EDConfig
from ed_jax.core.errors import InputError, check_integer, check_number
from ed_jax.core.paths import PyTree, count_examples

# Fewer paths than this give too rough a standard error to stop on.
_MIN_PATHS = 16

_draw_paths = jax.jit(estimate.draw_paths, static_argnames=("num_examples", "config"))


class Indexable(Protocol):
    """A source of examples that can be read in any order."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


def measure_ed(
    apply_fn: estimate.ModelFn,
    params: Any,
    source: Indexable | dict[str, Any],
    key: jax.Array,
    *,
    where: Any = None,
    context: PyTree = None,
    config: EDConfig = EDConfig.for_measuring(),
    embed: estimate.ModelFn | None = None,
    chunk_size: int = estimate.DEFAULT_CHUNK_SIZE,
    precision: str | None = "highest",
    transform: Callable[[Any], PyTree] | None = None,
    target_stderr: float | None = None,
    target_relative_stderr: float | None = None,
    max_paths: int = 10_000,
    devices: Sequence[Any] | None = None,
    progress: bool = True,
    memory_limit: float | None = None,
    on_host: bool = False,
) -> estimate.EDEstimate:
    """Measures a model's ED on all local devices, reading only the examples it needs.

    With the same key it measures the same paths as `estimate_ed`, whose arguments it shares.

    Args:
      source: anything with `len` and integer indexing that yields one input at a time
        (an array, a memory map, a list, a grain or TFDS source), or a dict of arrays.
      chunk_size: the most points that one device sees at once.
      transform: maps an item of `source` to the model's input, on the host.
      target_stderr: after `config.num_paths` paths, go on until the standard error is
        this small, or until `max_paths`.
      target_relative_stderr: the same, for the standard error divided by the mean.
      max_paths: where to give up on a target.
      devices: the devices to use; by default those of the parameters' mesh if they are sharded,
        or of `jax.set_mesh`, or else all local ones. Other devices each get a whole copy.
      progress: whether to show a progress bar.
      memory_limit: in bytes, for one device's buffers, the parameters included. `chunk_size`
        is lowered until the compiled program fits.
      on_host: call `apply_fn` and `embed` with NumPy arrays, and never trace them, so that they
        can run a PyTorch, ONNX or scikit-learn model. `params` is passed on as it is.

    Returns:
      The estimate, whose `config.num_paths` is the number of paths that were measured.
    """
    if hasattr(source, "shape") and hasattr(source, "columns"):
        raise InputError("Indexing a data frame gives no rows; pass it as a NumPy array.")
    size = count_examples(source) if isinstance(source, dict) else len(source)
    wanted = estimate.check_estimate(config, size, chunk_size)
    _outputs.check_rows(where, context, size)
    check_integer("max_paths", max_paths, 1)
    for target in (target_stderr, target_relative_stderr):
        if target is not None:
            check_number("A target standard error", target, minimum=1e-12)
            wanted = max(wanted, min(_MIN_PATHS, max_paths))

    if on_host and (devices or memory_limit is not None):
        raise InputError("With on_host=True, leave out devices and memory_limit; set chunk_size.")

    # Indexing a sharded array would need its mesh, and a trip to the devices for each row.
    where, context = _from_devices((where, context))
    source = _from_devices(source) if isinstance(source, dict | jax.Array) else source
    bits: Any = np.asarray(jax.random.key_data(key))
    model = MeasuredModel.of(apply_fn, embed, precision)
    params = params if on_host else wrap_static(params)
    layout = None if on_host else _Layout.of(params, devices)
    ways = layout.ways if layout else 1
    share = math.ceil(wanted / ways)

    def paths_at_once(chunk_size: int) -> int:
        return min(max(chunk_size // config.num_nodes, 1), share) * ways

    def take(indices: np.ndarray) -> PyTree:
        return jax.tree.map(lambda x: np.asarray(x[indices]), (where, context))

    def arguments(start: int, chunk_size: int) -> tuple[Any, ...]:
        numbers = np.arange(start, start + paths_at_once(chunk_size))
        alphas, *ends = jax.device_get(_draw_paths(key, numbers, size, config))
        rows = ((_read(source, i, transform), *take(i)) for i in ends)
        group = Group.between(alphas, *rows)
        if layout is None:
            return model, params, group, config, chunk_size
        return model, params, layout.put(group, layout.axes), config, chunk_size, layout

    groups: list[Tally] = []
    with jax.set_mesh(layout and layout.ambient), _progress_bar(wanted, progress) as report:
        key = jax.random.wrap_key_data(bits, impl=jax.random.key_impl(key))  # Free of any mesh.
        if layout and layout.copies:
            params = layout.put(params)
        if memory_limit is not None:
            largest = min(chunk_size, share * config.num_nodes)
            chunk_size = _fitting_chunk(functools.partial(arguments, 0), largest, memory_limit)
        group_size = paths_at_once(chunk_size)
        while True:
            for start in range(len(groups) * group_size, wanted, group_size):
                groups.append(
                    (tally_on_host if on_host else _evaluate)(*arguments(start, chunk_size))
                )
                # Waiting for the group before lets reading overlap the devices' work.
                jax.block_until_ready(groups[-2:-1])
                report(start, wanted)
            found = jax.tree.map(lambda *parts, n=wanted: np.concatenate(parts)[:n], *groups)
            measured = dataclasses.replace(config, num_paths=wanted)
            result = estimate.summarize(
                found.statistics.ed, found.totals(), measured, found.weights
            )
            estimate._report(not found.weights.any(), found.probabilities.all())
            if not np.isfinite(result.mean):
                raise InputError("The model gave NaN or infinite outputs; check its parameters.")
            report(wanted, wanted)
            needed = min(_paths_needed(result, target_stderr, target_relative_stderr), max_paths)
            if needed <= wanted:
                return result
            wanted = needed


class _Layout(NamedTuple):
    """The devices of a measurement, and the axes of their mesh over which paths are shared out."""

    mesh: Mesh
    axes: tuple[str, ...]
    copies: bool  # Whether each device runs a copy of the model alone, on a mesh of our own.

    @classmethod
    def of(cls, params: Any, devices: Sequence[Any] | None) -> "_Layout":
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
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    @property
    def ambient(self) -> Mesh | None:
        return None if self.copies else self.mesh

    def put(self, tree: PyTree, axes: tuple[str, ...] = ()) -> PyTree:
        spec = PartitionSpec(axes) if axes else PartitionSpec()
        return jax.device_put(tree, NamedSharding(self.mesh, spec))


@functools.partial(jax.jit, static_argnames=("model", "config", "chunk_size", "layout"))
def _evaluate(
    model: MeasuredModel,
    params: Any,
    group: Group,
    config: EDConfig,
    chunk_size: int,
    layout: _Layout,
) -> Tally:
    if not layout.copies:
        found = tally(model, params, group, config, chunk_size * layout.ways)
        whole = NamedSharding(layout.mesh, PartitionSpec())  # So that every host can read it.
        return (
            found if layout.mesh.explicit_axes else jax.lax.with_sharding_constraint(found, whole)
        )
    return jax.shard_map(
        lambda params, group: tally(model, params, group, config, chunk_size),
        mesh=layout.mesh,
        in_specs=(PartitionSpec(), PartitionSpec(layout.axes)),
        out_specs=PartitionSpec(layout.axes),
        check_vma=False,
    )(params, group)


def _fitting_chunk(arguments: Callable[[int], tuple[Any, ...]], size: int, limit: float) -> int:
    """A chunk of at most `size` points, whose compiled program needs at most `limit` bytes."""
    check_number("memory_limit", limit)
    while True:
        memory = _evaluate.lower(*arguments(size)).compile().memory_analysis()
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


def _from_devices(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, tree)


def _read(source: Any, indices: np.ndarray, transform: Callable[[Any], PyTree] | None) -> PyTree:
    examples = []
    for index in indices.tolist():
        if isinstance(source, dict):
            item = jax.tree.map(lambda x, index=index: x[index], source)
        else:
            item = source[index]
        example = jax.tree.map(np.asarray, transform(item) if transform else item)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(example)):
            raise InputError(f"Example {index} holds NaN or infinite values; mend or remove it.")
        examples.append(example)
    return jax.tree.map(lambda *leaves: np.stack(leaves), *examples)


def _paths_needed(
    result: estimate.EDEstimate, absolute: float | None, relative: float | None
) -> int:
    """How many paths would meet the targets, given that the error falls as `1 / √n`."""
    count, stderr = len(result.per_path), float(result.stderr)
    target = min(absolute or math.inf, relative * float(result.mean) if relative else math.inf)
    if stderr <= target or count < 2:
        return count
    return math.ceil(count * min(1.05 * (stderr / target) ** 2, 2))


@contextlib.contextmanager
def _progress_bar(total: int, show: bool) -> Iterator[Callable[[int, int], None]]:
    if not show:
        yield lambda done, total: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, desc="ED", unit="path", leave=False) as bar:

        def report(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield report
