"""One optimiser step: jitted, donated, and the same on any number of devices."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from ed_jax.config._checks import count_paths, method_config
from ed_jax.config._overrides import fields_of
from ed_jax.config._settings import Settings
from ed_jax.core.numerics import PyTree
from ed_jax.data.transforms.loading import Batch
from ed_jax.models._adapters import Adapter
from ed_jax.models._attention import choose_attention
from ed_jax.regularizers import sam_gradient
from ed_jax.runs.averages import Metrics
from ed_jax.runs.checkpoints import TrainState
from ed_jax.runs.trainer import _counting_device, count_flops
from ed_jax.tasks.task import Task, Variables
from ed_jax.training import _objective, sharding
from ed_jax.training._ed_variants import StoredStatistics, ed_variant
from ed_jax.training._objective import Objective
from ed_jax.training._penalties import Jacobian
from ed_jax.training.microbatches import mean_over, split_microbatches
from ed_jax.training.optimizer import OptimizerPlan
from ed_jax.training.penalty import Hyperparameters, Penalty


@dataclasses.dataclass(frozen=True)
class StepPlan:
    """All that shapes the compiled step."""

    objective: Objective
    optimizer: OptimizerPlan
    mesh: Mesh
    microbatches: int = 1
    sam: bool = False
    adaptive_sam: bool = False
    batch_norm_momentum: float = 0.9
    in_turn: bool = False  # See `_objective.value_and_grad`.
    paired: bool = False  # Whether neighbours stay in one microbatch, as they do for mixup.


def build_plan(
    config: Settings,
    task: Task,
    mesh: Mesh,
    penalties: tuple[tuple[str, Penalty], ...] = (),
    optimizer: optax.GradientTransformation | None = None,
) -> StepPlan:
    """The plan of settings in which `train.steps` is set, with the user's own parts."""
    built_in: dict[str, Penalty] = {}
    if config.ed.weight:
        method = method_config(config, "ed")
        if config.ed.path_fraction != 0.5:  # Which is what `num_paths=None` means.
            method = dataclasses.replace(method, num_paths=count_paths(config))
        built_in["ed_penalty"] = ed_variant(config, method)
    if config.jacobian.weight:
        built_in["jacobian_penalty"] = Jacobian()
    if config.ed.statistics == "stored":
        built_in = {name: StoredStatistics(penalty) for name, penalty in built_in.items()}
    device = mesh.devices.flat[0] if isinstance(mesh, Mesh) else None  # It may be abstract.
    task = task._with_attention(choose_attention(config.model.attention, task.model, device))
    parts, sam = config.train.microbatches, config.sam.rho > 0
    objective = Objective(
        task.for_scan() if parts > 1 else task,
        (*built_in.items(), *penalties),
        mixup=config.mixup.alpha > 0,
        task_stride=config.ed.task_stride if config.ed.weight else 1,
        mixing=config.mixup.kind if config.mixup.alpha else "mixup",
    )
    keys = fields_of(OptimizerPlan, config.optimizer)
    keys |= {"given": optimizer, "decay_matrices": isinstance(task.model, Adapter)}
    descent = OptimizerPlan(config.train.steps or 0, **keys)
    momentum = config.model.batch_norm_momentum
    paired = bool(config.ed.weight) and config.ed.anchors == "outputs"
    adaptive, in_turn = sam and config.sam.adaptive, not device or device.platform != "cpu"
    return StepPlan(objective, descent, mesh, parts, sam, adaptive, momentum, in_turn, paired)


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
    )
    return jax.tree.map(np.float32, values)


def init_state(plan: StepPlan, key: jax.Array, inputs: PyTree) -> TrainState:
    """The state before the first step, replicated on every device."""
    task = plan.objective.task
    variables = (
        task.init(key, inputs) if isinstance(task.model, Adapter) else _init(task, key, inputs)
    )
    return _with_optimizer(plan.optimizer, plan.mesh, variables)


