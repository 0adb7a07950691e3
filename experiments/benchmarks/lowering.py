"""Traces a config's training step for a mesh, from shapes alone, so that it can be compiled."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from ed_jax import models
from ed_jax.config.checks import check_config, check_divisible
from ed_jax.config.keys import Settings
from ed_jax.config.load import override
from ed_jax.config.ppo import PPOSettings
from ed_jax.rl import envs, train, update
from ed_jax.rl.train import PPORun
from ed_jax.tasks.build import build_task
from ed_jax.tasks.problem import Problems
from ed_jax.tasks.task import Task
from ed_jax.training import sharding, step

# The paper's pretrained models have our classes' default sizes, so their shapes need no download.
_ARCHITECTURES = {
    "openai/clip-vit-base-patch32": models.ClipClassifier(0),
    "openai/clip-vit-base-patch16": models.ClipClassifier(0, patch_size=16),
    "google-bert/bert-base-uncased": models.Bert(0),
}


class LoweredStep(NamedTuple):
    lowered: jax.stages.Lowered
    flops: float  # Over all devices.
    attention: str = ""  # The kind that was lowered, if the model has attention.


def check_batch_splits(config: Settings | PPOSettings, num_devices: int) -> None:
    """Requires that the batch splits over the devices and the microbatches."""
    if isinstance(config, PPOSettings):
        train.checked(config, num_devices)
    else:
        check_divisible(config, num_devices)


def lower(config: Settings | PPOSettings, mesh: Mesh) -> LoweredStep:
    """Lowers a training step. For PPO, the step is the whole update on a rollout."""
    if isinstance(config, PPOSettings):
        return _lower_ppo(train.checked(config, mesh.size), mesh)
    return _lower_supervised(config, mesh)


def _lower_supervised(config: Settings, mesh: Mesh) -> LoweredStep:
    config, task, example = _task_and_example(config)
    check_divisible(config, mesh.size)
    plan = step.build_plan(config, task, mesh)
    hyperparameters = step.build_hyperparameters(config)
    size = config.train.batch_size
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype), example)
    state = step.state_shapes(plan, batch["inputs"])

    replicated = sharding.replicated(mesh)
    lowered = step.train_step.lower(
        plan,
        _shapes_on(state, replicated),
        _shapes_on(batch, sharding.by_row(mesh)),
        _shapes_on(hyperparameters, replicated),
        _shapes_on(jax.random.key(0), replicated),
    )
    attention = getattr(plan.task.model, "attention", "")
    return LoweredStep(lowered, step.step_flops(plan, **batch), attention)


def _task_and_example(config: Settings) -> tuple[Settings, Task, dict[str, Any]]:
    """Returns the resolved settings, their task and one example. Only data with a path is read."""
    architecture = _ARCHITECTURES.get(config.model.pretrained)
    if architecture and not config.data.path and config.task == "classification":
        return _task_without_weights(config, architecture)
    if not config.data.path and config.data.name not in ("digits", "modular_division"):
        config = override(config, {"data.name": "synthetic", "data.extra_tests": ""})
    problems = Problems()
    config, problem = problems.build(*problems.resolve(config))
    label = jnp.asarray(problem.dataset.splits["train"][0][1])
    return config, problem.task, {"inputs": problem.example[0], "labels": label}


def _task_without_weights(
    config: Settings, architecture: Any
) -> tuple[Settings, Task, dict[str, Any]]:
    """Builds the task of a pretrained classifier from its architecture, with a blank example."""
    config = override(config, {"train.steps": config.train.steps or 100_000})
    check_config(config)
    num_classes = config.data.num_classes or 2
    model = architecture.clone(
        num_classes=num_classes,
        dropout=config.model.dropout,
        remat=config.model.remat,
        dtype=jnp.dtype(config.model.dtype),
    )
    task = build_task(config, num_classes, model=model)
    inputs: np.ndarray
    if isinstance(architecture, models.Bert):
        inputs = np.zeros((3, config.data.max_length), np.int32)
    else:
        inputs = np.zeros((224, 224, 3), np.uint8)
    return config, task, {"inputs": inputs, "labels": np.int32(0)}


def _lower_ppo(config: PPOSettings, mesh: Mesh) -> LoweredStep:
    env = config.env
    if config.model.name == "impala" and "-v" not in env.name:  # Procgen's games are all alike.
        game = envs.Game(env.name, env.num_levels, (64, 64, 3), "uint8", 15)
    else:
        game = envs.find_game(env.name, env.mode, env.num_levels)
    run = PPORun(config, game, mesh)

    shape = (config.ppo.rollout_length, env.num_envs)
    floats = jax.ShapeDtypeStruct(shape, jnp.float32)
    booleans = jax.ShapeDtypeStruct(shape, jnp.bool_)
    rollout = update.Rollout(
        observations=jax.ShapeDtypeStruct(shape + game.observation_shape, game.observation_dtype),
        actions=jax.ShapeDtypeStruct(shape, jnp.int32),
        log_probabilities=floats,
        values=np.zeros((config.ppo.rollout_length + 1, env.num_envs), np.float32),
        rewards=floats,
        terminated=booleans,
        truncated=booleans,
        valid=booleans,
    )
    state = jax.eval_shape(run.first_state)
    reward_sums = np.zeros(env.num_envs, np.float32)
    arguments = (state, rollout, reward_sums, run.numbers, jax.random.key(0))
    lowered = update.update.lower(run.plan, *_shapes_on(arguments, sharding.replicated(mesh)))
    flops = run.report.step_flops() * config.ppo.epochs * config.ppo.minibatches
    return LoweredStep(lowered, flops)


def _shapes_on(tree: Any, placement: NamedSharding) -> Any:
    """Replaces each array by its shape and dtype, with this sharding."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placement), tree)
