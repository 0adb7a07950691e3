"""One optimiser step: jitted, donated, and the same on any number of devices."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from ed_jax.core.paths import PyTree
from ed_jax.core.schedule import ramp_schedule
from ed_jax.data.loading import Batch
from ed_jax.regularizers import sam_gradient
from ed_jax.training import objective, sharding
from ed_jax.training.microbatches import deal, mean_over
from ed_jax.training.objective import Metrics, Objective, Strengths
from ed_jax.training.optimizer import OptimizerPlan
from ed_jax.training.task import Task, Variables
from ed_jax.training.timetable import Timetable


class TrainState(NamedTuple):
    step: jax.Array
    variables: Variables
    opt_state: optax.OptState


@dataclasses.dataclass(frozen=True)
class StepPlan:
    """All that shapes the compiled step."""

    objective: Objective
    optimizer: OptimizerPlan
    mesh: Mesh
    microbatches: int = 1
    ramp_steps: int = 0
    sam: bool = False
    adaptive_sam: bool = False
    batch_norm_momentum: float = 0.9
    timetable: Timetable | None = None  # Of the ED penalty; None is every step.


def init_state(plan: StepPlan, key: jax.Array, inputs: PyTree) -> TrainState:
    """The state before the first step, replicated on every device."""
    return _init_state(plan.objective.task, plan.optimizer, plan.mesh, key, inputs)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _init_state(
    task: Task, optimizer: OptimizerPlan, mesh: Mesh, key: jax.Array, inputs: PyTree
) -> TrainState:
    variables = task.init(key, inputs)
    opt_state = optimizer.build(0.0, 0.0).init(variables["params"])
    state = TrainState(jnp.zeros((), jnp.int32), variables, opt_state)
    return jax.lax.with_sharding_constraint(state, sharding.replicated(mesh))


@functools.partial(jax.jit, static_argnames="plan", donate_argnames="state")
def train_step(
    plan: StepPlan, state: TrainState, batch: Batch, strengths: Strengths, key: jax.Array
) -> tuple[TrainState, Metrics]:
    """Updates the state on one batch. `key` is the run's; the step is folded into it."""
    draw_key, mixup_key, dropout_key = jax.random.split(jax.random.fold_in(key, state.step), 3)
    examples, paths = objective.draw(plan.objective, batch["inputs"], batch["labels"], draw_key)
    timetable = plan.timetable or Timetable(0, plan.optimizer.steps)
    ed_weight = ramp_schedule(strengths.ed_weight, plan.ramp_steps)(state.step - timetable.start)
    strengths = strengths._replace(ed_weight=ed_weight * timetable.every)
    parts = (
        deal(examples, plan.microbatches, plan.mesh, unit=2 if plan.objective.mixup else 1),
        deal(paths, plan.microbatches, plan.mesh),
        jax.random.split(dropout_key, plan.microbatches),
    )

    params = state.variables["params"]

    def gradient(with_paths: bool) -> tuple[Metrics, PyTree, PyTree]:
        def loss(params: PyTree, part: tuple[Any, ...]) -> tuple[jax.Array, Any]:
            examples, paths, dropout_key = part
            variables = {**state.variables, "params": params}
            return objective.loss(
                plan.objective, variables, examples, paths if with_paths else None, strengths,
                mixup_key, dropout_key,
            )  # fmt: skip

        def value_and_grad(params: PyTree) -> tuple[Any, PyTree]:
            of_part = functools.partial(jax.value_and_grad(loss, has_aux=True), params)
            return mean_over(of_part, parts)

        rho = strengths.sam_rho if plan.sam else 0
        sam = sam_gradient(value_and_grad, rho, adaptive=plan.adaptive_sam)
        (_, (metrics, statistics)), grads = sam(params)
        return metrics, statistics, grads

    if plan.timetable is None:
        metrics, statistics, grads = gradient(True)
    else:
        metrics, statistics, grads = jax.lax.cond(
            timetable.includes(state.step), lambda: gradient(True), lambda: gradient(False)
        )
        metrics["ed_penalty"] *= timetable.every  # The logged mean includes the zeros between.
        ed_weight *= state.step < timetable.stop

    optimizer = plan.optimizer.build(strengths.learning_rate, strengths.weight_decay)
    updates, opt_state = optimizer.update(grads, state.opt_state, params)
    variables = {
        "params": optax.apply_updates(params, updates),
        "batch_stats": optax.incremental_update(
            statistics, state.variables["batch_stats"], 1 - plan.batch_norm_momentum
        ),
    }
    metrics |= {
        "ed_weight": ed_weight,
        "learning_rate": plan.optimizer.learning_rate(strengths.learning_rate)(state.step),
        "grad_norm": optax.tree.norm(grads),
        "param_norm": optax.tree.norm(variables["params"]),
    }
    result = TrainState(state.step + 1, variables, opt_state), metrics
    return jax.lax.with_sharding_constraint(result, sharding.replicated(plan.mesh))
