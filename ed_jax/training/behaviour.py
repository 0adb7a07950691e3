"""What a supervised run's code computes on fixed inputs. See `runs.behaviour`."""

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

_ROWS, _PATHS = 8, 4
# An optimiser that changes nothing, and whose state is the last gradient.
_KEEPS_GRADIENT = optax.GradientTransformation(
    init=lambda params: params,
    update=lambda grads, state, params=None: (jax.tree.map(jnp.zeros_like, grads), grads),
)


def run_behaviour(
    config: Settings, problem: Problem, plan: step.StepPlan, parts: Parts
) -> Behaviour:
    """The numbers for the initial weights, one step, the optimiser, and the user's own parts."""
    task = problem.task.in_float32()
    variables = behaviour.fixed_weights(task.shapes(problem.example))
    try:
        numbers = _one_step(config, problem, parts, variables, _ROWS * config.ed.task_stride)
    except Exception:  # A user's code may need the run's own batch size.
        numbers = _one_step(config, problem, parts, variables, config.train.batch_size)

    steps = [0, FIXED_STEPS // 2]
    if parts.optimizer is not None:
        steps = behaviour.later_steps(config.train.steps or 0)
    optimizer = dataclasses.replace(plan.optimizer, steps=FIXED_STEPS)
    rate, decay = config.optimizer.learning_rate, config.optimizer.weight_decay
    rows = behaviour.optimizer_rows(optimizer, rate, decay, variables["params"], steps)
    numbers["the optimizer"] = rows

    if parts.problems.task:
        numbers |= _scores(task, _labels(problem, _ROWS))
    return (
        model_behaviour(task, problem.example) | _initial_weights(config, plan, problem) | numbers
    )


def model_behaviour(task: Task, example: Any) -> Behaviour:
    """The outputs of a user's model in inference mode, which is all that opening a run needs."""
    if not isinstance(task.model, Adapter):
        return {}
    variables, inputs = (
        behaviour.fixed_weights(task.model.shapes),
        behaviour.fixed_inputs(example, 2),
    )
    return {"the model": [sketch(run_exactly(_predict, task, variables, inputs))]}


def _predict(task: Task, variables: Variables, inputs: jax.Array) -> jax.Array:
    return task.predict(variables, task.points(variables, inputs))


def _initial_weights(config: Settings, plan: step.StepPlan, problem: Problem) -> Behaviour:
    def initial() -> list[float]:
        return sketch(step.init_variables(plan.task, jax.random.key(config.seed), problem.example))

    numbers = initial()
    # A factory that ignores its key and draws from elsewhere could otherwise never resume.
    repeatable = not isinstance(plan.task.model, Adapter) or initial() == numbers
    return {"the initial weights": [numbers]} if repeatable else {}


def _one_step(
    config: Settings, problem: Problem, parts: Parts, variables: Variables, rows: int
) -> Behaviour:
    """The trainer's own step on a batch of `rows`, with every penalty at its full weight."""
    keys = {"train.steps": FIXED_STEPS, "train.batch_size": rows, "train.microbatches": 1}
    keys |= {"ed.num_paths": _PATHS} if config.ed.num_paths else {}
    small = override(config, {**keys, "model.attention": "xla"})
    mesh = sharding.data_mesh(jax.local_devices()[:1])
    plan = step.build_plan(small, problem.task.in_float32(), mesh, parts.penalties)
    optimizer = OptimizerPlan(FIXED_STEPS, given=_KEEPS_GRADIENT)
    plan = dataclasses.replace(plan, optimizer=optimizer, in_turn=False)
    inputs = behaviour.fixed_inputs(problem.example, rows)
    batch = {"inputs": inputs, "labels": _labels(problem, rows)}
    hyperparameters = step.build_hyperparameters(config)

    def at(number: int) -> tuple[TrainState, dict[str, jax.Array]]:
        state = TrainState(jnp.int32(number), variables, variables["params"])
        return run_exactly(_step, plan, state, batch, hyperparameters)

    state, metrics = at(FIXED_STEPS)
    penalties, users = dict(plan.penalties), dict(parts.penalties)
    terms = [float(metrics[name]) for name in ("task_loss", *penalties) if name not in users]
    numbers = {"the training loss": [terms], behaviour.GRADIENT: [sketch(state.opt_state)]}
    if jax.tree.leaves(state.variables["batch_stats"]):
        numbers["the running statistics"] = [sketch(state.variables["batch_stats"])]

    # A user's penalty, and its weight, may change with the step.
    steps = [FIXED_STEPS, *behaviour.later_steps(config.train.steps or 0)] if users else []
    by_step = [jax.device_get(at(number)[1]) for number in steps]
    for name in users:
        weights = [penalties[name].weight(hyperparameters, jnp.int32(number)) for number in steps]
        values = [float(weight * row[name]) for weight, row in zip(weights, by_step, strict=True)]
        numbers[f"the penalty {name}"] = [[value] for value in values]
    return numbers


def _step(plan: step.StepPlan, state: TrainState, batch: Any, hyperparameters: Any) -> Any:
    key = jax.random.key(0, impl="threefry2x32")  # Its numbers are the same on every device.
    return step.train_step(plan, state, batch, hyperparameters, key)


def _labels(problem: Problem, rows: int) -> np.ndarray:
    labels = labels_of(sample(problem.dataset.splits["train"], rows))
    like = problem.batch_shapes(rows)["labels"]
    return np.resize(labels, like.shape).astype(like.dtype)


def _scores(task: Task, labels: np.ndarray) -> Behaviour:
    """A user's scores of fixed outputs."""
    like = jax.ShapeDtypeStruct((1, task.num_outputs), np.float32)
    metrics = run_exactly(
        type(task).metrics, task, behaviour.fixed_inputs(like, len(labels)), labels
    )
    scores = task.scores(jax.device_get(metrics))
    return {f"the score {name}": [[float(value)]] for name, value in scores.items()}
