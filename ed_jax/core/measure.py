"""The host-side loop that measures ED on data of any size."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ed_jax.core import estimate
from ed_jax.core.config import EDConfig
from ed_jax.core.errors import InputError, check_integer, check_number
from ed_jax.core.paths import PyTree, count_examples
from ed_jax.core.penalty import Paths

# Fewer paths than this give too rough a standard error to stop on.
_MIN_PATHS = 16

_draw_paths = jax.jit(estimate.draw_paths, static_argnames=("num_examples", "config"))


class Indexable(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


def measure_ed(
    apply_fn: estimate.ModelFn,
    params: Any,
    source: Indexable | dict[str, Any],
    key: jax.Array,
    *,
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
      devices: the devices to use; by default all local ones.
      progress: whether to show a progress bar.
      memory_limit: in bytes, for one device's buffers, the parameters included. `chunk_size`
        is lowered until the compiled program fits.

    Returns:
      The estimate, whose `config.num_paths` is the number of paths that were measured.
    """
    size = count_examples(source) if isinstance(source, dict) else len(source)
    wanted = estimate.check_estimate(config, size, chunk_size)
    check_integer("max_paths", max_paths, 1)
    for target in (target_stderr, target_relative_stderr):
        if target is not None:
            check_number("A target standard error", target, minimum=1e-12)
            wanted = max(wanted, min(_MIN_PATHS, max_paths))

    mesh = Mesh(np.array(devices or jax.local_devices()), ("paths",))
    params = jax.device_put(params, NamedSharding(mesh, PartitionSpec()))
    model = estimate.MeasuredModel.of(apply_fn, embed, precision)
    share = math.ceil(wanted / mesh.size)

    def paths_at_once(chunk_size: int) -> int:
        return min(max(chunk_size // config.num_nodes, 1), share) * mesh.size

    def arguments(start: int, chunk_size: int) -> tuple[Any, ...]:
        numbers = np.arange(start, start + paths_at_once(chunk_size))
        alphas, first, second = jax.device_get(_draw_paths(key, numbers, size, config))
        paths = Paths(alphas, _read(source, first, transform), _read(source, second, transform))
        paths = jax.device_put(paths, NamedSharding(mesh, PartitionSpec("paths")))
        return model, params, paths, config, chunk_size, mesh

    if memory_limit is not None:
        largest = min(chunk_size, share * config.num_nodes)
        chunk_size = _fitting_chunk(functools.partial(arguments, 0), largest, memory_limit)
    group_size = paths_at_once(chunk_size)

    groups: list[estimate.PathStatistics] = []
    with _progress_bar(wanted, progress) as report:
        while True:
            for start in range(len(groups) * group_size, wanted, group_size):
                groups.append(_evaluate(*arguments(start, chunk_size)))
                # Waiting for the group before lets reading overlap the devices' work.
                jax.block_until_ready(groups[-2:-1])
                report(start, wanted)
            statistics = jax.tree.map(
                lambda *parts, count=wanted: np.concatenate(parts)[:count], *groups
            )
            totals = jax.tree.map(lambda x: x.sum(axis=0), statistics)
            measured = dataclasses.replace(config, num_paths=wanted)
            result = estimate.summarize(statistics.ed, totals, measured)
            if not np.isfinite(result.mean):
                raise InputError("The model gave NaN or infinite outputs; check its parameters.")
            report(wanted, wanted)
            needed = min(_paths_needed(result, target_stderr, target_relative_stderr), max_paths)
            if needed <= wanted:
                return result
            wanted = needed


@functools.partial(jax.jit, static_argnames=("model", "config", "chunk_size", "mesh"))
def _evaluate(
    model: estimate.MeasuredModel,
    params: Any,
    paths: Paths,
    config: EDConfig,
    chunk_size: int,
    mesh: Mesh,
) -> estimate.PathStatistics:
    return jax.shard_map(
        lambda params, paths: estimate.path_statistics(model, params, paths, config, chunk_size),
        mesh=mesh,
        in_specs=(PartitionSpec(), PartitionSpec("paths")),
        out_specs=PartitionSpec("paths"),
        check_vma=False,
    )(params, paths)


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
