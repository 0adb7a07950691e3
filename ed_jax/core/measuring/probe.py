"""Finds a model in training mode, by evaluating a few points again in other rows of a batch."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax.core.checks.noise import EXACT_TOLERANCE, ROUNDED_TOLERANCE, outputs_differ
from ed_jax.core.errors import Flaw, refuse_if
from ed_jax.core.measuring import sizes
from ed_jax.core.measuring.configs import ByOutput
from ed_jax.core.measuring.groups import Group
from ed_jax.core.measuring.models import Model, Survey
from ed_jax.core.sharding import with_auto_sharding

_MIN_PATHS = 4
_SHARE_OF_WORK = 0.01  # Of one batch, among all points of the measurement.


def probe_nodes(model: Model, num_paths: int, chunk_size: int, shares: int = 1) -> np.ndarray:
    """The nodes `[P, n]` to probe with, in a measurement that is cut into `shares` for devices.

    They make one batch of the measurement's own size. A traced model gets a smaller one, if that
    would add much to its work.
    """
    num_nodes, paths_per_share = model.configs.shared.num_nodes, math.ceil(num_paths / shares)
    group_size = sizes.paths_at_once(chunk_size, num_nodes, paths_per_share)
    batch_size = group_size * sizes.piece_length(group_size, num_nodes, chunk_size)
    if not model.on_host:  # On the host, a model's batch may be fixed.
        affordable = int(_SHARE_OF_WORK * paths_per_share * num_nodes)
        batch_size = min(batch_size, max(affordable - affordable % _MIN_PATHS, _MIN_PATHS))
    least = min(_MIN_PATHS, batch_size)
    probed_paths = next(n for n in range(least, batch_size + 1) if batch_size % n == 0)
    alphas = np.linspace(0.1, 0.9, batch_size * shares, dtype=np.float32)
    return alphas.reshape(-1, probed_paths * shares).T


def depends_on_batch(model: Model, survey: Survey, params: Any, group: Group) -> jax.Array:
    """Whether a point's output depends on where it stands in a batch, or on the other points."""
    num_paths, batch_size = len(group.numbers), group.paths.alphas.size
    in_order = np.arange(num_paths)
    half_of_them_moved = (in_order + 1) % max(num_paths // 2, 1)
    repeats = [(half_of_them_moved, EXACT_TOLERANCE if survey.exact else ROUNDED_TOLERANCE)]
    if model.on_host:  # It may draw fresh noise. Rounding is the same in an equal batch.
        repeats.append((in_order, EXACT_TOLERANCE))

    def evaluate(order: jax.Array) -> ByOutput:
        if model.on_host:
            reordered = _take(group, order)
        else:
            reordered = with_auto_sharding(_take, group, order, like=group, rows=num_paths)
        return model.outputs(params, reordered, batch_size)

    outputs = model.map(evaluate, np.stack([in_order, *(order for order, _ in repeats)]))
    differences = []
    for name, batches in outputs.items():
        output = model.configs[name].output
        for batch, (order, tolerance) in enumerate(repeats, start=1):
            differences.append(
                with_auto_sharding(
                    _differs, batches, order, batch=batch, output=output, tolerance=tolerance
                )
            )
    return jnp.stack(differences).any()


def refuse_training_mode(depends_on_batch: jax.Array) -> Flaw:
    """Refuses a model whose outputs depend on the batch."""
    return refuse_if(
        depends_on_batch,
        "The model gives one point different outputs in different batches, or in different rows "
        "of one, as dropout and BatchNorm do in training. That would read as degree. Measure it "
        "in inference mode: call model.eval(), or pass train=False or deterministic=True. Pass "
        "anything that has a row for each example as context=.",
    )


def _take(group: Group, order: Any) -> Group:
    return jax.tree.map(lambda x: x[order], group)


def _differs(
    batches: sizes.PathOutputs, order: Any, batch: int, output: str, tolerance: float
) -> jax.Array:
    """Compares a later batch with the first, whose paths it has in this `order`."""
    first, later = batches.values[0][order], batches.values[batch]
    return outputs_differ(first, later, batches.kept[batch], output, tolerance)
