"""The largest sizes that are accepted. Past them, a call would exhaust memory or never end."""

import math
from typing import Any

import jax
import numpy as np

from ed_jax.core.errors import InputError, check_integer

MAX_PATHS = 10**8
MAX_NODES = 10**5
MAX_DESIGN = 10**8  # The entries of one path's `T`.
MAX_GIB = 128  # For each device.


def check_count(name: str, value: int, minimum: int, maximum: int) -> None:
    """Requires an integer in `minimum..maximum`."""
    check_integer(name, value, minimum)
    if value > maximum:
        raise InputError(f"{name} is {value:,}, and the most is {maximum:,}; lower it.")


def check_fits(batch: Any, rows: int, what: str, remedy: str) -> None:
    """Refuses `rows` rows like those of `batch`, if no devices could hold them."""
    size = rows * sum(4 * math.prod(np.shape(x)[1:]) for x in jax.tree.leaves(batch)) / 2**30
    if size > MAX_GIB and size > MAX_GIB * jax.device_count():
        raise InputError(
            f"{what} would take {size:,.0f} GiB, and the most is {MAX_GIB} GiB a device; {remedy}."
        )
