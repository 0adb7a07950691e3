"""The loss of one microbatch: the task's loss and every penalty that is switched on."""

import dataclasses
import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from ed_jax.core.numerics import PyTree
from ed_jax.regularizers import cutmix, mixup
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
      mixing: `mixup.kind`.
    """

    task: Task
    penalties: tuple[tuple[str, Penalty], ...] = ()
    mixup: bool = False
    task_stride: int = 1
    mixing: str = "mixup"


class Examples(NamedTuple):
    """A step's examples, with the penalties' draws for each."""

    inputs: PyTree
    targets: jax.Array
    draws: dict[str, PyTree]


Part = tuple[Examples, dict[str, PyTree], jax.Array]  # `draw`'s rows for a microbatch, and a key.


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
    part: Part,
    hyperparameters: Hyperparameters,
    step: jax.Array,
    mixup_key: jax.Array,
) -> tuple[jax.Array, tuple[Metrics, PyTree]]:
    """The loss, with its terms and BatchNorm's statistics."""
    task, (examples, _, key) = objective.task, part
    points = task.embed(variables, examples.inputs)
    mixed = points
    targets = task.training_targets(examples.targets, hyperparameters.label_smoothing)
    mix = cutmix if objective.mixing == "cutmix" else mixup
    beside = objective.mixing == "regmixup"
    if objective.mixup:
        blend = mix(points, targets, mixup_key, hyperparameters.mixup_alpha, pairing="adjacent")
        mixed, targets = (mixed, targets) if beside else blend
    if forward := next((p.forward for _, p in objective.penalties if p.forward), None):
        outputs, statistics, hidden = forward(task, variables, mixed, key)
    else:
        (outputs, statistics), hidden = task.predict_training(variables, mixed, key), None
    outputs = outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))
    total = task.loss(outputs, targets).mean()
    metrics = {"task_loss": total, **task.training_metrics(outputs, targets)}
    if objective.mixup and beside:
        others, _ = task.predict_training(variables, blend[0], jax.random.fold_in(key, 1))
        total += task.loss(others.astype(outputs.dtype), blend[1]).mean()

    stored, current = variables["batch_stats"], {**variables, "batch_stats": statistics}
    context = Context(points, examples.targets, key, step, task, current, stored, hidden=hidden)
    total, penalties = _add_penalties(total, objective, context, part, hyperparameters)
    return total, ({"loss": total, **metrics, **penalties}, statistics)


def _add_penalties(
    total: jax.Array,
    objective: Objective,
    context: Context,
    part: Part,
    hyperparameters: Hyperparameters,
) -> tuple[jax.Array, Metrics]:
    (examples, draws, key), values = part, {}
    for name, penalty in objective.penalties:
        own = context._replace(
            key=jax.random.fold_in(key, zlib.crc32(name.encode())),
            task=context.task if penalty._first_order else context.task._with_attention("xla"),
            draws=(examples.draws | draws)[name],
        )
        values[name] = penalty(own)
        total += penalty.weight(hyperparameters, context.step) * values[name]
    return total, values


def value_and_grad(
    objective: Objective,
    variables: Variables,
    part: Part,
    hyperparameters: Hyperparameters,
    step: jax.Array,
    mixup_key: jax.Array,
    in_turn: bool,
) -> tuple[tuple[jax.Array, tuple[Metrics, PyTree]], PyTree]:
    """`loss`, and its gradient in the parameters.

    `in_turn` finishes the task's backward pass before the penalties begin, so that they can reuse
    its memory. It has no effect if they need that pass, as for BatchNorm's statistics.
    """

    def whole(params: PyTree, objective: Objective) -> tuple[jax.Array, tuple[Metrics, PyTree]]:
        own = {**variables, "params": params}
        return loss(objective, own, part, hyperparameters, step, mixup_key)

    def penalties(params: PyTree) -> tuple[jax.Array, Metrics]:
        task, own, (examples, _, key) = objective.task, {**variables, "params": params}, part
        points = task.embed(own, examples.inputs)
        context = Context(points, examples.targets, key, step, task, own, own["batch_stats"])
        return _add_penalties(jnp.zeros(()), objective, context, part, hyperparameters)

    params, differentiate = variables["params"], jax.value_and_grad(whole, has_aux=True)
    joined = jax.tree.leaves(variables["batch_stats"]) or any(
        penalty.forward for _, penalty in objective.penalties
    )
    if joined or not (in_turn and objective.penalties):
        return differentiate(params, objective)
    task_only = dataclasses.replace(objective, penalties=())
    (first, (metrics, statistics)), grads = differentiate(params, task_only)
    params, grads = jax.lax.optimization_barrier((params, grads))
    (second, values), more = jax.value_and_grad(penalties, has_aux=True)(params)
    total = first + second
    return (total, (metrics | values | {"loss": total}, statistics)), optax.tree.add(grads, more)
