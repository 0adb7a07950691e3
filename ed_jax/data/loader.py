"""From a seed and a step to a batch on the devices, sharded by row.

A batch is a pure function of those two, so a run resumes from its step alone, on any number of
hosts, devices and workers.
"""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import math
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import jax
import joblib
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.data import workers
from ed_jax.data.images import ImagePipeline
from ed_jax.data.sources import ArraySource, Source

Batch = dict[str, jax.Array]
HostBatch = dict[str, np.ndarray]

# Arrays up to this size are copied to every device once, and only indices move afterwards.
MAX_RESIDENT_BYTES = 256 * 2**20
# Reads from a bucket wait on the network, and not on a core.
_REMOTE_THREADS = 32


_generators = threading.local()  # Seeding one takes a twentieth of the time of making one.


@functools.lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, size: int) -> np.ndarray:
    rng = vars(_generators).get("own") or vars(_generators).setdefault(
        "own", np.random.RandomState()
    )
    rng.seed([seed, epoch])
    return rng.permutation(size).astype(np.int32)


def shuffled_indices(seed: int, positions: np.ndarray, size: int) -> np.ndarray:
    """The examples at these positions of an endless stream, shuffled anew for each epoch."""
    epochs, offsets = np.divmod(positions, size)
    ends = itertools.pairwise([0, *np.flatnonzero(np.diff(epochs)) + 1, len(epochs)])
    return np.concatenate([_epoch_order(seed, int(epochs[a]), size)[offsets[a:b]] for a, b in ends])


def needs_host_work(source: Source, pipeline: ImagePipeline, train: bool) -> bool:
    """Whether examples must be read one by one, and not sliced from an array."""
    return not isinstance(source, ArraySource) or pipeline.changes(source.inputs.shape[1:], train)


@dataclasses.dataclass(frozen=True, eq=False)
class Batches:
    """One host's rows of each batch.

    Attributes:
      batch_size: over all hosts.
      rows: which rows of each batch this host reads.
      threads: how many examples to read at once.
    """

    source: Source
    pipeline: ImagePipeline
    batch_size: int
    rows: np.ndarray
    threads: int = 1

    def positions(self, number: int) -> np.ndarray:
        """Where this host's rows of a batch lie in the stream of examples."""
        return number * self.batch_size + self.rows.astype(np.int64)

    def for_training(self, seed: int, step: int, part: slice = slice(None)) -> HostBatch:
        """Shuffled and augmented `inputs`, and their `labels`."""
        positions = self.positions(step)[part]
        indices = shuffled_indices(seed, positions, len(self.source))
        return self._read(indices, lambda i: np.random.default_rng([seed, positions[i]]), True)

    def for_evaluation(self, number: int) -> HostBatch:
        """Examples in order. The last batch is padded, and `mask` marks the real rows."""
        positions = self.positions(number)
        indices, rows = np.unique(np.minimum(positions, len(self.source) - 1), return_inverse=True)
        batch = self._read(indices, lambda i: None, False)
        if len(indices) < len(rows):
            batch = {name: x[rows] for name, x in batch.items()}
        return batch | {"mask": positions < len(self.source)}

    def _read(
        self, indices: np.ndarray, rng: Callable[[int], np.random.Generator | None], train: bool
    ) -> HostBatch:
        if isinstance(self.source, ArraySource) and not needs_host_work(
            self.source, self.pipeline, train
        ):
            return {"inputs": self.source.inputs[indices], "labels": self.source.labels[indices]}

        def read(row: int) -> tuple[np.ndarray, int]:
            return self.pipeline.read(self.source, int(indices[row]), rng(row))

        if self.threads > 1:
            with concurrent.futures.ThreadPoolExecutor(self.threads) as pool:
                examples = list(pool.map(read, range(len(indices))))
        else:
            examples = [read(row) for row in range(len(indices))]
        inputs, labels = zip(*examples, strict=True)
        dtype = np.float32 if np.asarray(labels[0]).dtype.kind == "f" else np.int32
        return {"inputs": np.stack(inputs), "labels": np.array(labels, dtype)}


class Waits:
    """The time for which the devices had finished their steps, and had no batch.

    Attributes:
      busy: a result of the last step that was queued.
    """

    def __init__(self) -> None:
        self.busy: Any = None
        self.seconds, self.batches = 0.0, 0

    def until(self, future: concurrent.futures.Future[Any]) -> Any:
        """Waits for a batch. The first one does not count, as the workers are starting."""
        self.batches += 1
        if self.busy is not None and not future.done():
            jax.block_until_ready(self.busy)
            start = time.perf_counter()
            concurrent.futures.wait([future])
            self.seconds += time.perf_counter() - start
        return future.result()

    def take(self, steps_per_second: float) -> tuple[float, float]:
        """The seconds since the last call, and their share of the steps' time."""
        seconds, batches = self.seconds, self.batches
        self.seconds, self.batches = 0.0, 0
        return seconds, min(seconds * steps_per_second / max(batches, 1), 1.0)


