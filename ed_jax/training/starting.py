"""The weights that a run starts from: random, pretrained, or those of another run."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ed_jax import storage
from ed_jax.config import flatten
from ed_jax.core.errors import InputError
from ed_jax.data.classes import outputs_for
from ed_jax.runs.folder import Record
from ed_jax.runs.loop import Say, silent
from ed_jax.tasks.problem import Problem
from ed_jax.tasks.start import carry_over, describe_head, matching_rows
from ed_jax.tasks.task import Task, Variables
from ed_jax.training import sharding, step
from ed_jax.training.linear_probe import with_probed_head
from ed_jax.training.own import Parts
from ed_jax.training.trained import load_run


def starting_variables(
    record: Record, problem: Problem, plan: step.StepPlan, parts: Parts, say: Say = silent
) -> Variables:
    """Returns the model's variables before the first step. `say` is told about a new head."""
    config = record.config
    variables = step.init_variables(plan.task, jax.random.key(config.seed), problem.example)
    if not (problem.start or config.init_from or config.model.linear_probe):
        return variables

    variables = sharding.replicate(variables, plan.mesh)
    if config.model.linear_probe:
        say = silent  # Whatever becomes of an old head, the probe replaces it.
    if problem.start:
        variables = problem.start.fill(variables, say)
    if config.init_from:
        model = parts.problems.model
        if model is None and "the model" in record.fingerprint:
            model = config.model.name  # The config names the user's factory.
        variables = _inherit_variables(
            config.init_from,
            variables,
            config.task,
            problem.dataset.class_names,
            say,
            model=model,
            task=parts.problems.task,
        )
    if config.model.linear_probe:
        variables = with_probed_head(variables, config, problem, plan.mesh)
    return variables


def _inherit_variables(
    workdir: storage.PathLike,
    fresh: Variables,
    task_name: str,
    classes: Sequence[str],
    say: Callable[[str], None],
    *,
    model: Any = None,
    task: type[Task] | None = None,
) -> Variables:
    """Returns a stored run's variables in place of `fresh`. The head's classes carry over by name.

    Args:
      workdir: the stored run's folder.
      fresh: the new run's variables, as they were initialised.
      task_name: the new run's key `task`.
      classes: the new run's class names.
      say: is told if the head does not carry over whole.
      model: the user's own model, if the runs have one.
      task: the user's own task, if the runs have one.
    """
    run = load_run(workdir, model=model, task=task, sharding=jax.tree.leaves(fresh)[0].sharding)
    variables = run.variables
    old_shapes = flatten(jax.tree.map(jnp.shape, variables))
    new_shapes = flatten(jax.tree.map(jnp.shape, fresh))
    names = sorted({*old_shapes, *new_shapes})
    different = [name for name in names if old_shapes.get(name) != new_shapes.get(name)]
    for name in different:
        if not name.startswith("params.head."):
            raise InputError(
                f"init_from={workdir} is another model: {name} has shape {old_shapes.get(name)} "
                f"there and {new_shapes.get(name)} here. Use the same model.* keys and image size."
            )

    bias = "params.head.bias"
    if bias in old_shapes and bias in new_shapes and classes:
        rows = matching_rows(classes, run.class_names, new_shapes[bias][0], old_shapes[bias][0])
        if task_name != run.config.task:
            rows = [None] * len(rows)
        old_head = variables["params"]["head"]
        variables["params"]["head"] = carry_over(old_head, fresh["params"]["head"], rows)
        say(describe_head(rows, str(workdir)))
    elif different:
        variables["params"]["head"] = fresh["params"]["head"]
    elif classes and outputs_for(classes, run.class_names) != list(range(len(classes))):
        say(f"The outputs of {workdir} stand for other classes, and are trained anew from there.")
    return variables
