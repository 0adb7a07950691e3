"""The loss of one microbatch: the task's loss and every penalty that is switched on."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ed_jax.core.config import EDConfig
from ed_jax.core.paths import PyTree
from ed_jax.core.penalty import Paths, paths_ed, sample_paths
from ed_jax.regularizers import jacobian_penalty, mixup
from ed_jax.training.image_task import ImageTask
from ed_jax.training.task import Task, Variables

Metrics = dict[str, jax.Array]


class Strengths(NamedTuple):
    """The numbers of a run. They are traced, so runs that differ in them share one program."""

    learning_rate: ArrayLike
    weight_decay: ArrayLike = 0.0
    label_smoothing: ArrayLike = 0.0
    ed_weight: ArrayLike = 0.0
    sam_rho: ArrayLike = 0.0
    mixup_alpha: ArrayLike = 0.0
    jacobian_weight: ArrayLike = 0.0


@dataclasses.dataclass(frozen=True)
class Objective:
    """Which terms the loss has. A method that is off is not compiled, and costs nothing.

    Attributes:
      ed: the penalty's settings, or None for no penalty.
      anchored: whether paths end at their labels.
      noise_ends: whether paths join Gaussian noise in place of examples.
      stored_statistics: whether the penalties' passes use BatchNorm's running averages,
        and not the statistics of the step's batch.
      first_block: the ViT block at which paths start, between the batch's own hidden states;
        0 is the input.
      task_stride: beside ED, the other terms see every k-th example; paths join any of them.
    """

    task: Task
    ed: EDConfig | None = None
    anchored: bool = True
    noise_ends: bool = False
    stored_statistics: bool = False
    mixup: bool = False
    jacobian: bool = False
    first_block: int = 0
    task_stride: int = 1


class Examples(NamedTuple):
    """A step's examples with their random draws, made once for all microbatches."""

    inputs: PyTree
    labels: jax.Array
    jacobian_keys: jax.Array


def draw(
    objective: Objective, inputs: PyTree, labels: jax.Array, key: jax.Array
) -> tuple[Examples, Paths | None]:
    """Augments a batch, and draws paths between its unmixed examples."""
    augment_key, path_key, noise_key, jacobian_key = jax.random.split(key, 4)
    inputs = objective.task.prepare(inputs, augment_key)
    examples = Examples(inputs, labels, jax.random.split(jacobian_key, len(labels)))
    if objective.ed is None:
        return examples, None
    if (stride := objective.task_stride) > 1:  # By a reshape, each row stays on its device.
        examples = jax.tree.map(lambda x: x.reshape(-1, stride, *x.shape[1:])[:, 0], examples)
    if objective.noise_ends:
        inputs = optax.tree.random_like(noise_key, inputs)
    if objective.first_block:  # The ends are not computed yet, and go by their row numbers.
        inputs = jnp.arange(len(labels))
    targets = labels if objective.anchored else None
    return examples, sample_paths(
        inputs, path_key, targets=targets, config=objective.ed, pairing="adjacent"
    )


def loss(
    objective: Objective,
    variables: Variables,
    examples: Examples,
    paths: Paths | None,
    strengths: Strengths,
    mixup_key: jax.Array,
    dropout_key: jax.Array,
) -> tuple[jax.Array, tuple[Metrics, PyTree]]:
    """Returns the loss, with its terms and the batch's BatchNorm statistics."""
    task = objective.task
    points = task.embed(variables, examples.inputs)
    one_hot = jax.nn.one_hot(examples.labels, task.num_classes)
    mixed, targets = points, optax.smooth_labels(one_hot, strengths.label_smoothing)
    if objective.mixup:
        mixed, targets = mixup(
            points, targets, mixup_key, strengths.mixup_alpha, pairing="adjacent"
        )
    if objective.first_block:
        assert isinstance(task, ImageTask)
        logits, hidden = task.predict_with_hidden(
            variables, mixed, dropout_key, objective.first_block
        )
        statistics = variables["batch_stats"]
    else:
        logits, statistics = task.predict_training(variables, mixed, dropout_key)
    total = optax.softmax_cross_entropy(logits, targets).mean()
    metrics = {"task_loss": total, "accuracy": jnp.mean(logits.argmax(1) == targets.argmax(1))}

    if not objective.stored_statistics:
        variables = {**variables, "batch_stats": statistics}
    predict = functools.partial(task.predict, variables)
    if objective.ed is not None and paths is None:
        metrics["ed_penalty"] = jnp.zeros(())
    elif objective.ed is not None and paths is not None:
        f, place = predict, functools.partial(task.embed, variables)
        if objective.first_block and isinstance(task, ImageTask):
            f = functools.partial(task.predict_from_hidden, variables, block=objective.first_block)
            place = functools.partial(jnp.take, hidden, axis=0)
        paths = paths._replace(x1=place(paths.x1), x2=place(paths.x2))
        metrics["ed_penalty"] = paths_ed(f, paths, config=objective.ed).mean()
        total += strengths.ed_weight * metrics["ed_penalty"]
    if objective.jacobian:
        metrics["jacobian_penalty"] = jacobian_penalty(predict, points, examples.jacobian_keys)
        total += strengths.jacobian_weight * metrics["jacobian_penalty"]
    return total, ({"loss": total, **metrics}, statistics)
