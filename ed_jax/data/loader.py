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
_MAX_EVALUATION_THREADS = 16
_BATCHES_AHEAD = 2

# Each thread keeps one generator, as seeding one takes a twentieth of the time of making one.
_thread_state = threading.local()


@functools.lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, size: int) -> np.ndarray:
    if not hasattr(_thread_state, "rng"):
        _thread_state.rng = np.random.RandomState()
    _thread_state.rng.seed([seed, epoch])
    return _thread_state.rng.permutation(size).astype(np.int32)


def shuffled_indices(seed: int, positions: np.ndarray, size: int) -> np.ndarray:
    """Returns the examples at these positions of an endless stream, shuffled anew in each epoch."""
    epochs, offsets = np.divmod(positions, size)
    epoch_changes = np.flatnonzero(np.diff(epochs)) + 1
    indices = []
    for start, stop in itertools.pairwise([0, *epoch_changes, len(epochs)]):
        order = _epoch_order(seed, int(epochs[start]), size)
        indices.append(order[offsets[start:stop]])
    return np.concatenate(indices)


def needs_host_work(source: Source, pipeline: ImagePipeline, train: bool) -> bool:
    """Tells whether examples must be read one by one, and cannot be sliced from an array."""
    return not isinstance(source, ArraySource) or pipeline.changes(source.inputs.shape[1:], train)


@dataclasses.dataclass(frozen=True, eq=False)
class Batches:
    """Reads one host's rows of any batch.

    Attributes:
      batch_size: the number of rows in a batch, over all hosts.
      rows: which rows of each batch this host reads.
      threads: how many examples to read at once.
    """

    source: Source
    pipeline: ImagePipeline
    batch_size: int
    rows: np.ndarray
    threads: int = 1

    def positions(self, number: int) -> np.ndarray:
        """Returns where this host's rows of the batch `number` lie in the stream of examples."""
        return number * self.batch_size + self.rows.astype(np.int64)

    def for_training(self, seed: int, step: int, part: slice = slice(None)) -> HostBatch:
        """Reads a step's shuffled and augmented `inputs` and their `labels`, or a part of them."""
        positions = self.positions(step)[part]
        indices = shuffled_indices(seed, positions, len(self.source))
        return self._read(
            indices, rng_of_row=lambda row: np.random.default_rng([seed, positions[row]])
        )

    def for_evaluation(self, number: int) -> HostBatch:
        """Reads examples in order. The last batch is padded, and `mask` marks the real rows."""
        positions = self.positions(number)
        # The padding repeats the last example, which is read only once.
        padded = np.minimum(positions, len(self.source) - 1)
        indices, example_of_row = np.unique(padded, return_inverse=True)
        batch = self._read(indices)
        if len(indices) < len(example_of_row):
            batch = {name: array[example_of_row] for name, array in batch.items()}
        return batch | {"mask": positions < len(self.source)}

    def _read(
        self, indices: np.ndarray, rng_of_row: Callable[[int], np.random.Generator] | None = None
    ) -> HostBatch:
        """Reads the examples at `indices`, and augments them if there is an `rng_of_row`."""
        source = self.source
        train = rng_of_row is not None
        if isinstance(source, ArraySource) and not needs_host_work(source, self.pipeline, train):
            return {"inputs": source.inputs[indices], "labels": source.labels[indices]}

        def read_row(row: int) -> tuple[np.ndarray, int]:
            rng = rng_of_row(row) if rng_of_row else None
            return self.pipeline.read(source, int(indices[row]), rng)

        if self.threads > 1:
            with concurrent.futures.ThreadPoolExecutor(self.threads) as pool:
                examples = list(pool.map(read_row, range(len(indices))))
        else:
            examples = [read_row(row) for row in range(len(indices))]
        inputs, labels = zip(*examples, strict=True)
        dtype = np.float32 if np.asarray(labels[0]).dtype.kind == "f" else np.int32
        return {"inputs": np.stack(inputs), "labels": np.array(labels, dtype)}


class Waits:
    """Measures the time for which the devices had finished their steps, and had no batch.

    Attributes:
      busy: a result of the last step that was queued, which the training loop sets.
      seconds: the time spent waiting since the last call of `take`.
      batches: the number of batches since the last call of `take`.
    """

    def __init__(self) -> None:
        self.busy: jax.Array | None = None
        self.seconds = 0.0
        self.batches = 0

    def until(self, future: concurrent.futures.Future[Any]) -> Any:
        """Waits for a batch. The first wait is not timed, as the workers are starting."""
        self.batches += 1
        if self.busy is not None and not future.done():
            jax.block_until_ready(self.busy)
            start = time.perf_counter()
            concurrent.futures.wait([future])
            self.seconds += time.perf_counter() - start
        return future.result()

    def take(self, steps_per_second: float) -> tuple[float, float]:
        """Returns the seconds waited and their share of the steps' time, and resets the count."""
        seconds = self.seconds
        share = min(seconds * steps_per_second / max(self.batches, 1), 1.0)
        self.seconds = 0.0
        self.batches = 0
        return seconds, share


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
    batches = _this_hosts_batches(source, pipeline, sharding, batch_size, threads=1)
    if is_resident(source, pipeline):
        gather = resident(source, sharding)
        for step in steps:
            yield gather(shuffled_indices(seed, batches.positions(step), len(source)))
        return
    if not needs_host_work(source, pipeline, train=True):
        num_workers = 0  # An array is only sliced, which needs no other process.
    to_devices = functools.partial(jax.make_array_from_process_local_data, sharding)
    with contextlib.closing(_host_batches(batches, seed, steps, num_workers)) as stream:
        yield from _keep_ahead(map(to_devices, stream), waits or Waits())


