"""How long a first result takes, in a fresh process and with no compiled program on disk.

Nearly all of it is tracing and compiling. So the time is the processor's, and its unit is the first
gradient of a loss with a penalty that is written by hand, with one SVD and one solve.
"""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ed_jax

from . import head, timing

_WIDTH, _CLASSES, _ROWS = 64, 10, 128
_UNIT = "gradient with a hand-written penalty"


def _mlp(params: list[np.ndarray], x: jax.Array) -> jax.Array:
    first, second, last = params
    return jax.nn.relu(jax.nn.relu(x @ first) @ second) @ last


def _problem() -> tuple[list[np.ndarray], np.ndarray, np.ndarray, jax.Array]:
    """Returns the parameters, the inputs, the labels and a key."""
    jax.config.update("jax_enable_compilation_cache", False)
    rng = np.random.default_rng(0)
    shapes = (_WIDTH, _WIDTH), (_WIDTH, _WIDTH), (_WIDTH, _CLASSES)
    params = [rng.standard_normal(shape, np.float32) / 6 for shape in shapes]
    inputs = rng.standard_normal((_ROWS, _WIDTH), np.float32)
    return params, inputs, rng.integers(_CLASSES, size=_ROWS), jax.random.key(0)


def _by_hand(f: Callable[..., jax.Array], x: jax.Array, key: jax.Array, targets: Any) -> jax.Array:
    """The paper's penalty at the default settings, as a user would first write it."""
    pair_key, node_key = jax.random.split(key)
    first, second = jax.random.permutation(pair_key, len(x)).reshape(2, -1)
    thetas = (jnp.arange(4)[None] + jax.random.uniform(node_key, (len(first), 4))) * jnp.pi / 4
    alphas = ((1 - jnp.cos(thetas)) / 2).at[:, 0].set(0).at[:, -1].set(1)
    inner = alphas[:, 1:-1, None]
    points = inner * x[first, None] + (1 - inner) * x[second, None]
    outputs = jax.nn.softmax(f(points.reshape(-1, _WIDTH))).reshape(len(first), 2, _CLASSES)
    ends = jax.nn.one_hot(targets, _CLASSES)
    outputs = jnp.concatenate([ends[second, None], outputs, ends[first, None]], axis=1)
    return head.plain_jax(3, alphas, outputs)


def _seconds(work: Callable[[], Any]) -> float:
    start = time.process_time()
    jax.block_until_ready(work())
    return time.process_time() - start


def _first_gradient(by_hand: bool) -> dict[str, float]:
    params, inputs, labels, key = _problem()
    penalty: Callable[..., jax.Array] = _by_hand if by_hand else ed_jax.ed_penalty

    @jax.jit
    @jax.grad
    def gradient(params: Any, x: jax.Array, y: jax.Array, key: jax.Array) -> jax.Array:
        loss = optax.softmax_cross_entropy_with_integer_labels(_mlp(params, x), y).mean()
        return loss + penalty(lambda points: _mlp(params, points), x, key, targets=y)

    name = _UNIT if by_hand else "gradient with ed_penalty"
    return {name: _seconds(lambda: gradient(params, inputs, labels, key))}


def _first_estimates() -> dict[str, float]:
    params, inputs, _, key = _problem()

    def estimate(rows: int) -> float:
        return _seconds(lambda: ed_jax.estimate_ed(_mlp, params, inputs[:rows], key))

    return {"estimate_ed": estimate(_ROWS), "again, with other rows": estimate(_ROWS - 9)}


def _first_report() -> dict[str, float]:
    params, inputs, labels, key = _problem()
    report = functools.partial(ed_jax.report, labels=labels, progress=False)
    return {"report": _seconds(lambda: report(_mlp, params, inputs, key))}


def compare(rounds: int) -> Iterator[dict[str, Any]]:
    """Yields each result's median seconds, and its median ratio to the unit of the same round."""
    samples = []
    for _ in range(rounds):
        seconds = timing.in_fresh_process(_first_gradient, True)
        seconds |= timing.in_fresh_process(_first_gradient, False)
        seconds |= timing.in_fresh_process(_first_estimates)
        seconds |= timing.in_fresh_process(_first_report)
        samples.append(seconds)
    for name in samples[0]:
        yield {
            "result": name,
            "seconds": statistics.median(sample[name] for sample in samples),
            "units": statistics.median(sample[name] / sample[_UNIT] for sample in samples),
        }
