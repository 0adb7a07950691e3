"""The error for bad settings and bad data, and the checks that raise it."""

import math
import numbers
from collections.abc import Collection
from typing import Any


class InputError(ValueError):
    """A setting or a file is wrong. The message names the cause and the fix."""


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Requires one of `choices`, which the message lists."""
    if value not in choices:
        raise InputError(f"{name} is {value!r}; choose one of: {', '.join(choices)}.")


def check_integer(name: str, value: Any, minimum: int) -> None:
    """Requires an integer, and no bool, of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}.")


def check_number(name: str, value: Any, minimum: float = 0.0, below: float = math.inf) -> None:
    """Requires `minimum <= value < below`, which also excludes NaN and infinity."""
    if not isinstance(value, numbers.Real) or not minimum <= float(value) < below:
        limit = "" if below == math.inf else f" and below {below:g}"
        raise InputError(
            f"{name} must be a finite number of at least {minimum:g}{limit}, not {value!r}."
        )
