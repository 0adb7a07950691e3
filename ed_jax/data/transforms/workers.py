"""Prefetching through grain, in worker processes that never start a JAX backend."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterator

from ed_jax.core.errors import InputError
from ed_jax.data.transforms.batches import HostBatch


@dataclasses.dataclass(frozen=True)
class _Numbered:
    read: Callable[[int], HostBatch]
    numbers: range

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> HostBatch | str:
        try:
            return self.read(self.numbers[index])
        except InputError as error:  # Grain would bury the message in a traceback.
            return str(error)


def _start_worker(index: int, count: int) -> None:
    # Ctrl-C and a scheduler's SIGTERM reach workers too, which must last until the save.
    for number in (signal.SIGINT, signal.SIGTERM):
        with contextlib.suppress(ValueError):  # Free-threaded builds run workers as threads.
            signal.signal(number, signal.SIG_IGN)
    parent = multiprocessing.parent_process()

    def follow_parent() -> None:
        if parent is not None:
            parent.join()
            os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def prefetch(
    read: Callable[[int], HostBatch], numbers: range, workers: int
) -> Generator[HostBatch, None, None]:
    """Yields `read(n)` for each number in order, ahead of time. Close it to stop the workers.

    With no workers, a thread of this process reads.
    """
    import grain
    from absl import flags

    if not flags.FLAGS.is_parsed():  # Grain reads flags of its own.
        flags.FLAGS.mark_as_parsed()
    ahead = 0 if workers else 1
    dataset = grain.MapDataset.source(_Numbered(read, numbers)).to_iter_dataset(
        grain.ReadOptions(num_threads=ahead, prefetch_buffer_size=2 * ahead)
    )
    if workers:
        options = grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=1)
        dataset = dataset.mp_prefetch(options, worker_init_fn=_start_worker)
    with contextlib.closing(iter(dataset)) as batches:
        yield from _raising(batches)


def _raising(batches: Iterator[HostBatch | str]) -> Iterator[HostBatch]:
    for batch in batches:
        if isinstance(batch, str):
            raise InputError(batch)
        yield batch
