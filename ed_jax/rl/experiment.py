"""Checks a PPO config, and reads it into the plain objects that training works with."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.sharding import Mesh
from ml_collections import ConfigDict

from ed_jax import models
from ed_jax.core.config import EDConfig
from ed_jax.core.errors import InputError, check_choice, check_integer
from ed_jax.rl import envs, update
from ed_jax.training import checks, sharding
from ed_jax.training.config import fields_of, flatten, override
from ed_jax.training.defaults import is_ppo, ppo_config
from ed_jax.training.objective import Strengths
from ed_jax.training.optimizer import OptimizerPlan

MAX_ROLLOUT_BYTES = 2**33


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A PPO run, ready to start. Its steps are rollouts."""

    settings: dict[str, Any]
    game: envs.Game
    plan: update.UpdatePlan
    strengths: Strengths
    seed: int
    steps: int
    num_envs: int
    rollout_length: int
    measure: EDConfig | None
    measure_chunk_size: int
    episodes: int
    eval_every: int
    log_every: int
    tensorboard: bool
    checkpoint_every: int
    checkpoint_keep: int
    main_score = "return"

    @property
    def example(self) -> np.ndarray:
        return np.zeros((1, *self.game.observation_shape), self.game.observation_dtype)

    @property
    def fingerprint(self) -> dict[str, str]:
        return {"game": self.game.task}

    @property
    def mesh(self) -> Mesh:
        return self.plan.mesh

    @property
    def metrics(self) -> list[str]:
        returns = [f"{split}_return" for split in ("train", "validation", "test")]
        return returns + (["ed"] if self.measure else [])

    @property
    def reporting(self) -> dict[str, Any]:
        """The entries of `results.json` that say how its figures were made."""
        method = {"ed_settings": dataclasses.asdict(self.measure)} if self.measure else {}
        return {"episodes": self.episodes, **method}

    def describe_data(self) -> dict[str, Any]:
        return dataclasses.asdict(self.game)

    def save_extras(self, folder: epath.Path) -> None:
        """A policy needs nothing but its config and its checkpoints."""


def build_experiment(config: ConfigDict, *, mesh: Mesh | None = None) -> Experiment:
    """Checks a config and finds its game. Writes nothing."""
    if not is_ppo(config):
        raise InputError("That config trains a classifier; use training.train_and_evaluate.")
    if jax.process_count() > 1:
        raise InputError("PPO runs on one host's devices; start one process, with --single_host.")
    config = override(ppo_config(), flatten(config))
    mesh = mesh or sharding.data_mesh()
    check_config(config, mesh.size)
    game = envs.find_game(config.env.name, config.env.mode, config.env.num_levels)
    size = config.env.num_envs * config.ppo.rollout_length
    if size * np.zeros(game.observation_shape, game.observation_dtype).nbytes > MAX_ROLLOUT_BYTES:
        raise InputError("A rollout may hold 8 GiB; lower env.num_envs or ppo.rollout_length.")
    updates = config.ppo.epochs * config.ppo.minibatches
    optimizer = OptimizerPlan(
        config.train.steps * updates, **fields_of(OptimizerPlan, config.optimizer)
    )
    plan = update.UpdatePlan(
        model=build_model(config.model, game.num_actions, in_loop=True),
        optimizer=optimizer,
        mesh=mesh,
        microbatches=config.train.microbatches,
        ed=checks.method_config(config, "ed") if config.ed.weight else None,
        ramp_steps=round(config.ed.ramp_fraction * config.train.steps),
        **fields_of(update.UpdatePlan, config.ppo),
    )
    strengths = Strengths(
        config.optimizer.learning_rate, config.optimizer.weight_decay, ed_weight=config.ed.weight
    )
    experiment = Experiment(
        settings=flatten(config),
        game=game,
        plan=plan,
        strengths=jax.tree.map(np.float32, strengths),
        seed=config.seed,
        steps=config.train.steps,
        num_envs=config.env.num_envs,
        rollout_length=config.ppo.rollout_length,
        measure=checks.method_config(config, "measure") if config.measure.num_paths else None,
        measure_chunk_size=config.measure.chunk_size,
        episodes=config.eval.episodes,
        eval_every=config.eval.every,
        log_every=config.log.every,
        tensorboard=config.log.tensorboard,
        checkpoint_every=config.checkpoint.every,
        checkpoint_keep=config.checkpoint.keep,
    )
    # Tracing finds a model that does not fit the game.
    jax.eval_shape(lambda: update.init_state(plan, jax.random.key(0), experiment.example))
    return experiment


def build_model(settings: ConfigDict, num_actions: int, in_loop: bool = False) -> nn.Module:
    dtype = jnp.dtype(settings.dtype)
    if settings.name == "mlp":
        return models.ActorCriticMLP(num_actions, settings.width, dtype)
    sizes = {name: settings[name] for name in ("channels", "blocks", "width", "patch_size")}
    return models.Impala(num_actions, dtype=dtype, in_loop=in_loop, **sizes)


def check_config(config: ConfigDict, num_devices: int) -> None:
    """Refuses impossible settings, and resolves `ppo.minibatches` from `train.batch_size`."""
    checks.check_values({k: v for k, v in flatten(config).items() if k != "model.name"})
    check_choice("model.name", config.model.name, ("impala", "mlp"))
    check_integer("train.steps", config.train.steps, 1)
    check_integer("eval.episodes", config.eval.episodes, 2)
    for channels in config.model.channels or (0,):
        check_integer("Each of model.channels", channels, 1)
    if config.env.num_levels > envs.MAX_LEVELS:
        raise InputError(f"env.num_levels can be at most {envs.MAX_LEVELS}; 0 means that many.")
    if config.measure.num_paths == 1:
        raise InputError("measure.num_paths must be 0, or at least 2.")
    size = config.env.num_envs * config.ppo.rollout_length
    key = "train.batch_size" if config.train.batch_size else "ppo.minibatches"
    if size % config[key]:
        raise InputError(
            f"{key}={config[key]} must divide env.num_envs × ppo.rollout_length = {size}."
        )
    if config.train.batch_size:
        config.ppo.minibatches, config.train.batch_size = size // config.train.batch_size, None
    parts = num_devices * config.train.microbatches
    unit = parts * (2 if config.ed.weight else 1)
    if size // config.ppo.minibatches % unit:
        raise InputError(
            f"A minibatch has {size // config.ppo.minibatches} steps, which must be a multiple of "
            f"{unit} (devices × train.microbatches, and × 2 with ED); change env.num_envs."
        )
    if config.ed.weight and (config.ed.num_paths or 0) % parts:
        raise InputError(f"ed.num_paths must be a multiple of devices × microbatches = {parts}.")
