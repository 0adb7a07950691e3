"""One step of supervised training: the objective, its gradient, and the jitted update.

The update is the same on any number of devices. `plan.py` describes the `StepPlan` that says which
methods are on, and `batches.py` prepares the examples.
"""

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
from ed_jax.regularizers import sam_gradient
from ed_jax.runs.checkpoints import TrainState
from ed_jax.runs.log import Metrics
from ed_jax.tasks.task import Task, Variables
from ed_jax.training import sharding
from ed_jax.training.batches import (
    Microbatch,
    add_input_noise,
    mix_neighbours,
    prepare_microbatches,
)
from ed_jax.training.optimizer import (
    OptimizerPlan,
    block_names,
    evaluation_weights,
    training_weights,
)
from ed_jax.training.penalties import Context, Hyperparameters, Penalty, build_penalties, ramp_steps
from ed_jax.training.plan import StepPlan
from ed_jax.training.trainable import Trainable, build_trainable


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
    microbatch: Microbatch,
    numbers: Hyperparameters,
    step: jax.Array,
) -> tuple[jax.Array, LossTerms]:
    """Returns `task loss + Σ weight(step) · penalty(context)` on one microbatch, and its terms."""
    task = plan.task
    points = task.embed(variables, microbatch.inputs)
    targets = task.training_targets(microbatch.targets, numbers.label_smoothing)

    task_points = points
    if plan.input_noise:
        noise_key = jax.random.fold_in(microbatch.key, 2)
        task_points = add_input_noise(points, noise_key, numbers.input_noise)
    if plan.mixing:
        mixed_points, mixed_targets = mix_neighbours(
            plan.mixing, task_points, targets, microbatch.mixing_key, numbers.mixup_alpha
        )
        if plan.mixing != "regmixup":
            task_points, targets = mixed_points, mixed_targets

    outputs, statistics = task.predict_training(variables, task_points, microbatch.key)
    outputs = outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))
    task_loss = task.loss(outputs, targets).mean()
    metrics = {"task_loss": task_loss, **task.training_metrics(outputs, targets)}

    if plan.mixing == "regmixup":  # It adds the mixed batch's loss to the clean batch's.
        dropout_key = jax.random.fold_in(microbatch.key, 1)
        mixed_outputs, _ = task.predict_training(variables, mixed_points, dropout_key)
        weight = ramp_schedule(numbers.mixup_weight, plan.mixing_ramp)(step)
        task_loss += weight * task.loss(mixed_outputs.astype(outputs.dtype), mixed_targets).mean()

    penalty_values = {}
    penalty_loss = jnp.zeros(())
    for name, penalty in plan.penalties:
        context = Context(
            inputs=points,
            targets=microbatch.targets,
            key=jax.random.fold_in(microbatch.key, zlib.crc32(name.encode())),
            step=step,
            task=task if penalty.first_order else task.with_attention("xla"),
            variables={**variables, "batch_stats": statistics},
            mixed=task_points,
            outputs=outputs,
            draws=microbatch.draws[name],
        )
        penalty_values[name] = penalty(context)
        penalty_loss += penalty.weight(numbers, step) * penalty_values[name]

    terms = LossTerms(task_loss, penalty_loss, metrics, penalty_values, statistics)
    return task_loss + penalty_loss, terms


