"""Turns SIGTERM and Ctrl-C into a request to stop, which all hosts see at the same point."""

import contextlib
import contextvars
import itertools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.experimental import multihost_utils

_requested: contextvars.ContextVar[Callable[[int], int]] = contextvars.ContextVar("requested")
_polls = itertools.count(1)


class StopRequested(BaseException):
    """Raised by `poll`, with the signal's number. `busy` says that a device is still computing."""

    busy = False


def poll() -> None:
    """Raises `StopRequested` if a run is to stop. Every long loop calls it, on all hosts alike."""
    if (requested := _requested.get(None)) and (number := requested(next(_polls))):
        raise StopRequested(number)


def polled(value: Any) -> Any:
    """`value`, after a `poll`."""
    poll()
    return value


def poll_until_ready(array: jax.Array) -> None:
    """Waits for a long computation, unless the run is to stop. For a single host."""
    try:
        while not polled(array).is_ready():
            time.sleep(0.001)
    except StopRequested as stop:
        stop.busy = True
        raise


def context_that_also_stops(event: threading.Event) -> contextvars.Context:
    """For a thread that follows the enclosing `stop_requests`, and stops on an event too."""
    context, requested = contextvars.copy_context(), _requested.get()
    context.run(_requested.set, lambda step: requested(step) or signal.SIGINT * event.is_set())
    return context


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[int], int]]:
    """Yields a function of a rising count that gives the signal to stop for, or 0. See `poll`.

    It never waits for a device. A second Ctrl-C stops at once, without saving.
    """
    if inherited := _requested.get(None):  # As a study's threads have.
        yield inherited
        return
    received: list[int] = []
    many_hosts = jax.process_count() > 1

    def handle(number: int, frame: object) -> None:
        if number == signal.SIGINT and signal.SIGINT in received:
            raise KeyboardInterrupt
        received.append(number)
        if many_hosts:
            os.kill(os.getpid(), signal.SIGTERM)

    def requested(step: int) -> int:
        if received and not many_hosts:
            return received[0]
        if not jax.distributed.is_initialized():
            return 0
        # `jax.distributed` has caught SIGTERM since it started, and has the hosts agree on a step.
        reached = multihost_utils.reached_preemption_sync_point(step)
        return (received[0] if received else signal.SIGTERM) if reached else 0

    numbers = [signal.SIGINT] if many_hosts else [signal.SIGINT, signal.SIGTERM]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous = {number: signal.signal(number, handle) for number in numbers}
    token = _requested.set(requested)
    try:
        yield requested
    finally:
        _requested.reset(token)
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
