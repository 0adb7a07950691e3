"""Keeps the devices fed: work ahead of the step, room for the workers, and the time lost."""

import collections
import concurrent.futures
import os
import shutil
import time
from collections.abc import Generator, Iterator
from typing import Any, TypeVar

import jax

from ed_jax.core.errors import InputError

Item = TypeVar("Item")
SHARED_MEMORY = "/dev/shm"
# Workers hand a batch over in pieces of at most this size, or else of one example.
PIECE_BYTES = 4 * 2**20
# Of each worker's pieces, so many can be in shared memory: in its queue, and on either side of it.
_IN_FLIGHT = 5


class Waits:
    """The time for which the devices had finished their steps, and had no batch.

    Attributes:
      busy: a result of the last step that was queued.
    """

    def __init__(self) -> None:
        self.busy: Any = None
        self.seconds, self.batches = 0.0, 0

    def until(self, future: concurrent.futures.Future[Item]) -> Item:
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


def ahead(stream: Iterator[Item], waits: Waits) -> Generator[Item, None, None]:
    """The same items, of which a thread keeps two ready."""
    pool = concurrent.futures.ThreadPoolExecutor(1)
    queue = collections.deque(pool.submit(next, stream, None) for _ in range(2))
    try:
        while (item := waits.until(queue.popleft())) is not None:
            queue.append(pool.submit(next, stream, None))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)


def rows_in_piece(example_bytes: int, rows: int) -> int:
    """How many of a host's rows a worker reads at a time."""
    return min(max(PIECE_BYTES // example_bytes, 1), rows)


def check_shared_memory(workers: int, example_bytes: int, rows: int, processes: int = 1) -> None:
    """Without room, a worker dies of SIGBUS. `processes` run on this machine, each with workers."""
    if not workers or not os.path.isdir(SHARED_MEMORY):
        return
    each = processes * _IN_FLIGHT * rows_in_piece(example_bytes, rows) * example_bytes
    free = shutil.disk_usage(SHARED_MEMORY).free
    if workers * each > free:
        raise InputError(
            f"{workers} data workers need {workers * each / 2**20:,.0f} MiB in {SHARED_MEMORY}, "
            f"which has {free / 2**20:,.0f} free. Enlarge it, as with docker run "
            f"--shm-size={workers * each // 2**30 + 1}g, or set data.workers={free // each}, "
            "which is slower."
        )
