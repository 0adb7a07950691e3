"""A few numbers that show what a run's code computes, so that its folder can refuse other code.

They come from running the code on fixed inputs, and are compared within a tolerance. So a new
comment, another version of a library or another device leaves them alone, and any edit that
changes the training moves them.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ed_jax.core.compiling import Effort, jit_with
from ed_jax.core.measuring.float32 import call_in_float32
from ed_jax.core.numerics import PyTree

# For each part of the code, some rows of numbers. The numbers of one row have one scale.
Behaviour = dict[str, list[list[float]]]

# Raise this when the fixed inputs or the numbers change. Other versions are not compared.
VERSION = 1
# The code is run as if for a run of this length, since a run may be extended.
FIXED_STEPS = 1000
GRADIENT = "the gradient"
# The tolerances are shares of a row's largest number.
_TOLERANCE = 2e-4
# A gradient jumps where rounding flips the sign of a ReLU's input or of a coefficient.
_GRADIENT_TOLERANCE = 1e-2
# Another kind of device has its own exp, tanh and QR, so its tolerances are this much wider.
_OTHER_DEVICE_FACTOR = 20
_NOISE_TABLE = np.random.RandomState(0).uniform(-1, 1, 10_007)  # Its length is prime.


def changed_parts(stored: Mapping[str, Any], given: Behaviour, same_device: bool) -> list[str]:
    """Names the parts of the code that compute something else than they did for a stored run."""
    if stored.get("version") != VERSION:
        return []
    changed = []
    for name, rows in given.items():
        tolerance = _GRADIENT_TOLERANCE if name == GRADIENT else _TOLERANCE
        if not same_device:
            tolerance *= _OTHER_DEVICE_FACTOR
        # A longer run has further rows, for its later steps.
        pairs = zip(stored["parts"].get(name, ()), rows, strict=False)
        if not all(_agree(before, now, tolerance) for before, now in pairs):
            changed.append(name)
    return changed


def _agree(before: Sequence[float | None], now: Sequence[float], tolerance: float) -> bool:
    if len(before) != len(now):
        return False
    rows = np.array([before, now], float)  # JSON holds null for a number that is not finite.
    rows[~np.isfinite(rows)] = 0
    return bool(np.abs(rows[0] - rows[1]).max() <= tolerance * np.abs(rows).max())


def sketch(tree: PyTree) -> list[float]:
    """Reduces some arrays to four numbers: their magnitude, and three fixed projections.

    A small array counts as much as a large one.
    """
    squares = 0.0
    projections = np.zeros(3)
    for number, leaf in enumerate(jax.tree.leaves(tree)):
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) or not leaf.size:
            continue
        # A large array is sampled, at an odd stride.
        stride = (leaf.size // len(_NOISE_TABLE)) | 1
        values = np.asarray(leaf).ravel()[::stride].astype(float)
        # A NaN or a huge value, such as a masked logit, would hide the rest.
        values[~(np.abs(values) < 1e8)] = 0
        squares += np.mean(values**2)
        projections += _noise((3, len(values)), number + 1) @ values / len(values) ** 0.5
    return [float(squares**0.5), *projections.tolist()]


def _noise(shape: tuple[int, ...], number: int) -> np.ndarray:
    """Returns fixed values in [−1, 1], which differ with `number`."""
    return np.resize(np.roll(_NOISE_TABLE, 101 * number).astype(np.float32), shape)


def fixed_weights(shapes: PyTree, offset: int = 0) -> PyTree:
    """Returns fixed stand-ins for a model's variables, which differ with `offset`.

    The initial weights would not do, as a head of zeros hides the rest of the model.
    """
    numbers = itertools.count(offset)

    def fill(like: Any) -> np.ndarray:
        noise = _noise(like.shape, next(numbers))
        if not jnp.issubdtype(like.dtype, jnp.floating):
            return np.ones(like.shape, like.dtype)
        if like.ndim < 2:  # It may be a variance, so it must be positive.
            return np.asarray(0.6 + 0.4 * noise, like.dtype)
        fan_in = max(math.prod(like.shape[:-1]), 1)
        return (noise * (3 / fan_in) ** 0.5).astype(like.dtype)

    return jax.tree.map(fill, shapes)


def fixed_inputs(like: Any, rows: int) -> np.ndarray:
    """Returns a fixed batch like the loader's: pixels, token ids 0 and 1, or floats in [0, 1]."""
    shares = (1 + _noise((rows, *like.shape[1:]), 0)) / 2
    if like.dtype == np.uint8:
        return (255 * shares).astype(np.uint8)
    is_float = jnp.issubdtype(like.dtype, jnp.floating)
    return (shares if is_float else shares.round()).astype(like.dtype)


def later_steps(num_steps: int) -> list[int]:
    """Returns the steps at which a user's schedules are sampled, each about 1.3 times the last."""
    steps = (round(1.3**power) - 1 for power in itertools.count())
    return sorted(set(itertools.takewhile(lambda step: step < num_steps, steps)))


def run_exactly(f: Callable[..., PyTree], static: Any, *arguments: PyTree) -> PyTree:
    """Calls `f(static, *arguments)` on the first local device, in float32 at full precision."""
    with jax.default_matmul_precision("highest"):
        # It runs a few times only, so quick compilation counts for more than quick code.
        run = jit_with(Effort.NONE, _in_float32, static_argnums=(0, 1))
        return run(f, static, *jax.device_put(arguments, jax.local_devices()[0]))


def _in_float32(f: Callable[..., PyTree], static: Any, *arguments: PyTree) -> PyTree:
    return call_in_float32(functools.partial(f, static), *arguments)


def optimizer_rows(
    plan: Any, rate: Any, decay: Any, params: PyTree, steps: Sequence[int]
) -> list[list[float]]:
    """Sketches the update that `plan.build(rate, decay)` makes from two fixed gradients.

    There is a row for each of `steps`, at which the optimiser's counters are made to start.
    """
    gradients = [fixed_weights(params, offset) for offset in (1000, 2000)]
    return [
        sketch(run_exactly(_second_update, plan, rate, decay, params, gradients, np.int32(step)))
        for step in steps
    ]


def _second_update(
    plan: Any, rate: Any, decay: Any, params: PyTree, gradients: list[PyTree], step: jax.Array
) -> PyTree:
    def at_step(x: Any) -> Any:
        is_counter = jnp.ndim(x) == 0 and jnp.result_type(x) == jnp.int32
        return step if is_counter else x

    optimizer = plan.build(rate, decay)
    state = jax.tree.map(at_step, optimizer.init(params))
    updates, state = optimizer.update(gradients[0], state, params)
    params = optax.apply_updates(params, updates)
    # A smaller second gradient shows the momenta and any clipping.
    updates, _ = optimizer.update(optax.tree.scale(0.01, gradients[1]), state, params)
    return updates
