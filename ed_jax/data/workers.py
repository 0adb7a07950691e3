"""Reading ahead through grain, in worker processes that share the data and use no accelerator."""

import contextlib
import functools
import multiprocessing
import os
import shutil
import signal
import threading
from collections.abc import Callable, Generator
from typing import Any

import jax

from ed_jax.core.errors import InputError
from ed_jax.data import sharing

SHARED_MEMORY = "/dev/shm"
# Workers hand a batch over in pieces of at most this size, or else of one example.
PIECE_BYTES = 4 * 2**20
# Of each worker's pieces, so many can be in shared memory: in its queue, and on either side of it.
_IN_FLIGHT = 5
# On a host, by default. On ImageNet's shards each holds about 140 MiB, 70 threads and 1,000 files.
MAX_WORKERS = 64
_FILES_FOR_EACH, _OTHER_FILES = 16, 256


def prefetch(read: Callable[[int], Any], count: int, workers: int) -> Generator[Any, None, None]:
    """Yields `read(0)` to `read(count − 1)`, ahead of time. Close it to stop the workers.

    With no workers, a thread of this process reads.
    """
    import grain
    from absl import flags

    if not flags.FLAGS.is_parsed():  # Grain reads flags of its own.
        flags.FLAGS.mark_as_parsed()
    with contextlib.ExitStack() as stack:
        if workers:
            allow_open_files(_FILES_FOR_EACH * workers, f"{workers} data workers")
            handle = stack.enter_context(sharing.shared(read))
            steps = grain.MapDataset.range(count).map(functools.partial(_or_refusal, handle))
            options = grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=1)
            dataset = steps.to_iter_dataset(grain.ReadOptions(0, prefetch_buffer_size=0))
            dataset = dataset.mp_prefetch(options, worker_init_fn=_start_worker)
        else:
            steps = grain.MapDataset.range(count).map(functools.partial(_or_refusal, read))
            dataset = steps.to_iter_dataset(grain.ReadOptions(1, prefetch_buffer_size=2))
        items = stack.enter_context(contextlib.closing(iter(dataset)))
        for number, item in enumerate(items, start=1):
            if number == workers:  # They take turns, so each has loaded the data by now.
                handle.remove_files()
            if isinstance(item, str):
                raise InputError(item)
            yield item


def allow_open_files(count: int, purpose: str) -> None:
    """Raises this process's limit, which its workers inherit, as far as the system lets it."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = 10_240 if hard == resource.RLIM_INFINITY else min(hard, 2**16)  # The former is macOS's.
    if 0 <= soft < most:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft := most, hard))
    if 0 <= soft < count + _OTHER_FILES:
        raise InputError(
            f"{purpose} need {count + _OTHER_FILES:,} open files, and the limit is {soft:,}. Have "
            "the hard limit (ulimit -Hn) raised, or use fewer."
        )


def _or_refusal(read: Any, number: int) -> Any:
    try:
        return read(number)
    except InputError as error:  # Grain would bury the message in a traceback.
        return str(error)


def _start_worker(index: int, count: int) -> None:
    if multiprocessing.parent_process() is not None:
        # This runs before the source is unpickled, whose JAX arrays would each claim a GPU.
        jax.config.update("jax_platforms", "cpu")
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
