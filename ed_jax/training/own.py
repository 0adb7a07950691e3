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
_TAKEN = re.compile(
    r"step|loss|task_loss|accuracy|learning_rate|(grad|param)_norm|examples_per_second|ed"
    r"|ed_(penalty|weight|stderr|residual|tail)|jacobian_penalty|(train|validation|test)_.*"
    r"|data_wait_fraction|(l2|jacobian)_norm|mixup_accuracy|ed_(softmax|sigmoid|raw).*"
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
        if optimizer is not None and not (
            hasattr(optimizer, "init") and hasattr(optimizer, "update")
        ):
            raise InputError("optimizer= takes an optax transformation, such as optax.adam(1e-3).")
        penalties = penalties or {}
        if not isinstance(penalties, Mapping) or not all(map(callable, penalties.values())):
            raise InputError("penalties= takes {name: fn}, where fn(context) returns a scalar.")
        for name in penalties:
            if not isinstance(name, str) or _TAKEN.fullmatch(name):
                raise InputError(f"The log cannot hold a penalty named {name!r}; rename it.")
        self.problems, self.optimizer = Problems(model, data, task, groups), optimizer
        self.penalties = tuple(
            (name, fn if isinstance(fn, Penalty) else Function(fn))
            for name, fn in sorted(penalties.items())
        )
        self._checked: set[Any] = set()

    def with_penalty(self, name: str, penalty: Any) -> "Parts":
        """The same parts and one more, which share the data that has been read."""
        other = Parts(optimizer=self.optimizer, penalties={**dict(self.penalties), name: penalty})
        other.problems = self.problems
        return other

    def __bool__(self) -> bool:
        given = self.problems.model, self.problems.data, self.problems.task, self.optimizer
        return bool(self.penalties) or any(part is not None for part in given)

    def replaces(self, key: str) -> bool:
        """Whether a dotted key has no effect beside these parts."""
        unread = {"optimizer": self.optimizer, "model": self.problems.model}
        return unread.get(key.partition(".")[0]) is not None

    def identify(
        self, config: Settings, plan: StepPlan, batch: Mapping[str, Any]
    ) -> dict[str, str]:
        """Checks them on a batch's shapes, and returns their entries in a run's `fingerprint`."""
        task = plan.task
        if (shapes := (plan, *batch.values())) not in self._checked:
            self._check(config, plan, batch)
            self._checked.add(shapes)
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
        task, penalties = plan.task, dict(self.penalties)
        if config.ed.weight and named_code(config, "ed"):
            penalties["ed_penalty"] = dict(plan.penalties)["ed_penalty"]
        if not (penalties or self.optimizer or self.problems.task):
            return
        variables, key = task.shapes(batch["inputs"]), jax.random.key(0)
        if self.problems.task:
            points = jax.eval_shape(task.points, variables, batch["inputs"])
            outputs = jax.eval_shape(task.predict, variables, points)
            with explaining("The task's loss or metrics"):
                jax.eval_shape(functools.partial(_loss, task), outputs, batch["labels"])
        if self.optimizer is not None:
            params = variables["params"]
            with explaining("The optimizer gets only the gradient, its state and params, and"):
                state = jax.eval_shape(self.optimizer.init, params)
                jax.eval_shape(self.optimizer.update, params, state, params)
        for name, penalty in penalties.items():
            with explaining(f"The penalty {name}"):
                value = functools.partial(_weighted, task, penalty)
                jax.eval_shape(value, variables, batch, key, jnp.int32(0))


def _weighted(
    task: Task, penalty: Penalty, variables: Any, batch: Any, key: jax.Array, step: jax.Array
) -> Any:
    inputs, targets = task.prepare(batch["inputs"]), batch["labels"]
    points, draws = task.embed(variables, inputs), penalty.draw(inputs, targets, key)
    outputs, _ = task.predict_training(variables, points, key)
    result = penalty(Context(points, targets, key, step, task, variables, points, outputs, draws))
    if jnp.shape(result):
        raise ValueError(f"it must return a scalar, not {list(result.shape)}; take a mean.")
    return penalty.weight(Hyperparameters(0.0), step) * result


def identify_model(task: Task) -> dict[str, str]:
    """A hash of the names, shapes and types of a user's model's variables."""
    if not isinstance(task.model, Adapter):
        return {}
    shapes = [
        (jax.tree_util.keystr(path), x.shape, x.dtype.name)
        for path, x in jax.tree.leaves_with_path(task.model.shapes)
    ]
    text = re.sub(r"0x[0-9a-f]+", "", repr((shapes,)))  # An address differs in each process.
    return {"the model": hashlib.sha256(text.encode()).hexdigest()[:16]}


def _loss(task: Task, outputs: jax.Array, targets: jax.Array) -> jax.Array:
    losses = task.loss(outputs, task.training_targets(targets, 0.0))
    metrics = task.metrics(outputs, targets)
    if (
        any(x.shape[:1] != outputs.shape[:1] for x in metrics.values())
        or losses.shape != outputs.shape[:1]
    ):
        raise ValueError(
            f"they need one value for each example, and the loss is {list(losses.shape)}."
        )
    if type(task).scores is Task.scores and (lacking := {"loss", *task.score_names} - set(metrics)):
        raise ValueError(f"metrics must also return {min(lacking)}.")
    return losses
