"""Counts XLA's compilations."""

import contextlib

import jax.monitoring


@contextlib.contextmanager
def compilations():
    """Yields a list that gains the name of each program that is compiled, or read from a cache."""
    names = []

    def note(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


@contextlib.contextmanager
def compiling_nothing():
    with compilations() as names:
        yield
    assert not names
