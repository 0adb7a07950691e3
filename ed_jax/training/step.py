"""One optimiser step: the objective, and its jitted update, the same on any number of devices."""

import dataclasses
import functools
import zlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from ed_jax.config.keys import Settings
from ed_jax.config.load import fields_of
from ed_jax.core.numerics import PyTree
from ed_jax.core.penalty import ramp_schedule
from ed_jax.data.loader import Batch
from ed_jax.models.adapters import Adapter
from ed_jax.models.attention import choose_attention
from ed_jax.regularizers import cutmix, mixup, sam_gradient
from ed_jax.runs.checkpoints import TrainState
from ed_jax.runs.log import Metrics
from ed_jax.tasks.task import Task, Variables
from ed_jax.training import sharding
from ed_jax.training.optimizer import OptimizerPlan, evaluation_weights, training_weights
from ed_jax.training.penalties import (
    Context,
    Hyperparameters,
    Penalty,
    build_penalties,
    ramp_steps,
    stream,
)


@dataclasses.dataclass(frozen=True)
class StepPlan:
    """All that shapes the compiled step. A method that is off is not compiled, and costs nothing.

    Attributes:
      penalties: each with the name under which it is logged.
      mixing: `mixup.kind`, or nothing.
      mixing_ramp: the steps over which RegMixup's weight rises.
      sam: `plain`, `adaptive`, or nothing.
      task_stride: the task sees every k-th example; a penalty's `draw` sees them all.
      in_turn: see `_gradient`.
    """

    task: Task
    penalties: tuple[tuple[str, Penalty], ...]
    optimizer: OptimizerPlan
    mesh: Mesh
    mixing: str = ""
    mixing_ramp: int = 0
    input_noise: bool = False
    sam: str = ""
    microbatches: int = 1
    task_stride: int = 1
    batch_norm_momentum: float = 0.9
    in_turn: bool = False


class Microbatch(NamedTuple):
    """Some of a step's examples, with each penalty's draws for them."""

    inputs: PyTree
    targets: jax.Array
    draws: dict[str, PyTree]
    key: jax.Array  # For dropout and the penalties.
    mixing_key: jax.Array  # One for the whole step.


class LossTerms(NamedTuple):
    """The two parts of the loss, what is logged of each, and the batch's BatchNorm statistics."""

    task: jax.Array
    penalties: jax.Array
    task_metrics: Metrics
    penalty_values: Metrics
    statistics: PyTree


def objective(
    plan: StepPlan,
    variables: Variables,
    part: Microbatch,
    numbers: Hyperparameters,
    step: jax.Array,
) -> tuple[jax.Array, LossTerms]:
    """`task loss + Σ weight(step) · penalty(context)`, on one microbatch."""
    task = plan.task
    points = task.embed(variables, part.inputs)
    targets = task.training_targets(part.targets, numbers.label_smoothing)
    seen = _noisy(points, part.key, numbers.input_noise) if plan.input_noise else points
    (mixed, targets), *further = _mixed(plan.mixing, seen, targets, part.mixing_key, numbers)

    outputs, statistics = task.predict_training(variables, mixed, part.key)
    outputs = outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))
    task_loss = task.loss(outputs, targets).mean()
    metrics = {"task_loss": task_loss, **task.training_metrics(outputs, targets)}
    for x, y in further:
        others, _ = task.predict_training(variables, x, jax.random.fold_in(part.key, 1))
        weight = ramp_schedule(numbers.mixup_weight, plan.mixing_ramp)(step)
        task_loss += weight * task.loss(others.astype(outputs.dtype), y).mean()

    values, weighted = {}, jnp.zeros(())
    for name, penalty in plan.penalties:
        context = Context(
            inputs=points,
            targets=part.targets,
            key=jax.random.fold_in(part.key, zlib.crc32(name.encode())),
            step=step,
            task=task if penalty.first_order else task.with_attention("xla"),
            variables={**variables, "batch_stats": statistics},
            mixed=mixed,
            outputs=outputs,
            draws=part.draws[name],
        )
        values[name] = penalty(context)
        weighted += penalty.weight(numbers, step) * values[name]
    return task_loss + weighted, LossTerms(task_loss, weighted, metrics, values, statistics)


def _noisy(points: PyTree, key: jax.Array, size: ArrayLike) -> PyTree:
    def add(x: jax.Array, noise: jax.Array) -> jax.Array:
        return x + (size * jax.lax.stop_gradient(x.std(0, keepdims=True)) * noise).astype(x.dtype)

    return jax.tree.map(add, points, optax.tree.random_like(jax.random.fold_in(key, 2), points))


def _mixed(
    kind: str, points: PyTree, targets: jax.Array, key: jax.Array, numbers: Hyperparameters
) -> list[tuple[PyTree, jax.Array]]:
    """The batches whose losses the task adds up. RegMixup has the clean one and the mixed one."""
    if not kind:
        return [(points, targets)]
    mix = cutmix if kind == "cutmix" else mixup
    blend = mix(points, targets, key, numbers.mixup_alpha, pairing="adjacent")
    return [(points, targets), blend] if kind == "regmixup" else [blend]


