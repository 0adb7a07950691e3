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

# Maps the number of a poll, which must rise, to the signal to stop for, or to 0 to go on.
StopSignal = Callable[[int], int]
_stop_signal: contextvars.ContextVar[StopSignal] = contextvars.ContextVar("stop_signal")
_poll_numbers = itertools.count(1)


class StopRequested(BaseException):
    """Raised by `poll`, with the signal's number. `busy` says that a device is still computing."""

    busy = False


def poll() -> None:
    """Raises `StopRequested` if a run is to stop. Every long loop calls it, on all hosts alike."""
    stop_signal = _stop_signal.get(None)
    if stop_signal is None:
        return
    number = stop_signal(next(_poll_numbers))
    if number:
        raise StopRequested(number)


def polled(value: Any) -> Any:
    """Calls `poll`, and returns `value` unchanged. It lets a callback or a transform poll."""
    poll()
    return value


def poll_until_ready(array: jax.Array) -> None:
    """Waits for a long computation, unless the run is to stop. It works on a single host only."""
    try:
        while not polled(array).is_ready():
            time.sleep(0.001)
    except StopRequested as stop:
        stop.busy = True
        raise


def context_that_also_stops(event: threading.Event) -> contextvars.Context:
    """Returns a context for a thread, which obeys the enclosing `stop_requests` and an event."""
    enclosing_signal = _stop_signal.get()

    def stop_signal(poll_number: int) -> int:
        number = enclosing_signal(poll_number)
        if not number and event.is_set():
            return int(signal.SIGINT)
        return number

    context = contextvars.copy_context()
    context.run(_stop_signal.set, stop_signal)
    return context


class _Listener:
    """Notes the signals that this process receives, and decides when they stop the run."""

    def __init__(self) -> None:
        self._received: list[int] = []
        self._many_hosts = jax.process_count() > 1

    def signals_to_handle(self) -> list[int]:
        if threading.current_thread() is not threading.main_thread():
            return []  # Python lets only the main thread set handlers.
        if self._many_hosts:
            return [signal.SIGINT]  # SIGTERM is left to `jax.distributed`.
        return [signal.SIGINT, signal.SIGTERM]

    def handle(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and signal.SIGINT in self._received:
            raise KeyboardInterrupt
        self._received.append(number)
        if self._many_hosts:  # `jax.distributed` tells the other hosts of a SIGTERM.
            os.kill(os.getpid(), signal.SIGTERM)

    def stop_signal(self, poll_number: int) -> int:
        if self._received and not self._many_hosts:
            return self._received[0]
        if not jax.distributed.is_initialized():
            return 0
        # `jax.distributed` has caught SIGTERM since it started, and has the hosts agree on a poll.
        if not multihost_utils.reached_preemption_sync_point(poll_number):
            return 0
        return self._received[0] if self._received else signal.SIGTERM


@contextlib.contextmanager
def stop_requests() -> Iterator[StopSignal]:
    """Within this context, SIGTERM and Ctrl-C make the next `poll` raise.

    It yields the function that `poll` asks, which never waits for a device. A second Ctrl-C stops
    at once, without saving.
    """
    inherited = _stop_signal.get(None)
    if inherited:  # A study's threads have the study's.
        yield inherited
        return
    listener = _Listener()
    previous_handlers = {
        number: signal.signal(number, listener.handle) for number in listener.signals_to_handle()
    }
    token = _stop_signal.set(listener.stop_signal)
    try:
        yield listener.stop_signal
    finally:
        _stop_signal.reset(token)
        for number, handler in previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
