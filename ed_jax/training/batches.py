"""What a training step does to its batch: augmenting, splitting, adding noise and mixing."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ed_jax.core.numerics import PyTree
from ed_jax.data.loader import Batch
from ed_jax.regularizers import cutmix, mixup
from ed_jax.training import sharding
from ed_jax.training.penalties import stream
from ed_jax.training.plan import StepPlan


class Microbatch(NamedTuple):
    """Some of a step's examples, with each penalty's random draws for them."""

    inputs: PyTree
    targets: jax.Array
    draws: dict[str, PyTree]
    key: jax.Array  # For dropout and the penalties.
    mixing_key: jax.Array  # All microbatches of a step have the same one.


def prepare_microbatches(plan: StepPlan, batch: Batch, key: jax.Array) -> Microbatch:
    """Augments a batch, lets the penalties draw, and splits both along a new leading axis.

    For half-batch ED, the task then keeps one example in `task_stride`, and the paths use them all.
    """
    draw_key, mixing_key, dropout_key = jax.random.split(key, 3)
    inputs = plan.task.prepare(batch["inputs"], stream(draw_key, "augmentation"))

    example_draws = {}  # These have a row for each example, which must stay with that example.
    batch_draws = {}
    for name, penalty in plan.penalties:
        draws = penalty.draw(inputs, batch["labels"], draw_key)
        if penalty.per_example:
            example_draws[name] = draws
        else:
            batch_draws[name] = draws

    examples = (inputs, batch["labels"], example_draws)
    if plan.task_stride > 1:
        examples = jax.tree.map(lambda x: _strided_rows(x, plan.task_stride), examples)

    count = plan.microbatches
    pairs_neighbours = bool(plan.mixing) or plan.penalties_read_outputs
    inputs, targets, example_draws = sharding.split_into_microbatches(
        examples, count, plan.mesh, group_size=2 if pairs_neighbours else 1
    )
    batch_draws = sharding.split_into_microbatches(batch_draws, count, plan.mesh)
    return Microbatch(
        inputs=inputs,
        targets=targets,
        draws=example_draws | batch_draws,
        key=jax.random.split(dropout_key, count),
        mixing_key=jnp.broadcast_to(mixing_key, (count,)),
    )


def _strided_rows(x: jax.Array, stride: int) -> jax.Array:
    """Returns `x[::stride]` by way of a reshape, which leaves each row on its device."""
    return x.reshape(-1, stride, *x.shape[1:])[:, 0]


def add_input_noise(points: PyTree, key: jax.Array, scale: ArrayLike) -> PyTree:
    """Adds Gaussian noise of `scale` times each feature's standard deviation in the batch."""

    def add_noise(x: jax.Array, noise: jax.Array) -> jax.Array:
        deviation = jax.lax.stop_gradient(x.std(0, keepdims=True))
        return x + (scale * deviation * noise).astype(x.dtype)

    return jax.tree.map(add_noise, points, optax.tree.random_like(key, points))


def mix_neighbours(
    kind: str, points: PyTree, targets: jax.Array, key: jax.Array, alpha: ArrayLike
) -> tuple[PyTree, jax.Array]:
    """Mixes each example and its target with its neighbour's, as `mixup.kind` asks."""
    mix = cutmix if kind == "cutmix" else mixup
    return mix(points, targets, key, alpha, pairing="adjacent")
