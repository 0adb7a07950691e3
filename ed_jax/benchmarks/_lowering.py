"""A config's real step, lowered from shapes alone."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from ed_jax import models
from ed_jax.config._checks import check_config, check_divisible
from ed_jax.config._overrides import override
from ed_jax.config._ppo import PPOSettings
from ed_jax.config._settings import Settings
from ed_jax.rl import _building, envs, update
from ed_jax.rl._trainer import PPOTrainer
from ed_jax.tasks._problem import Problems
from ed_jax.tasks.building import build_task
from ed_jax.tasks.task import Task
from ed_jax.training import _step, sharding

# The paper's pretrained models are our defaults, so their shapes need no download.
_ARCHITECTURES = {
    "openai/clip-vit-base-patch32": models.ClipClassifier(0),
    "openai/clip-vit-base-patch16": models.ClipClassifier(0, patch_size=16),
    "google-bert/bert-base-uncased": models.Bert(0),
}


class Step(NamedTuple):
    """`flops` are over all devices, and `attention` is the kind that was lowered."""

    lowered: jax.stages.Lowered
    flops: float
    attention: str = ""


def check(config: Settings | PPOSettings, devices: int) -> None:
    """Requires that the batch splits over the devices and the microbatches."""
    if isinstance(config, PPOSettings):
        _building.checked(config, devices)
    else:
        check_divisible(config, devices)


def lower(config: Settings | PPOSettings, mesh: Mesh) -> Step:
    """For PPO, the step is the whole update on a rollout."""
    if isinstance(config, PPOSettings):
        return _ppo(_building.checked(config, mesh.size), mesh)
    config, task, rows = _problem(config)
    check_divisible(config, mesh.size)
    plan, numbers = _step.build_plan(config, task, mesh), _step.build_hyperparameters(config)
    size = config.train.batch_size
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype), rows)
    state = _step._with_optimizer.eval_shape(plan.optimizer, mesh, task._shapes(batch["inputs"]))
    state, *rest = _placed((state, numbers, jax.random.key(0)), sharding.replicated(mesh))
    lowered = _step.train_step.lower(plan, state, _placed(batch, sharding.by_row(mesh)), *rest)
    attention = getattr(plan.objective.task.model, "attention", "")
    return Step(lowered, _step.step_flops(plan, batch, numbers), attention)


def _problem(config: Settings) -> tuple[Settings, Task, dict[str, Any]]:
    """The resolved settings, their task, and one example. Data is read only if it has a path."""
    known: Any = _ARCHITECTURES.get(config.model.pretrained)
    if known and not config.data.path and config.task == "classification":
        check_config(config := override(config, {"train.steps": config.train.steps or 100_000}))
        classes, own = config.data.num_classes or 2, config.model
        fields = {"dropout": own.dropout, "remat": own.remat, "dtype": jnp.dtype(own.dtype)}
        task = build_task(config, classes, model=known.clone(num_classes=classes, **fields))
        text = np.zeros((3, config.data.max_length), np.int32)
        inputs = text if isinstance(known, models.Bert) else np.zeros((224, 224, 3), np.uint8)
        return config, task, {"inputs": inputs, "labels": np.int32(0)}
    if not config.data.path and config.data.name not in ("digits", "modular_division"):
        config = override(config, {"data.name": "synthetic", "data.extra_tests": ""})
    problems = Problems()
    config, problem = problems.build(*problems.resolve(config))
    labels = jnp.asarray(problem.dataset.splits["train"][0][1])
    return config, problem.task, {"inputs": problem.example[0], "labels": labels}


def _ppo(config: PPOSettings, mesh: Mesh) -> Step:
    env = config.env
    if config.model.name == "impala" and "-v" not in env.name:  # Procgen's games are all alike.
        game = envs.Game(env.name, env.num_levels, (64, 64, 3), "uint8", 15)
    else:
        game = envs.find_game(env.name, env.mode, env.num_levels)
    trainer, shape = PPOTrainer(config, game, mesh), (config.ppo.rollout_length, env.num_envs)
    numbers, flags = (jax.ShapeDtypeStruct(shape, kind) for kind in (jnp.float32, jnp.bool_))
    rollout = update.Rollout(
        observations=jax.ShapeDtypeStruct(shape + game.observation_shape, game.observation_dtype),
        actions=jax.ShapeDtypeStruct(shape, jnp.int32),
        log_probabilities=numbers,
        values=np.zeros((shape[0] + 1, shape[1]), np.float32),
        rewards=numbers,
        terminated=flags,
        truncated=flags,
        valid=flags,
    )
    state, sums = jax.eval_shape(trainer.first_state), np.zeros(env.num_envs, np.float32)
    arguments = state, rollout, sums, trainer.hyperparameters, jax.random.key(0)
    lowered = update.update.lower(trainer.plan, *_placed(arguments, sharding.replicated(mesh)))
    return Step(lowered, trainer.step_flops() * config.ppo.epochs * config.ppo.minibatches)


def _placed(tree: Any, where: NamedSharding) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), tree)
