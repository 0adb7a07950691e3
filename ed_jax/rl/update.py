"""PPO's whole update on one rollout: jitted, and the same on any number of devices."""

import dataclasses
import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from ed_jax.core.config import EDConfig
from ed_jax.core.numerics import PyTree
from ed_jax.core.paths import Paths
from ed_jax.core.penalty import paths_ed, ramp_schedule, sample_paths
from ed_jax.rl import losses, policy
from ed_jax.runs.checkpoints import TrainState
from ed_jax.runs.log import Metrics
from ed_jax.training import sharding
from ed_jax.training.optimizer import OptimizerPlan
from ed_jax.training.penalties import Hyperparameters


@dataclasses.dataclass(frozen=True)
class UpdatePlan:
    """The choices that shape the compiled update. Most are the config's `ppo.*` keys.

    The optimiser counts its steps in minibatches, while ED's `ramp_steps` are rollouts.
    """

    model: nn.Module
    optimizer: OptimizerPlan
    mesh: Mesh
    epochs: int
    minibatches: int
    gamma: float
    gae_lambda: float
    clip: float
    entropy_weight: float
    value_weight: float
    normalize_rewards: bool
    microbatches: int = 1
    ed: EDConfig | None = None
    ramp_steps: int = 0


class Rollout(NamedTuple):
    """`T` steps of `N` environments. All arrays start `[T, N]`, but `values` has `T + 1` rows."""

    observations: Any
    actions: Any
    log_probabilities: Any
    values: Any
    rewards: Any
    terminated: Any
    truncated: Any
    valid: Any  # False for the step that only resets an environment.


class Transitions(NamedTuple):
    """What the loss needs, with one row for each step."""

    observations: jax.Array
    actions: jax.Array
    log_probabilities: jax.Array
    values: jax.Array
    advantages: jax.Array
    targets: jax.Array
    weights: jax.Array  # 0 for a reset step.


@functools.partial(jax.jit, static_argnames="plan")
def init_state(plan: UpdatePlan, key: jax.Array, observations: jax.Array) -> TrainState:
    """Returns the state before the first rollout, replicated on every device."""
    params = plan.model.init(key, policy.preprocess(observations))["params"]
    statistics = {name: jnp.zeros(()) for name in losses.RewardStatistics._fields}
    variables = {"params": params, "reward_statistics": statistics}
    opt_state = plan.optimizer.build(0.0, 0.0).init(params)
    state = TrainState(jnp.zeros((), jnp.int32), variables, opt_state)
    return jax.lax.with_sharding_constraint(state, sharding.replicated(plan.mesh))


# The state is not donated, since a stop during the update saves the state from before it.
@functools.partial(jax.jit, static_argnames="plan")
def update(
    plan: UpdatePlan,
    state: TrainState,
    rollout: Rollout,
    reward_sums: jax.Array,
    numbers: Hyperparameters,
    key: jax.Array,
) -> tuple[TrainState, jax.Array, Metrics]:
    """Trains on a rollout. Returns the state, the new `reward_sums [N]` and the mean metrics.

    Every device holds the whole rollout, and computes on its own rows of each minibatch.
    """
    statistics = losses.RewardStatistics(**state.variables["reward_statistics"])
    if plan.normalize_rewards:
        ended = rollout.terminated | rollout.truncated
        rewards, statistics, reward_sums = losses.scale_rewards(
            statistics, reward_sums, rollout.rewards, ended, rollout.valid, plan.gamma
        )
        rollout = rollout._replace(rewards=rewards)
    transitions = _transitions(plan, rollout)
    ed_weight = ramp_schedule(numbers.ed_weight, plan.ramp_steps)(state.step)
    optimizer = plan.optimizer.build(numbers.learning_rate, numbers.weight_decay)

    def minibatch_step(carry: tuple[Any, Any], draw: tuple[Any, Any]) -> tuple[Any, Metrics]:
        params, opt_state = carry
        rows, path_key = draw
        rows = jax.lax.with_sharding_constraint(rows, sharding.by_row(plan.mesh))
        batch = jax.tree.map(lambda x: x[rows], transitions)
        metrics, grads = minibatch_gradient(plan, params, batch, ed_weight, path_key)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        metrics["grad_norm"] = optax.tree.norm(grads)
        return (optax.apply_updates(params, updates), opt_state), metrics

    draws = _draw_minibatches(plan, rollout.rewards.size, jax.random.fold_in(key, state.step))
    start = (state.variables["params"], state.opt_state)
    (params, opt_state), minibatch_metrics = jax.lax.scan(minibatch_step, start, draws)

    metrics = jax.tree.map(jnp.mean, minibatch_metrics)
    earlier_updates = state.step * (plan.epochs * plan.minibatches)
    metrics["ed_weight"] = ed_weight
    metrics["learning_rate"] = plan.optimizer.learning_rate(numbers.learning_rate)(earlier_updates)
    metrics["param_norm"] = optax.tree.norm(params)
    variables = {"params": params, "reward_statistics": statistics._asdict()}
    result = (TrainState(state.step + 1, variables, opt_state), reward_sums, metrics)
    return jax.lax.with_sharding_constraint(result, sharding.replicated(plan.mesh))


