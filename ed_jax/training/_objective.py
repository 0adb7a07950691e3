"""The loss of one microbatch: the task's loss and every penalty that is switched on."""

import dataclasses
import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ed_jax.core.paths import PyTree
from ed_jax.regularizers import mixup
from ed_jax.runs.averages import Metrics
from ed_jax.tasks.task import Task, Variables
from ed_jax.training._penalties import stream
from ed_jax.training.penalty import Context, Hyperparameters, Penalty


@dataclasses.dataclass(frozen=True)
class Objective:
    """Which terms the loss has. A method that is off is not compiled, and costs nothing.

    Attributes:
      penalties: each with the name under which it is logged.
      task_stride: the task sees every k-th example; a penalty's `draw` sees them all.
    """

    task: Task
    penalties: tuple[tuple[str, Penalty], ...] = ()
    mixup: bool = False
    task_stride: int = 1


class Examples(NamedTuple):
    """A step's examples, with the penalties' draws for each."""

    inputs: PyTree
    targets: jax.Array
    draws: dict[str, PyTree]


def draw(
    objective: Objective, inputs: PyTree, targets: jax.Array, key: jax.Array
) -> tuple[Examples, dict[str, PyTree]]:
    """Augments a batch. Returns its examples, and the penalties' other draws, such as paths."""
    inputs = objective.task.prepare(inputs, stream(key, "augmentation"))
    draws = {name: penalty.draw(inputs, targets, key) for name, penalty in objective.penalties}
    own = {name: draws.pop(name) for name, penalty in objective.penalties if penalty.per_example}
    examples = Examples(inputs, targets, own)
    if (stride := objective.task_stride) > 1:  # By a reshape, each row stays on its device.
        examples = jax.tree.map(lambda x: x.reshape(-1, stride, *x.shape[1:])[:, 0], examples)
    return examples, draws


def loss(
    objective: Objective,
    variables: Variables,
    part: tuple[Examples, dict[str, PyTree], jax.Array],
    hyperparameters: Hyperparameters,
    step: jax.Array,
    mixup_key: jax.Array,
) -> tuple[jax.Array, tuple[Metrics, PyTree]]:
    """The loss, with its terms and BatchNorm's statistics. `part` is `draw`'s rows and a key."""
    task, (examples, draws, key) = objective.task, part
    points = task.embed(variables, examples.inputs)
    mixed, targets = (
        points,
        task.training_targets(examples.targets, hyperparameters.label_smoothing),
    )
    if objective.mixup:
        alpha = hyperparameters.mixup_alpha
        mixed, targets = mixup(points, targets, mixup_key, alpha, pairing="adjacent")
    if forward := next((p.forward for _, p in objective.penalties if p.forward), None):
        outputs, statistics, hidden = forward(task, variables, mixed, key)
    else:
        (outputs, statistics), hidden = task.predict_training(variables, mixed, key), None
    outputs = outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))
    total = task.loss(outputs, targets).mean()
    metrics = {"task_loss": total, **task.training_metrics(outputs, targets)}

    current, stored = {**variables, "batch_stats": statistics}, variables["batch_stats"]
    for name, penalty in objective.penalties:
        own_key = jax.random.fold_in(key, zlib.crc32(name.encode()))
        rows = (examples.draws | draws)[name]
        context = Context(
            points, examples.targets, own_key, step, task, current, stored, rows, hidden
        )
        metrics[name] = penalty(context)
        total += penalty.weight(hyperparameters, step) * metrics[name]
    return total, ({"loss": total, **metrics}, statistics)
