"""Puts batches on the devices, sharded by row."""

import collections
import contextlib
import functools
import os
from collections.abc import Generator, Iterator

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ed_jax import storage
from ed_jax.data.sources import ArraySource, Source
from ed_jax.data.transforms import batches, workers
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
) -> Generator[Batch, None, None]:
    """Yields the `inputs` and `labels` of each step. Each host reads its own rows only."""
    plan = _plan(source, pipeline, sharding, batch_size, threads=1)
    read = functools.partial(plan.for_training, seed)
    if plan.needs_host_work(train=True):
        with contextlib.closing(workers.prefetch(read, steps, num_workers)) as stream:
            yield from _to_devices(stream, sharding)
        return
    assert isinstance(source, ArraySource)
    if source.inputs.nbytes > MAX_RESIDENT_BYTES:
        yield from _to_devices(map(read, steps), sharding)
        return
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
    plan = _plan(source, pipeline, sharding, batch_size, threads=min(os.cpu_count() or 1, 16))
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
        # Workers hand over shared memory, which a CPU device would alias after its release.
        owned = {name: x if x.flags.owndata else np.array(x) for name, x in batch.items()}
        queue.append(jax.make_array_from_process_local_data(sharding, owned))
        if len(queue) > 1:
            yield queue.popleft()
    yield from queue