def _draw_minibatches(
    plan: UpdatePlan, num_rows: int, key: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Shuffles the rows for each epoch. Returns each minibatch's rows, and its key for paths."""
    order_key, path_key = jax.random.split(key)
    shuffle = functools.partial(jax.random.permutation, x=num_rows)
    orders = jax.vmap(shuffle)(jax.random.split(order_key, plan.epochs))
    num_updates = plan.epochs * plan.minibatches
    return orders.reshape(num_updates, -1), jax.random.split(path_key, num_updates)


def _transitions(plan: UpdatePlan, rollout: Rollout) -> Transitions:
    """Computes the advantages, and merges the axes of time and of environments into one."""
    advantages = losses.gae(
        rollout.rewards,
        rollout.values,
        rollout.terminated,
        rollout.truncated,
        gamma=plan.gamma,
        gae_lambda=plan.gae_lambda,
    )
    values = rollout.values[:-1]
    transitions = Transitions(
        observations=rollout.observations,
        actions=rollout.actions,
        log_probabilities=rollout.log_probabilities,
        values=values,
        advantages=advantages,
        targets=values + advantages,
        weights=rollout.valid.astype(values.dtype),
    )
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), transitions)


def minibatch_gradient(
    plan: UpdatePlan, params: PyTree, batch: Transitions, ed_weight: jax.Array, key: jax.Array
) -> tuple[Metrics, PyTree]:
    """Returns the loss's terms and its gradient, with advantages normalised over valid steps."""
    weights = batch.weights * len(batch.weights) / jnp.maximum(batch.weights.sum(), 1)
    centred = batch.advantages - jnp.mean(weights * batch.advantages)
    advantages = centred / (jnp.sqrt(jnp.mean(weights * centred**2)) + 1e-8)
    batch = batch._replace(advantages=advantages, weights=weights)
    paths = None
    if plan.ed is not None:
        paths = sample_paths(batch.observations, key, config=plan.ed, pairing="adjacent")

    def gradient(microbatch: tuple[Transitions, Paths | None]) -> tuple[Metrics, PyTree]:
        loss_gradient = jax.grad(_loss, argnums=1, has_aux=True)
        grads, metrics = loss_gradient(plan, params, *microbatch, ed_weight)
        return metrics, grads

    microbatches = sharding.split_into_microbatches((batch, paths), plan.microbatches, plan.mesh)
    return sharding.mean_over(gradient, microbatches)


def _loss(
    plan: UpdatePlan, params: PyTree, batch: Transitions, paths: Paths | None, ed_weight: jax.Array
) -> tuple[jax.Array, Metrics]:
    """Returns PPO's loss plus the weighted ED of the actor, and the metrics to log."""
    logits, values = policy.forward(plan.model, params, policy.preprocess(batch.observations))
    log_ratios = policy.log_probabilities(logits, batch.actions) - batch.log_probabilities
    terms = {
        "policy_loss": losses.policy_loss(jnp.exp(log_ratios), batch.advantages, plan.clip),
        "value_loss": losses.value_loss(values, batch.values, batch.targets, plan.clip),
        "entropy": optax.softmax_cross_entropy(logits, jax.nn.softmax(logits)),
        "approximate_kl": jnp.expm1(log_ratios) - log_ratios,
        "clipped_share": jnp.abs(jnp.expm1(log_ratios)) > plan.clip,
    }
    metrics = {name: jnp.mean(batch.weights * term) for name, term in terms.items()}
    total = metrics["policy_loss"] + plan.value_weight * metrics["value_loss"]
    total -= plan.entropy_weight * metrics["entropy"]
    if plan.ed is not None and paths is not None:
        paths = paths._replace(x1=policy.preprocess(paths.x1), x2=policy.preprocess(paths.x2))
        actor = functools.partial(policy.Actor(plan.model), params)
        metrics["ed_penalty"] = paths_ed(actor, paths, config=plan.ed).mean()
        total += ed_weight * metrics["ed_penalty"]
    return total, {"loss": total, **metrics}