_init = jax.jit(lambda task, key, inputs: task.init(key, inputs), static_argnums=0)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _with_optimizer(optimizer: OptimizerPlan, mesh: Mesh, variables: Variables) -> TrainState:
    opt_state = optimizer.build(0.0, 0.0).init(variables["params"])
    state = TrainState(jnp.zeros((), jnp.int32), variables, opt_state)
    state = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state)  # No weak types.
    return jax.lax.with_sharding_constraint(state, sharding.replicated(mesh))


@functools.partial(jax.jit, static_argnames="plan", donate_argnames="state")
def train_step(
    plan: StepPlan,
    state: TrainState,
    batch: Batch,
    hyperparameters: Hyperparameters,
    key: jax.Array,
) -> tuple[TrainState, Metrics]:
    """Updates the state on one batch. `key` is the run's; the step is folded into it."""
    objective, params = plan.objective, state.variables["params"]
    draw_key, mixup_key, dropout_key = jax.random.split(jax.random.fold_in(key, state.step), 3)
    examples, draws = _objective.draw(objective, batch["inputs"], batch["labels"], draw_key)
    paired = objective.mixup or plan.paired
    parts = (
        split_microbatches(examples, plan.microbatches, plan.mesh, unit=2 if paired else 1),
        split_microbatches(draws, plan.microbatches, plan.mesh),
        jax.random.split(dropout_key, plan.microbatches),
    )

    def value_and_grad(params: PyTree) -> tuple[Any, PyTree]:
        variables = {**state.variables, "params": params}
        rest = hyperparameters, state.step, mixup_key, plan.in_turn
        return mean_over(lambda x: _objective.value_and_grad(objective, variables, x, *rest), parts)

    rho = hyperparameters.sam_rho if plan.sam else 0
    sam = sam_gradient(value_and_grad, rho, adaptive=plan.adaptive_sam)
    (_, (metrics, statistics)), grads = sam(params)

    rate = hyperparameters.learning_rate
    optimizer = plan.optimizer.build(rate, hyperparameters.weight_decay)
    updates, opt_state = optimizer.update(grads, state.opt_state, params)
    params, stored = optax.apply_updates(params, updates), state.variables["batch_stats"]
    stored = objective.task._adapter.update_statistics(stored, statistics, plan.batch_norm_momentum)
    ed = dict(objective.penalties).get("ed_penalty")
    metrics["ed_weight"] = jnp.asarray(ed.weight(hyperparameters, state.step) if ed else 0.0)
    metrics |= {"grad_norm": optax.tree.norm(grads), "param_norm": optax.tree.norm(params)}
    if plan.optimizer.given is None:
        metrics["learning_rate"] = plan.optimizer.learning_rate(rate)(state.step)
    variables = {**state.variables, "params": params, "batch_stats": stored}
    result = TrainState(state.step + 1, variables, opt_state), metrics
    return jax.lax.with_sharding_constraint(result, sharding.replicated(plan.mesh))


def step_flops(plan: StepPlan, batch: Batch, hyperparameters: Hyperparameters) -> float:
    """Those of an average step, for the shapes of a batch."""
    # XLA counts a loop's body once, and one device's share only.
    mesh, objective = sharding.data_mesh([_counting_device()]), plan.objective
    task = objective.task._with_attention("xla")  # It cannot see into cuDNN.
    variables = task._shapes(batch["inputs"])
    state = _with_optimizer.eval_shape(plan.optimizer, mesh, variables)
    costs = {name: penalty.cost(plan.optimizer.steps) for name, penalty in objective.penalties}

    def flops(without: str = "") -> float:
        penalties = tuple((name, cost[0]) for name, cost in costs.items() if name != without)
        terms = dataclasses.replace(objective, task=task, penalties=penalties)
        own = dataclasses.replace(plan, objective=terms, microbatches=1, mesh=mesh)
        return count_flops(train_step.lower(own, state, batch, hyperparameters, jax.random.key(0)))

    full = flops()
    return full - sum((1 - s) * (full - flops(name)) for name, (_, s) in costs.items() if s < 1)
