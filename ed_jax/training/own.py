"""What a user passes to the trainer in Python: checking it, and naming it in a run's identity."""

import functools
import hashlib
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ed_jax.config.keys import Settings
from ed_jax.config.parts import named_code
from ed_jax.core.errors import InputError, explaining
from ed_jax.models.adapters import Adapter
from ed_jax.tasks.problem import Problems
from ed_jax.tasks.task import Task
from ed_jax.training.penalties import Context, Function, Hyperparameters, Penalty
from ed_jax.training.step import StepPlan

# The names that the log has already.
_LOGGED_NAMES = re.compile(
    r"step|loss|task_loss|accuracy|learning_rate|(grad|param)_norm|examples_per_second|ed"
    r"|ed_(penalty|weight|stderr|residual|tail)|jacobian_penalty|(train|validation|test)_.*"
    r"|temperature|data_wait_fraction|(l2|jacobian)_norm|mixup_accuracy|ed_(softmax|sigmoid|raw).*"
    r"|(adaptive_)?sharpness_\d.*|ed_ranking.*|logit_(margin|spread).*|.*_over_margin.*"
)


class Parts:
    """The arguments of `train_and_evaluate` that take the place of config keys, or add to them."""

    def __init__(
        self,
        model: Any = None,
        data: Any = None,
        optimizer: Any = None,
        penalties: Mapping[str, Any] | None = None,
        task: Any = None,
        groups: Any = None,
    ) -> None:
        is_transformation = hasattr(optimizer, "init") and hasattr(optimizer, "update")
        if optimizer is not None and not is_transformation:
            raise InputError("optimizer= takes an optax transformation, such as optax.adam(1e-3).")
        penalties = penalties or {}
        if not isinstance(penalties, Mapping) or not all(map(callable, penalties.values())):
            raise InputError("penalties= takes {name: fn}, where fn(context) returns a scalar.")
        for name in penalties:
            if not isinstance(name, str) or _LOGGED_NAMES.fullmatch(name):
                raise InputError(f"The log cannot hold a penalty named {name!r}; rename it.")
        self.problems = Problems(model, data, task, groups)
        self.optimizer = optimizer
        self.penalties = tuple(
            (name, fn if isinstance(fn, Penalty) else Function(fn))
            for name, fn in sorted(penalties.items())
        )
        self._checked: set[Any] = set()

    def with_penalty(self, name: str, penalty: Any) -> "Parts":
        """Returns these parts with one more penalty. Both share the data that has been read."""
        other = Parts(optimizer=self.optimizer, penalties={**dict(self.penalties), name: penalty})
        other.problems = self.problems
        return other

    def __bool__(self) -> bool:
        given = self.problems.model, self.problems.data, self.problems.task, self.optimizer
        return bool(self.penalties) or any(part is not None for part in given)

    def replaces(self, key: str) -> bool:
        """Whether a dotted key has no effect beside these parts."""
        if key in ("model.freeze", "optimizer.ema"):  # These serve any model and any optimiser.
            return False
        part_by_section = {"optimizer": self.optimizer, "model": self.problems.model}
        section, _, _ = key.partition(".")
        return part_by_section.get(section) is not None

    def identify(
        self, config: Settings, plan: StepPlan, batch: Mapping[str, Any]
    ) -> dict[str, str]:
        """Checks the parts on a batch's shapes, and returns their entries in a `fingerprint`."""
        task = plan.task
        plan_and_shapes = (plan, *batch.values())
        if plan_and_shapes not in self._checked:
            self._check(config, plan, batch)
            self._checked.add(plan_and_shapes)
        fingerprint = identify_model(task)
        fingerprint |= {f"the penalty {name}": "custom" for name, _ in self.penalties}
        if config.ed.weight and task.has_hidden_paths:
            fingerprint["the paths"] = "between embed and classify"
        if self.problems.task:
            fingerprint["the task"] = self.problems.task.__name__
        if self.optimizer is not None:
            fingerprint["the optimizer"] = "custom"
        return fingerprint

    def _check(self, config: Settings, plan: StepPlan, batch: Mapping[str, Any]) -> None:
        """Traces each part, so that a mistake in it gets one line before anything is written."""
        task = plan.task
        penalties = dict(self.penalties)
        if config.ed.weight and named_code(config, "ed"):
            penalties["ed_penalty"] = dict(plan.penalties)["ed_penalty"]
        if not (penalties or self.optimizer or self.problems.task):
            return
        variables = task.shapes(batch["inputs"])
        key = jax.random.key(0)
        if self.problems.task:
            points = jax.eval_shape(task.points, variables, batch["inputs"])
            outputs = jax.eval_shape(task.predict, variables, points)
            with explaining("The task's loss or metrics"):
                jax.eval_shape(functools.partial(_checked_loss, task), outputs, batch["labels"])
        if self.optimizer is not None:
            params = plan.trainable.trained(variables["params"])
            with explaining("The optimizer gets only the gradient, its state and params, and"):
                state = jax.eval_shape(self.optimizer.init, params)
                jax.eval_shape(self.optimizer.update, params, state, params)
        for name, penalty in penalties.items():
            with explaining(f"The penalty {name}"):
                evaluate = functools.partial(_checked_penalty, task, penalty)
                jax.eval_shape(evaluate, variables, batch, key, jnp.int32(0))


def _checked_penalty(
    task: Task, penalty: Penalty, variables: Any, batch: Any, key: jax.Array, step: jax.Array
) -> Any:
    """Computes a weighted penalty as a step would, and requires that it is a scalar."""
    inputs = task.prepare(batch["inputs"])
    targets = batch["labels"]
    points = task.embed(variables, inputs)
    draws = penalty.draw(inputs, targets, key)
    outputs, _ = task.predict_training(variables, points, key)
    result = penalty(Context(points, targets, key, step, task, variables, points, outputs, draws))
    if jnp.shape(result):
        raise ValueError(f"it must return a scalar, not {list(result.shape)}; take a mean.")
    return penalty.weight(Hyperparameters(0.0), step) * result


def identify_model(task: Task) -> dict[str, str]:
    """Hashes the names, shapes and types of the variables of a user's model, for a fingerprint."""
    if not isinstance(task.model, Adapter):
        return {}
    shapes = [
        (jax.tree_util.keystr(path), x.shape, x.dtype.name)
        for path, x in jax.tree.leaves_with_path(task.model.shapes)
    ]
    text = re.sub(r"0x[0-9a-f]+", "", repr((shapes,)))  # An address differs in each process.
    return {"the model": hashlib.sha256(text.encode()).hexdigest()[:16]}


def _checked_loss(task: Task, outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """Computes a task's loss and metrics, and requires that they give all that scoring needs."""
    losses = task.loss(outputs, task.training_targets(targets, 0.0))
    metrics = task.metrics(outputs, targets)
    per_example = outputs.shape[:1]
    if any(x.shape[:1] != per_example for x in metrics.values()) or losses.shape != per_example:
        raise ValueError(
            f"they need one value for each example, and the loss is {list(losses.shape)}."
        )
    if type(task).scores is Task.scores:  # Each score is then the mean of a metric.
        missing = {"loss", *task.score_names} - set(metrics)
        if missing:
            raise ValueError(f"metrics must also return {min(missing)}.")
    return losses