def train_batches(
    source: Source,
    pipeline: ImagePipeline,
    sharding: NamedSharding,
    *,
    batch_size: int,
    seed: int,
    steps: range,
    num_workers: int = 0,
    waits: Waits | None = None,
) -> Generator[Batch, None, None]:
    """Yields the `inputs` and `labels` of each step. Each host reads its own rows only."""
    plan = _plan(source, pipeline, sharding, batch_size, threads=1)
    if is_resident(source, pipeline):
        gather = resident(source, sharding)
        yield from (gather(shuffled_indices(seed, plan.positions(i), len(source))) for i in steps)
        return
    sliced = not needs_host_work(source, pipeline, True)
    place = functools.partial(jax.make_array_from_process_local_data, sharding)
    with contextlib.closing(_from_host(plan, seed, steps, 0 if sliced else num_workers)) as stream:
        yield from _ahead(map(place, stream), waits or Waits())


def _from_host(
    plan: Batches, seed: int, steps: range, num_workers: int
) -> Generator[HostBatch, None, None]:
    """Workers read pieces of a batch, so that their memory does not grow with it."""
    rows = size = len(plan.rows)
    if num_workers:
        size = workers.rows_in_piece(np.asarray(plan.pipeline.read(plan.source, 0)[0]).nbytes, rows)
    parts = [slice(start, start + size) for start in range(0, rows, size)]
    read = functools.partial(_read_piece, plan, seed, steps, parts)
    with contextlib.closing(workers.prefetch(read, len(steps) * len(parts), num_workers)) as pieces:
        for _ in steps:
            batch: HostBatch = {}
            for part in parts:  # Each piece is copied as it comes, which frees its shared memory.
                for name, x in next(pieces).items():
                    if name not in batch:
                        batch[name] = np.empty((rows, *x.shape[1:]), x.dtype)
                    batch[name][part] = x
            yield batch


def _read_piece(
    plan: Batches, seed: int, steps: range, parts: list[slice], number: int
) -> HostBatch:
    index, piece = divmod(number, len(parts))
    return plan.for_training(seed, steps[index], parts[piece])


def is_resident(source: Any, pipeline: ImagePipeline) -> bool:
    """Whether training keeps all of it on the devices."""
    sliced = not needs_host_work(source, pipeline, True)
    return sliced and source.inputs.nbytes <= MAX_RESIDENT_BYTES


def resident(source: Any, sharding: NamedSharding) -> Callable[[np.ndarray], Batch]:
    """Copies arrays to every device, and returns what takes this host's indices of them."""
    place = jax.make_array_from_process_local_data
    arrays = {"inputs": source.inputs, "labels": source.labels}
    arrays = place(NamedSharding(sharding.mesh, PartitionSpec()), arrays)
    return lambda indices: _gather(arrays, place(sharding, indices), sharding)


@functools.partial(jax.jit, static_argnames="sharding")
def _gather(data: Batch, indices: jax.Array, sharding: NamedSharding) -> Batch:
    return jax.lax.with_sharding_constraint(jax.tree.map(lambda x: x[indices], data), sharding)


def evaluation_batches(
    source: Source, pipeline: ImagePipeline, sharding: NamedSharding, *, batch_size: int
) -> Iterator[Batch]:
    """Yields every example exactly once, as `inputs`, `labels` and a `mask` of the real rows."""
    plan = _plan(source, pipeline, sharding, batch_size, threads=min(joblib.cpu_count(), 16))
    for number in range(math.ceil(len(source) / batch_size)):
        yield jax.make_array_from_process_local_data(sharding, plan.for_evaluation(number))


def _plan(
    source: Source, pipeline: ImagePipeline, sharding: NamedSharding, batch_size: int, threads: int
) -> Batches:
    slices = sharding.addressable_devices_indices_map((batch_size,)).values()
    rows = np.unique([np.arange(batch_size)[index] for index in slices])
    remote = storage.is_remote(source.describe(0))
    return Batches(source, pipeline, batch_size, rows, _REMOTE_THREADS if remote else threads)


def _ahead(stream: Iterator[Batch], waits: Waits) -> Generator[Batch, None, None]:
    """The same batches, of which a thread keeps two ready."""
    pool = concurrent.futures.ThreadPoolExecutor(1)
    queue = collections.deque(pool.submit(next, stream, None) for _ in range(2))
    try:
        while (batch := waits.until(queue.popleft())) is not None:
            queue.append(pool.submit(next, stream, None))
            yield batch
    finally:
        pool.shutdown(cancel_futures=True)


@dataclasses.dataclass(frozen=True)
class Unaugmented:
    """A source's inputs as they are evaluated, one at a time."""

    source: Source
    pipeline: ImagePipeline

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.pipeline.read(self.source, index)[0]


def example_input(splits: Sequence[Source], pipeline: ImagePipeline) -> np.ndarray:
    """One input as the model's preprocessing gets it, which all others resemble."""
    if not pipeline.size and any(isinstance(source[0][0], bytes) for source in splits):
        raise InputError("Image files need a common size; set data.image_size, for example to 32.")
    return pipeline.read(splits[0], 0)[0]