def _host_batches(
    batches: Batches, seed: int, steps: range, num_workers: int
) -> Generator[HostBatch, None, None]:
    """Yields this host's rows for each step.

    Workers read a batch in pieces, so that their memory does not grow with its size.
    """
    num_rows = len(batches.rows)
    piece_rows = num_rows
    if num_workers:
        example, _ = batches.pipeline.read(batches.source, 0)
        piece_rows = workers.rows_in_piece(np.asarray(example).nbytes, num_rows)
    parts = [slice(start, start + piece_rows) for start in range(0, num_rows, piece_rows)]
    read = functools.partial(_read_piece, batches, seed, steps, parts)
    with contextlib.closing(workers.prefetch(read, len(steps) * len(parts), num_workers)) as pieces:
        for _ in steps:
            yield _join_pieces(pieces, parts, num_rows)


def _read_piece(
    batches: Batches, seed: int, steps: range, parts: list[slice], number: int
) -> HostBatch:
    """Reads one piece. They are numbered through the parts of one step, then of the next."""
    step_index, part_index = divmod(number, len(parts))
    return batches.for_training(seed, steps[step_index], parts[part_index])


def _join_pieces(pieces: Iterator[HostBatch], parts: list[slice], num_rows: int) -> HostBatch:
    """Fills a batch from the next pieces. Each is copied as it comes, to free its shared memory."""
    batch: HostBatch = {}
    for part in parts:
        for name, array in next(pieces).items():
            if name not in batch:
                batch[name] = np.empty((num_rows, *array.shape[1:]), array.dtype)
            batch[name][part] = array
    return batch


def is_resident(source: Source, pipeline: ImagePipeline) -> bool:
    """Tells whether training keeps the whole source on the devices."""
    if not isinstance(source, ArraySource) or needs_host_work(source, pipeline, train=True):
        return False
    return source.inputs.nbytes <= MAX_RESIDENT_BYTES


def resident(source: Source, sharding: NamedSharding) -> Callable[[np.ndarray], Batch]:
    """Copies a source that `is_resident` to every device.

    Returns:
      A function from this host's indices of examples to a batch that is sharded by row.
    """
    assert isinstance(source, ArraySource)
    replicated = NamedSharding(sharding.mesh, PartitionSpec())
    arrays = jax.make_array_from_process_local_data(
        replicated, {"inputs": source.inputs, "labels": source.labels}
    )

    def gather(indices: np.ndarray) -> Batch:
        sharded_indices = jax.make_array_from_process_local_data(sharding, indices)
        return _gather(arrays, sharded_indices, sharding)

    return gather


@functools.partial(jax.jit, static_argnames="sharding")
def _gather(data: Batch, indices: jax.Array, sharding: NamedSharding) -> Batch:
    return jax.lax.with_sharding_constraint(jax.tree.map(lambda x: x[indices], data), sharding)


def evaluation_batches(
    source: Source, pipeline: ImagePipeline, sharding: NamedSharding, *, batch_size: int
) -> Iterator[Batch]:
    """Yields every example exactly once, as `inputs`, `labels` and a `mask` of the real rows."""
    threads = min(joblib.cpu_count(), _MAX_EVALUATION_THREADS)
    batches = _this_hosts_batches(source, pipeline, sharding, batch_size, threads)
    for number in range(math.ceil(len(source) / batch_size)):
        yield jax.make_array_from_process_local_data(sharding, batches.for_evaluation(number))


def _this_hosts_batches(
    source: Source, pipeline: ImagePipeline, sharding: NamedSharding, batch_size: int, threads: int
) -> Batches:
    """Makes the reader of the rows that lie on this host's devices."""
    device_slices = sharding.addressable_devices_indices_map((batch_size,)).values()
    rows = np.unique([np.arange(batch_size)[index] for index in device_slices])
    if storage.is_remote(source.describe(0)):
        threads = _REMOTE_THREADS
    return Batches(source, pipeline, batch_size, rows, threads)


def _keep_ahead(stream: Iterator[Batch], waits: Waits) -> Generator[Batch, None, None]:
    """Yields a stream's batches, while a thread gets the next ones ready."""
    pool = concurrent.futures.ThreadPoolExecutor(1)
    pending = collections.deque(pool.submit(next, stream, None) for _ in range(_BATCHES_AHEAD))
    try:
        while True:
            batch = waits.until(pending.popleft())
            if batch is None:
                return
            pending.append(pool.submit(next, stream, None))
            yield batch
    finally:
        pool.shutdown(cancel_futures=True)


@dataclasses.dataclass(frozen=True)
class Unaugmented:
    """A sequence of a source's inputs, each resized as for evaluation when it is asked for."""

    source: Source
    pipeline: ImagePipeline

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.pipeline.read(self.source, index)[0]


def example_input(splits: Sequence[Source], pipeline: ImagePipeline) -> np.ndarray:
    """Reads one input as the model's preprocessing gets it. All others have its shape and type."""
    if not pipeline.size and any(isinstance(source[0][0], bytes) for source in splits):
        raise InputError("Image files need a common size; set data.image_size, for example to 32.")
    return pipeline.read(splits[0], 0)[0]
