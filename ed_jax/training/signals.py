"""Turns SIGTERM and Ctrl-C into a request to stop, which all hosts see at the same step."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

import jax
from jax.experimental import multihost_utils


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[int], int]]:
    """Yields a function, to call after every step, that returns the signal to stop for, or 0.

    It never waits for a device. A second Ctrl-C stops at once, without saving.
    """
    received: list[int] = []
    many_hosts = jax.process_count() > 1

    def handle(number: int, frame: object) -> None:
        if number == signal.SIGINT and signal.SIGINT in received:
            raise KeyboardInterrupt
        received.append(number)
        if many_hosts:
            os.kill(os.getpid(), signal.SIGTERM)

    def requested(step: int) -> int:
        if not many_hosts:
            return received[0] if received else 0
        # `jax.distributed` catches SIGTERM itself, and has the hosts agree on a step.
        reached = multihost_utils.reached_preemption_sync_point(step)
        return (received[0] if received else signal.SIGTERM) if reached else 0

    numbers = [signal.SIGINT] if many_hosts else [signal.SIGINT, signal.SIGTERM]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