@functools.partial(jax.jit, static_argnames="plan", donate_argnames="state")
def train_step(
    plan: StepPlan, state: TrainState, batch: Batch, numbers: Hyperparameters, key: jax.Array
) -> tuple[TrainState, Metrics]:
    """Updates the state on one batch. `key` is the whole run's, and the step is folded into it."""
    microbatches = prepare_microbatches(plan, batch, jax.random.fold_in(key, state.step))

    def value_and_grad(params: PyTree) -> tuple[LossTerms, PyTree]:
        return sharding.mean_over(
            lambda microbatch: _gradient(plan, state, params, microbatch, numbers), microbatches
        )

    params = plan.trainable.trained(state.variables["params"])
    params = training_weights(params, state.opt_state)
    rho = numbers.sam_rho if plan.sam else 0  # At a Python 0, SAM's is the plain gradient.
    terms, grads = sam_gradient(value_and_grad, rho, adaptive=plan.sam == "adaptive")(params)

    optimizer = plan.optimizer.build(numbers.learning_rate, numbers.weight_decay)
    updates, opt_state = optimizer.update(grads, state.opt_state, params)
    params = evaluation_weights(optax.apply_updates(params, updates), opt_state)
    adapter = plan.task.adapter
    batch_stats = adapter.update_statistics(
        state.variables["batch_stats"], terms.statistics, plan.batch_norm_momentum
    )
    frozen_statistics = adapter.frozen_statistics(plan.trainable.frozen)
    variables = plan.trainable.after_step(
        state.variables, params, batch_stats, frozen_statistics, state.step
    )

    metrics = {"loss": terms.task + terms.penalties, **terms.task_metrics, **terms.penalty_values}
    ed = dict(plan.penalties).get("ed_penalty")
    metrics["ed_weight"] = jnp.asarray(ed.weight(numbers, state.step) if ed else 0.0)
    metrics["grad_norm"] = optax.tree.norm(grads)
    metrics["param_norm"] = optax.tree.norm(params)
    if plan.optimizer.given is None:
        metrics["learning_rate"] = plan.optimizer.learning_rate(numbers.learning_rate)(state.step)

    new_state = TrainState(state.step + 1, variables, opt_state)
    return jax.lax.with_sharding_constraint((new_state, metrics), sharding.replicated(plan.mesh))


@functools.partial(jax.jit, static_argnames="plan", donate_argnames="state")
def train_steps(
    plan: StepPlan,
    state: TrainState,
    batches: Batch,
    count: ArrayLike,
    numbers: Hyperparameters,
    key: jax.Array,
) -> tuple[TrainState, Metrics]:
    """Trains on the first `count` of a stack of batches. Each metric has a row for each batch."""

    def take_step(index: ArrayLike, state: TrainState) -> tuple[TrainState, Metrics]:
        batch = jax.tree.map(lambda x: x[index], batches)
        return train_step(plan, state, batch, numbers, key)

    def body(index: jax.Array, carry: tuple[TrainState, Metrics]) -> tuple[TrainState, Metrics]:
        state, history = carry
        state, metrics = take_step(index, state)
        return state, {name: rows.at[index].set(metrics[name]) for name, rows in history.items()}

    _, metric_shapes = jax.eval_shape(take_step, 0, state)
    history = {name: jnp.zeros(len(batches["labels"])) for name in metric_shapes}
    return jax.lax.fori_loop(0, count, body, (state, history))


def _gradient(
    plan: StepPlan,
    state: TrainState,
    params: PyTree,
    microbatch: Microbatch,
    numbers: Hyperparameters,
) -> tuple[LossTerms, PyTree]:
    """Returns the objective's terms, and its gradient at `params`, which are the trained ones."""

    def loss(params: PyTree, plan: StepPlan) -> tuple[jax.Array, LossTerms]:
        variables = plan.trainable.for_training(state.variables, params)
        return objective(plan, variables, microbatch, numbers, state.step)

    def task_loss(params: PyTree) -> tuple[jax.Array, LossTerms]:
        _, terms = loss(params, dataclasses.replace(plan, penalties=()))
        return terms.task, terms

    def penalty_loss(params: PyTree) -> tuple[jax.Array, LossTerms]:
        _, terms = loss(params, plan)
        return terms.penalties, terms

    has_batch_norm = bool(jax.tree.leaves(state.variables["batch_stats"]))
    penalties_need_task_pass = plan.penalties_read_outputs or has_batch_norm
    if not plan.in_turn or not plan.penalties or penalties_need_task_pass:
        grads, terms = jax.grad(loss, has_aux=True)(params, plan)
        return terms, grads

    # The barrier finishes the task's backward pass before the penalties begin, so that they can
    # reuse its memory. The compiler drops from each turn what that turn does not use.
    task_grads, task_terms = jax.grad(task_loss, has_aux=True)(params)
    params, task_grads = jax.lax.optimization_barrier((params, task_grads))
    penalty_grads, penalty_terms = jax.grad(penalty_loss, has_aux=True)(params)
    terms = task_terms._replace(
        penalties=penalty_terms.penalties, penalty_values=penalty_terms.penalty_values
    )
    return terms, optax.tree.add(task_grads, penalty_grads)


