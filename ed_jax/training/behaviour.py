"""What a supervised run's code computes on fixed inputs.

A run's folder stores these numbers, so that it can refuse other code. See `runs.behaviour`.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ed_jax.config.keys import Settings
from ed_jax.config.load import override
from ed_jax.data.sources import sample
from ed_jax.data.targets import labels_of
from ed_jax.models.adapters import Adapter
from ed_jax.runs import behaviour
from ed_jax.runs.behaviour import FIXED_STEPS, Behaviour, run_exactly, sketch
from ed_jax.runs.checkpoints import TrainState
from ed_jax.tasks.problem import Problem
from ed_jax.tasks.task import Task, Variables
from ed_jax.training import sharding, step
from ed_jax.training.optimizer import OptimizerPlan
from ed_jax.training.own import Parts

_BATCH_SIZE = 8
_NUM_PATHS = 4
# An optimiser that changes nothing, and whose state is the last gradient.
_KEEPS_GRADIENT = optax.GradientTransformation(
    init=lambda params: params,
    update=lambda grads, state, params=None: (jax.tree.map(jnp.zeros_like, grads), grads),
)


def run_behaviour(
    config: Settings, problem: Problem, plan: step.StepPlan, parts: Parts
) -> Behaviour:
    """Computes the numbers for the initial weights, a step, the optimiser and a user's parts."""
    task = problem.task.in_float32()
    shapes = jax.eval_shape(plan.trainable.start, task.shapes(problem.example), jax.random.key(0))
    variables = behaviour.fixed_weights(shapes)
    try:
        batch_size = _BATCH_SIZE * config.ed.task_stride
        numbers = _step_behaviour(config, problem, parts, variables, batch_size)
    except Exception:  # A user's code may need the run's own batch size.
        numbers = _step_behaviour(config, problem, parts, variables, config.train.batch_size)

    if parts.optimizer is None:
        steps = [0, FIXED_STEPS // 2]
    else:
        steps = behaviour.later_steps(config.train.steps or 0)
    numbers["the optimizer"] = behaviour.optimizer_rows(
        dataclasses.replace(plan.optimizer, steps=FIXED_STEPS),
        config.optimizer.learning_rate,
        config.optimizer.weight_decay,
        plan.trainable.trained(variables["params"]),
        steps,
    )

    if parts.problems.task:
        numbers |= _score_behaviour(task, _sample_labels(problem, _BATCH_SIZE))
    model_numbers = model_behaviour(task, problem.example)
    return model_numbers | _initial_weights(config, plan, problem) | numbers


def model_behaviour(task: Task, example: Any) -> Behaviour:
    """Sketches the outputs of a user's model at inference. Opening a run needs nothing more."""
    if not isinstance(task.model, Adapter):
        return {}
    variables = behaviour.fixed_weights(task.model.shapes)
    inputs = behaviour.fixed_inputs(example, 2)
    return {"the model": [sketch(run_exactly(_predict, task, variables, inputs))]}


def _predict(task: Task, variables: Variables, inputs: jax.Array) -> jax.Array:
    return task.predict(variables, task.points(variables, inputs))


def _initial_weights(config: Settings, plan: step.StepPlan, problem: Problem) -> Behaviour:
    def sketch_weights() -> list[float]:
        return sketch(step.init_variables(plan.task, jax.random.key(config.seed), problem.example))

    numbers = sketch_weights()
    # A factory that ignores its key and draws from elsewhere could otherwise never resume.
    repeatable = not isinstance(plan.task.model, Adapter) or sketch_weights() == numbers
    return {"the initial weights": [numbers]} if repeatable else {}


def _small_plan(config: Settings, problem: Problem, parts: Parts, batch_size: int) -> step.StepPlan:
    """Plans the run's step in float32 on one device, with an optimiser that keeps the gradient."""
    overrides = {
        "train.steps": FIXED_STEPS,
        "train.batch_size": batch_size,
        "train.microbatches": 1,
        "model.attention": "xla",
    }
    if config.ed.num_paths:
        overrides["ed.num_paths"] = _NUM_PATHS
    small_config = override(config, overrides)
    mesh = sharding.data_mesh(jax.local_devices()[:1])
    plan = step.build_plan(
        small_config, problem.task.in_float32(), mesh, parts.penalties, parts.optimizer
    )
    optimizer = OptimizerPlan(FIXED_STEPS, given=_KEEPS_GRADIENT)
    return dataclasses.replace(plan, optimizer=optimizer, in_turn=False)


def _step_behaviour(
    config: Settings, problem: Problem, parts: Parts, variables: Variables, batch_size: int
) -> Behaviour:
    """Runs the trainer's own step on a fixed batch, with every penalty at its full weight."""
    plan = _small_plan(config, problem, parts, batch_size)
    inputs = behaviour.fixed_inputs(problem.example, batch_size)
    batch = {"inputs": inputs, "labels": _sample_labels(problem, batch_size)}
    hyperparameters = step.build_hyperparameters(config)
    trained = plan.trainable.trained(variables["params"])

    def take_step(step_number: int) -> tuple[TrainState, dict[str, jax.Array]]:
        state = TrainState(jnp.int32(step_number), variables, opt_state=trained)
        return run_exactly(_train_step, plan, state, batch, hyperparameters)

    state, metrics = take_step(FIXED_STEPS)
    penalties = dict(plan.penalties)
    user_names = [name for name, _ in parts.penalties]
    built_in_terms = [name for name in ("task_loss", *penalties) if name not in user_names]
    numbers = {
        "the training loss": [[float(metrics[name]) for name in built_in_terms]],
        behaviour.GRADIENT: [sketch(state.opt_state)],
    }
    if jax.tree.leaves(state.variables["batch_stats"]):
        numbers["the running statistics"] = [sketch(state.variables["batch_stats"])]
    if not user_names:
        return numbers

    # A user's penalty, and its weight, may change with the step.
    step_numbers = [FIXED_STEPS, *behaviour.later_steps(config.train.steps or 0)]
    metrics_by_step = [jax.device_get(take_step(number)[1]) for number in step_numbers]
    for name in user_names:
        rows = []
        for number, step_metrics in zip(step_numbers, metrics_by_step, strict=True):
            weight = penalties[name].weight(hyperparameters, jnp.int32(number))
            rows.append([float(weight * step_metrics[name])])
        numbers[f"the penalty {name}"] = rows
    return numbers


def _train_step(plan: step.StepPlan, state: TrainState, batch: Any, hyperparameters: Any) -> Any:
    key = jax.random.key(0, impl="threefry2x32")  # Its numbers are the same on every device.
    return step.train_step(plan, state, batch, hyperparameters, key)


def _sample_labels(problem: Problem, count: int) -> np.ndarray:
    """Returns `count` of the training labels, repeated if there are too few."""
    labels = labels_of(sample(problem.dataset.splits["train"], count))
    like = problem.batch_shapes(count)["labels"]
    return np.resize(labels, like.shape).astype(like.dtype)


def _score_behaviour(task: Task, labels: np.ndarray) -> Behaviour:
    """Computes the scores that a user's task gives to fixed outputs."""
    one_output = jax.ShapeDtypeStruct((1, task.num_outputs), np.float32)
    outputs = behaviour.fixed_inputs(one_output, len(labels))
    metrics = run_exactly(type(task).metrics, task, outputs, labels)
    scores = task.scores(jax.device_get(metrics))
    return {f"the score {name}": [[float(value)]] for name, value in scores.items()}