@functools.partial(jax.jit, static_argnames="plan", donate_argnames="state")
def train_step(
    plan: StepPlan, state: TrainState, batch: Batch, numbers: Hyperparameters, key: jax.Array
) -> tuple[TrainState, Metrics]:
    """Updates the state on one batch. `key` is the run's; the step is folded into it."""
    parts = microbatches(plan, batch, jax.random.fold_in(key, state.step))

    def value_and_grad(params: PyTree) -> tuple[LossTerms, PyTree]:
        variables = {**state.variables, "params": params}
        return sharding.mean_over(
            lambda x: _gradient(plan, variables, x, numbers, state.step), parts
        )

    params = training_weights(state.variables["params"], state.opt_state)
    rho = numbers.sam_rho if plan.sam else 0
    terms, grads = sam_gradient(value_and_grad, rho, adaptive=plan.sam == "adaptive")(params)

    optimizer = plan.optimizer.build(numbers.learning_rate, numbers.weight_decay)
    updates, opt_state = optimizer.update(grads, state.opt_state, params)
    params = evaluation_weights(optax.apply_updates(params, updates), opt_state)
    stored = plan.task.adapter.update_statistics(
        state.variables["batch_stats"], terms.statistics, plan.batch_norm_momentum
    )

    ed = dict(plan.penalties).get("ed_penalty")
    metrics = {"loss": terms.task + terms.penalties, **terms.task_metrics, **terms.penalty_values}
    metrics["ed_weight"] = jnp.asarray(ed.weight(numbers, state.step) if ed else 0.0)
    metrics |= {"grad_norm": optax.tree.norm(grads), "param_norm": optax.tree.norm(params)}
    if plan.optimizer.given is None:
        metrics["learning_rate"] = plan.optimizer.learning_rate(numbers.learning_rate)(state.step)
    variables = {**state.variables, "params": params, "batch_stats": stored}
    result = TrainState(state.step + 1, variables, opt_state), metrics
    return jax.lax.with_sharding_constraint(result, sharding.replicated(plan.mesh))


@functools.partial(jax.jit, static_argnames="plan", donate_argnames="state")
def train_steps(
    plan: StepPlan,
    state: TrainState,
    batches: Batch,
    count: ArrayLike,
    numbers: Hyperparameters,
    key: jax.Array,
) -> tuple[TrainState, Metrics]:
    """`train_step` on the first `count` of a stack of batches. Each metric has a row for each."""

    def take(i: ArrayLike, state: TrainState) -> tuple[TrainState, Metrics]:
        return train_step(plan, state, jax.tree.map(lambda x: x[i], batches), numbers, key)

    def record(i: jax.Array, carry: tuple[TrainState, Metrics]) -> tuple[TrainState, Metrics]:
        state, metrics = take(i, carry[0])
        return state, {name: rows.at[i].set(metrics[name]) for name, rows in carry[1].items()}

    empty = {name: jnp.zeros(len(batches["labels"])) for name in jax.eval_shape(take, 0, state)[1]}
    return jax.lax.fori_loop(0, count, record, (state, empty))


def microbatches(plan: StepPlan, batch: Batch, key: jax.Array) -> Microbatch:
    """Augments a batch, lets the penalties draw, and deals both out along a new leading axis."""
    draw_key, mixing_key, dropout_key = jax.random.split(key, 3)
    inputs = plan.task.prepare(batch["inputs"], stream(draw_key, "augmentation"))
    draws = {
        name: penalty.draw(inputs, batch["labels"], draw_key) for name, penalty in plan.penalties
    }
    own = {name: draws.pop(name) for name, penalty in plan.penalties if penalty.per_example}
    examples = inputs, batch["labels"], own
    if (stride := plan.task_stride) > 1:  # By a reshape, each row stays on its device.
        examples = jax.tree.map(lambda x: x.reshape(-1, stride, *x.shape[1:])[:, 0], examples)
    count = plan.microbatches
    paired = plan.mixing or any(penalty.reads_outputs for _, penalty in plan.penalties)
    inputs, targets, own = sharding.deal(examples, count, plan.mesh, unit=2 if paired else 1)
    keys = jax.random.split(dropout_key, count), jnp.broadcast_to(mixing_key, (count,))
    return Microbatch(inputs, targets, own | sharding.deal(draws, count, plan.mesh), *keys)


