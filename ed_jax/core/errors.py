"""The error for bad settings and bad data, and the checks that raise it.

A fault in an array's values cannot raise under `jax.jit`. There it turns the result into NaN: see
`refuse_if` and `nan_if`.
"""

import contextlib
import functools
import math
import numbers
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Past these sizes, a call would exhaust memory or never end.
MAX_PATHS = 10**8
MAX_NODES = 10**5
MAX_DESIGN = 10**8  # The entries of one path's `T`.
MAX_GIB = 128  # For each device.

# What `refuse_if` returns: False, or under `jax.jit` a traced boolean that is true for a fault.
Flaw = bool | jax.Array


class InputError(ValueError):
    """A setting or a file is wrong. The message names the cause and the fix.

    Under `jax.jit`, a fault in traced values makes the result and its gradient NaN instead: call
    the function once outside `jit` to read the cause. The method refuses:

    - Probabilities in place of logits, known by the model's last operation or by rows that sum
      to 1. A sigmoid's measurement also refuses values that all lie in [0, 1], unless the model
      ends in a linear layer.
    - Dropout, or a closure over a row for each example. The penalty traces `f` at another batch
      size. If it finds noise that a flag may switch off, it runs `f` once more to be sure.
      A measurement evaluates some points twice in other rows, which must agree to 0.1% of the
      outputs' range, or to 3% if the model may round to fewer bits than float32. That finds batch
      statistics too, unless `chunk_size=1`.
    - A measurement that rounding inflates, if the model cannot be run in float32.
    - Targets that the outputs cannot reach, pairs that are no rows, and nodes outside [0, 1].
    - Outputs that are not finite, when measuring. The penalty is NaN.
    - Over 10⁸ paths, 10⁵ nodes or 10⁸ nodes × degree, and over 128 GiB a device of points, or of
      the outputs that are held at once.
    """


class RoundingError(InputError):
    """A model computes in so few bits that its ED cannot be measured."""


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Requires one of `choices`, which the message lists."""
    if value not in choices:
        raise InputError(f"{name} is {value!r}; choose one of: {', '.join(choices)}.")


def find_part(name: str, part: Any, shipped: Mapping[str, Callable[..., Any]]) -> Any:
    """The function for a part of the method: the user's own, or a shipped one by its name."""
    if callable(part):
        return part
    if not isinstance(part, str) or part not in shipped:
        raise InputError(f"{name} is {part!r}; give a function, or one of: {', '.join(shipped)}.")
    return shipped[part]


def check_returned(name: str, returned: Any, shape: tuple[int, ...]) -> None:
    """Requires that the function for a part of the method has returned this shape."""
    if np.shape(returned) != shape:
        raise InputError(
            f"The function for {name} must return the shape {list(shape)} here, not "
            f"{list(np.shape(returned))}. See docs/variants.md."
        )


def check_integer(name: str, value: Any, minimum: int, maximum: float = math.inf) -> None:
    """Requires an integer, and no bool, in `minimum..maximum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    if int(value) > maximum:
        raise InputError(f"{name} is {value:,}, and the most is {maximum:,}; lower it.")


def check_number(name: str, value: Any, minimum: float = 0.0, below: float = math.inf) -> None:
    """Requires `minimum <= value < below`, which also excludes NaN and infinity."""
    if not isinstance(value, numbers.Real) or not minimum <= float(value) < below:
        limit = "" if below == math.inf else f" and below {below:g}"
        raise InputError(
            f"{name} must be a finite number of at least {minimum:g}{limit}, not {value!r}."
        )


def numbers_per_row(batch: Any) -> int:
    """How many numbers one row of a batch holds, over all of its arrays."""
    return sum(math.prod(np.shape(x)[1:]) for x in jax.tree.leaves(batch))


def check_memory(num_floats: int, what: str, remedy: str) -> None:
    """Refuses more floats than all devices together could hold."""
    size = 4 * num_floats / 2**30
    if size <= MAX_GIB:  # Counting the devices would start JAX's backend.
        return
    if size > MAX_GIB * jax.device_count():
        raise InputError(
            f"{what} would take {size:,.0f} GiB, and the most is {MAX_GIB} GiB a device; {remedy}."
        )


def refuse_if(
    flawed: Any, message: str | Callable[[], str], error: type[InputError] = InputError
) -> Flaw:
    """Raises if a boolean scalar is true. If it is traced, it is returned for `nan_if`.

    A `message` that needs the values is a function, which is called only if they are known.
    """
    try:
        if not flawed:
            return False
    except jax.errors.ConcretizationTypeError:
        return flawed
    raise error(message() if callable(message) else message)


def nan_if(result: Any, *flaws: Flaw) -> Any:
    """`result`, with NaN for its floats and their gradients if any of `refuse_if`'s flaws holds."""
    traced = [flaw for flaw in flaws if flaw is not False]
    if not traced:
        return result
    factor = jnp.where(functools.reduce(jnp.logical_or, traced), jnp.nan, 1.0)
    return jax.tree.map(
        lambda x: x * factor.astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, result
    )


@contextlib.contextmanager
def explaining(action: str) -> Iterator[None]:
    """Turns a failure of the user's code into one line. The traceback stays as its cause."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = (str(error).strip().splitlines() or [""])[0]
        raise InputError(f"{action} failed with {type(error).__name__}: {reason}") from error
