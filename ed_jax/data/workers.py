"""Reading ahead through grain, in worker processes that share the data and use no accelerator."""

import contextlib
import functools
import multiprocessing
import multiprocessing.process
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
# How many of a worker's pieces can be in shared memory: in its queue, and on either side of it.
_PIECES_IN_FLIGHT = 5
# The most workers that a host starts by default. On ImageNet's shards, each holds about 140 MiB,
# 70 threads and 1,000 files.
MAX_WORKERS = 64
# The open files that each worker costs this process, and those that it needs for all else.
_FILES_PER_WORKER = 16
_OTHER_FILES = 256
# The limit on open files that is asked for. macOS reports no hard limit, but has this one.
_MAX_OPEN_FILES = 2**16
_MACOS_MAX_OPEN_FILES = 10_240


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
            allow_open_files(_FILES_PER_WORKER * workers, f"{workers} data workers")
            handle = stack.enter_context(sharing.shared(read))
            steps = grain.MapDataset.range(count).map(functools.partial(_read_or_message, handle))
            options = grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=1)
            dataset = steps.to_iter_dataset(grain.ReadOptions(0, prefetch_buffer_size=0))
            dataset = dataset.mp_prefetch(options, worker_init_fn=_start_worker)
        else:
            steps = grain.MapDataset.range(count).map(functools.partial(_read_or_message, read))
            dataset = steps.to_iter_dataset(grain.ReadOptions(1, prefetch_buffer_size=2))
        items = stack.enter_context(contextlib.closing(iter(dataset)))
        for number, item in enumerate(items, start=1):
            if number == workers:  # They take turns, so each has loaded the data by now.
                handle.remove_files()
            if isinstance(item, str):
                raise InputError(item)
            yield item


def allow_open_files(count: int, purpose: str) -> None:
    """Raises this process's limit on open files, which workers inherit, as far as it may go.

    Args:
      count: how many files are needed. It is an error if the limit is still too low for them.
      purpose: what needs them, as the subject of that error's message.
    """
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < 0:  # There is no limit.
        return
    if hard == resource.RLIM_INFINITY:
        highest = _MACOS_MAX_OPEN_FILES
    else:
        highest = min(hard, _MAX_OPEN_FILES)
    if soft < highest:
        soft = highest
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    needed = count + _OTHER_FILES
    if soft < needed:
        raise InputError(
            f"{purpose} need {needed:,} open files, and the limit is {soft:,}. Have "
            "the hard limit (ulimit -Hn) raised, or use fewer."
        )


def _read_or_message(read: Any, number: int) -> Any:
    """Returns `read(number)`, or the message of its `InputError` for `prefetch` to raise again."""
    try:
        return read(number)
    except InputError as error:  # Grain would bury the message in a traceback.
        return str(error)


def _start_worker(index: int, count: int) -> None:
    """Keeps a worker on the CPU, and makes it live exactly as long as its parent."""
    parent = multiprocessing.parent_process()
    if parent is not None:
        # This runs before the source is unpickled, whose JAX arrays would each claim a GPU.
        jax.config.update("jax_platforms", "cpu")
        threading.Thread(target=_exit_after, args=(parent,), daemon=True).start()
    # Ctrl-C and a scheduler's SIGTERM reach workers too, which must last until the save.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        with contextlib.suppress(ValueError):  # Free-threaded builds run workers as threads.
            signal.signal(signal_number, signal.SIG_IGN)


def _exit_after(parent: multiprocessing.process.BaseProcess) -> None:
    parent.join()
    os._exit(1)


def rows_in_piece(example_bytes: int, rows: int) -> int:
    """Returns how many of a host's rows a worker reads at a time."""
    return min(max(PIECE_BYTES // example_bytes, 1), rows)


def check_shared_memory(workers: int, example_bytes: int, rows: int, processes: int = 1) -> None:
    """Refuses more workers than shared memory has room for, as they would die of SIGBUS.

    Args:
      workers: the number of workers of each training process.
      example_bytes: the size of one input.
      rows: the number of rows of a batch that each process reads.
      processes: the number of training processes on this machine.
    """
    if not workers or not os.path.isdir(SHARED_MEMORY):
        return
    piece_bytes = rows_in_piece(example_bytes, rows) * example_bytes
    bytes_per_worker = processes * _PIECES_IN_FLIGHT * piece_bytes
    needed = workers * bytes_per_worker
    free = shutil.disk_usage(SHARED_MEMORY).free
    if needed > free:
        raise InputError(
            f"{workers} data workers need {needed / 2**20:,.0f} MiB in {SHARED_MEMORY}, "
            f"which has {free / 2**20:,.0f} free. Enlarge it, as with docker run "
            f"--shm-size={needed // 2**30 + 1}g, or set data.workers={free // bytes_per_worker}, "
            "which is slower."
        )