def build_plan(
    config: Settings,
    task: Task,
    mesh: Mesh,
    penalties: tuple[tuple[str, Penalty], ...] = (),
    optimizer: optax.GradientTransformation | None = None,
) -> StepPlan:
    """Builds the plan from a config whose `train.steps` is set, and from a user's own parts."""
    device = mesh.devices.flat[0] if isinstance(mesh, Mesh) else None  # It may be abstract.
    task = task.with_attention(choose_attention(config.model.attention, task.model, device))
    trainable = build_trainable(config, task)
    task = task.with_frozen(trainable.frozen)
    decays_by_layer = config.optimizer.layer_decay != 1 and optimizer is None
    optimizer_plan = OptimizerPlan(
        steps=config.train.steps or 0,
        given=optimizer,
        decay_matrices=isinstance(task.model, Adapter),
        blocks=block_names(task.model) if decays_by_layer else (),
        **fields_of(OptimizerPlan, config.optimizer),
    )
    sam_kind = "adaptive" if config.sam.adaptive else "plain"
    return StepPlan(
        task=task.for_scan() if config.train.microbatches > 1 else task,
        penalties=tuple(build_penalties(config, dict(penalties)).items()),
        optimizer=optimizer_plan,
        mesh=mesh,
        mixing=config.mixup.kind if config.mixup.alpha else "",
        mixing_ramp=ramp_steps(config, config.mixup.ramp_fraction),
        input_noise=config.train.input_noise > 0,
        sam=sam_kind if config.sam.rho else "",
        microbatches=config.train.microbatches,
        task_stride=config.ed.task_stride if config.ed.weight else 1,
        batch_norm_momentum=config.model.batch_norm_momentum,
        in_turn=device is None or device.platform != "cpu",
        trainable=trainable,
    )


def build_hyperparameters(config: Settings) -> Hyperparameters:
    """Collects the settings that the step takes as traced numbers, in float32."""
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
    """Returns freshly initialised variables."""
    if isinstance(task.model, Adapter):  # A user's factory is never traced.
        return task.init(key, inputs)
    return _jitted_init(task, key, inputs)


@functools.partial(jax.jit, static_argnums=0)
def _jitted_init(task: Task, key: jax.Array, inputs: PyTree) -> Variables:
    return task.init(key, inputs)


def init_state(plan: StepPlan, key: jax.Array, inputs: PyTree) -> TrainState:
    """Returns the state before the first step, replicated on every device."""
    return state_from(plan, init_variables(plan.task, key, inputs), key)


def state_from(plan: StepPlan, variables: Variables, key: jax.Array) -> TrainState:
    """Returns the state before the first step, for a model that starts from these variables."""
    return _first_state(plan.optimizer, plan.trainable, plan.mesh, variables, key)


def state_shapes(plan: StepPlan, inputs: PyTree) -> TrainState:
    """Returns the shapes of the state, for batches like `inputs`."""
    start = functools.partial(state_from, plan)
    return jax.eval_shape(start, plan.task.shapes(inputs), jax.random.key(0))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _first_state(
    optimizer: OptimizerPlan, trainable: Trainable, mesh: Mesh, variables: Variables, key: jax.Array
) -> TrainState:
    """Adds LoRA's factors, the moving average and the optimiser's state to a model's variables."""
    lora_key = jax.random.fold_in(key, 2)  # `key` drew the weights, and 1 is for the steps.
    variables = trainable.start(variables, lora_key)
    transformation = optimizer.build(peak=0.0, weight_decay=0.0)  # Its state depends on neither.
    opt_state = transformation.init(trainable.trained(variables["params"]))
    state = TrainState(jnp.zeros((), jnp.int32), variables, opt_state)
    state = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state)  # No weak types.
    return jax.lax.with_sharding_constraint(state, sharding.replicated(mesh))


@functools.lru_cache(maxsize=64)
def step_flops(plan: StepPlan, inputs: Any, labels: Any) -> float:
    """Counts the floating-point operations of one step, given the shapes of a batch."""
    # XLA counts a loop's body once, and one device's share only. It cannot see into cuDNN.
    mesh = sharding.counting_mesh()
    task = plan.task.with_attention("xla")
    plan = dataclasses.replace(plan, task=task, microbatches=1, mesh=mesh, in_turn=False)
    state = state_shapes(plan, inputs)
    batch = {"inputs": inputs, "labels": labels}
    numbers = build_hyperparameters(Settings())
    return sharding.count_flops(train_step.lower(plan, state, batch, numbers, jax.random.key(0)))
