"""Runs first in every process that a test starts, and spares a tiny run a quarter of its time."""

import atexit
import gc

gc.set_threshold(200_000, 20, 100)  # Tracing makes many objects, and JAX's caches keep them.
atexit.register(gc.freeze)  # Or they are all walked once more at the exit.