def _gradient(plan: StepPlan, variables: Variables, *arguments: Any) -> tuple[LossTerms, PyTree]:
    """The objective's terms, and its gradient in the parameters.

    `plan.in_turn` finishes the task's backward pass before the penalties begin, so that they can
    reuse its memory; the compiler drops from each turn what it does not use. It has no effect if
    they need that pass, as for BatchNorm's statistics.
    """

    def gradient_of(term: str, params: PyTree, plan: StepPlan = plan) -> tuple[PyTree, LossTerms]:
        def loss(params: PyTree) -> tuple[jax.Array, LossTerms]:
            total, terms = objective(plan, {**variables, "params": params}, *arguments)
            return getattr(terms, term) if term else total, terms

        return jax.grad(loss, has_aux=True)(params)

    params, reading = variables["params"], [p.reads_outputs for _, p in plan.penalties]
    if not (plan.in_turn and reading) or any(reading) or jax.tree.leaves(variables["batch_stats"]):
        return gradient_of("", params)[::-1]
    grads, first = gradient_of("task", params, dataclasses.replace(plan, penalties=()))
    params, grads = jax.lax.optimization_barrier((params, grads))
    more, second = gradient_of("penalties", params)
    terms = first._replace(penalties=second.penalties, penalty_values=second.penalty_values)
    return terms, optax.tree.add(grads, more)


def build_plan(
    config: Settings,
    task: Task,
    mesh: Mesh,
    penalties: tuple[tuple[str, Penalty], ...] = (),
    optimizer: optax.GradientTransformation | None = None,
) -> StepPlan:
    """The plan of settings in which `train.steps` is set, with the user's own parts."""
    device = mesh.devices.flat[0] if isinstance(mesh, Mesh) else None  # It may be abstract.
    task = task.with_attention(choose_attention(config.model.attention, task.model, device))
    keys = fields_of(OptimizerPlan, config.optimizer)
    keys |= {"given": optimizer, "decay_matrices": isinstance(task.model, Adapter)}
    return StepPlan(
        task=task.for_scan() if config.train.microbatches > 1 else task,
        penalties=tuple(build_penalties(config, dict(penalties)).items()),
        optimizer=OptimizerPlan(config.train.steps or 0, **keys),
        mesh=mesh,
        mixing=config.mixup.kind if config.mixup.alpha else "",
        mixing_ramp=ramp_steps(config, config.mixup.ramp_fraction),
        input_noise=config.train.input_noise > 0,
        sam=("adaptive" if config.sam.adaptive else "plain") if config.sam.rho else "",
        microbatches=config.train.microbatches,
        task_stride=config.ed.task_stride if config.ed.weight else 1,
        batch_norm_momentum=config.model.batch_norm_momentum,
        in_turn=not device or device.platform != "cpu",
    )


def build_hyperparameters(config: Settings) -> Hyperparameters:
    """The settings that are traced."""
    values = Hyperparameters(
        learning_rate=config.optimizer.learning_rate,
        weight_decay=config.optimizer.weight_decay,
        label_smoothing=config.train.label_smoothing,
        ed_weight=config.ed.weight,
        sam_rho=config.sam.rho,
        mixup_alpha=config.mixup.alpha,
        jacobian_weight=config.jacobian.weight,
        mixup_weight=config.mixup.weight,
        input_noise=config.train.input_noise,
        penalty_weight=config.penalty.weight,
    )
    return jax.tree.map(np.float32, values)


def init_variables(task: Task, key: jax.Array, inputs: PyTree) -> Variables:
    """Fresh variables. A user's factory is never traced."""
    return task.init(key, inputs) if isinstance(task.model, Adapter) else _init(task, key, inputs)


def init_state(plan: StepPlan, key: jax.Array, inputs: PyTree) -> TrainState:
    """The state before the first step, replicated on every device."""
    return with_optimizer(plan.optimizer, plan.mesh, init_variables(plan.task, key, inputs))


_init = jax.jit(lambda task, key, inputs: task.init(key, inputs), static_argnums=0)


@functools.partial(jax.jit, static_argnums=(0, 1))
def with_optimizer(optimizer: OptimizerPlan, mesh: Mesh, variables: Variables) -> TrainState:
    """The state at step 0 for these variables."""
    opt_state = optimizer.build(0.0, 0.0).init(variables["params"])
    state = TrainState(jnp.zeros((), jnp.int32), variables, opt_state)
    state = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state)  # No weak types.
    return jax.lax.with_sharding_constraint(state, sharding.replicated(mesh))


@functools.lru_cache(maxsize=64)
def step_flops(plan: StepPlan, inputs: Any, labels: Any) -> float:
    """Those of a step, for the shapes of a batch."""
    batch, numbers = {"inputs": inputs, "labels": labels}, build_hyperparameters(Settings())
    # XLA counts a loop's body once, and one device's share only. It cannot see into cuDNN.
    mesh, task = sharding.counting_mesh(), plan.task.with_attention("xla")
    plan = dataclasses.replace(plan, task=task, microbatches=1, mesh=mesh, in_turn=False)
    state = with_optimizer.eval_shape(plan.optimizer, mesh, task.shapes(batch["inputs"]))
    return sharding.count_flops(train_step.lower(plan, state, batch, numbers, jax.random.key(0)))
