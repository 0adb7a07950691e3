"""Puts batches on the devices, sharded by row."""

import collections
import contextlib
import functools
import math
from collections.abc import Generator, Iterator

import jax
import joblib
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ed_jax import storage
from ed_jax.data.sources import ArraySource, Source
from ed_jax.data.transforms import _feeding, batches, workers
from ed_jax.data.transforms.images import ImagePipeline

Batch = dict[str, jax.Array]

# Arrays up to this size are copied to every device once, and only indices move afterwards.
MAX_RESIDENT_BYTES = 256 * 2**20
# Reads from a bucket wait on the network, and not on a core.
_REMOTE_THREADS = 32


def train_batches(
    source: Source,
    pipeline: ImagePipeline,
    sharding: NamedSharding,
    *,
    batch_size: int,
    seed: int,
    steps: range,
    num_workers: int = 0,
    _waits: _feeding.Waits | None = None,
) -> Generator[Batch, None, None]:
    """Yields the `inputs` and `labels` of each step. Each host reads its own rows only."""
    plan = _plan(source, pipeline, sharding, batch_size, threads=1)
    if plan.needs_host_work(train=True):
        stream = _from_workers(plan, seed, steps, num_workers)
    elif isinstance(source, ArraySource) and source.inputs.nbytes > MAX_RESIDENT_BYTES:
        stream = (plan.for_training(seed, step) for step in steps)
    else:
        yield from _from_resident(plan, sharding, seed, steps)
        return
    place = functools.partial(jax.make_array_from_process_local_data, sharding)
    with contextlib.closing(stream):
        yield from _feeding.ahead(map(place, stream), _waits or _feeding.Waits())


def _from_workers(
    plan: batches.Batches, seed: int, steps: range, num_workers: int
) -> Generator[batches.HostBatch, None, None]:
    """Workers read pieces of a batch, so that their memory does not grow with it."""
    example = np.asarray(plan.pipeline.read(plan.source, 0)[0]) if num_workers else None
    rows = len(plan.rows)
    size = rows if example is None else _feeding.rows_in_piece(example.nbytes, rows)
    pieces = batches._Pieces(plan, seed, steps, math.ceil(rows / size))
    numbers = range(len(steps) * pieces.count)
    with contextlib.closing(workers.prefetch(pieces.read, numbers, num_workers)) as stream:
        for _ in steps:
            yield pieces.join(stream)


def _from_resident(
    plan: batches.Batches, sharding: NamedSharding, seed: int, steps: range
) -> Iterator[Batch]:
    source = plan.source
    assert isinstance(source, ArraySource)
    resident = jax.make_array_from_process_local_data(
        NamedSharding(sharding.mesh, PartitionSpec()),
        {"inputs": source.inputs, "labels": source.labels},
    )
    for step in steps:
        indices = batches.shuffled_indices(seed, plan.positions(step), len(source))
        yield _gather(resident, jax.make_array_from_process_local_data(sharding, indices), sharding)


def evaluation_batches(
    source: Source, pipeline: ImagePipeline, sharding: NamedSharding, *, batch_size: int
) -> Iterator[Batch]:
    """Yields every example exactly once, as `inputs`, `labels` and a `mask` of the real rows."""
    plan = _plan(source, pipeline, sharding, batch_size, threads=min(joblib.cpu_count(), 16))
    return _to_devices(map(plan.for_evaluation, range(plan.count())), sharding)


def _plan(
    source: Source, pipeline: ImagePipeline, sharding: NamedSharding, batch_size: int, threads: int
) -> batches.Batches:
    slices = sharding.addressable_devices_indices_map((batch_size,)).values()
    rows = np.unique([np.arange(batch_size)[index] for index in slices])
    if storage.is_remote(source.describe(0)):
        threads = _REMOTE_THREADS
    return batches.Batches(source, pipeline, batch_size, rows, threads)


@functools.partial(jax.jit, static_argnames="sharding")
def _gather(data: Batch, indices: jax.Array, sharding: NamedSharding) -> Batch:
    return jax.lax.with_sharding_constraint(jax.tree.map(lambda x: x[indices], data), sharding)


def _to_devices(stream: Iterator[batches.HostBatch], sharding: NamedSharding) -> Iterator[Batch]:
    """Keeps one transfer in flight while the batch before it is used."""
    queue: collections.deque[Batch] = collections.deque()
    for batch in stream:
        queue.append(jax.make_array_from_process_local_data(sharding, batch))
        if len(queue) > 1:
            yield queue.popleft()
    yield from queue
