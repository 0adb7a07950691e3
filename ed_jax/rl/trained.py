"""Opens a PPO run's policy."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from ed_jax import storage
from ed_jax.config.load import Config, completed, flatten, override, schema_of
from ed_jax.config.ppo import PPOSettings
from ed_jax.core.errors import InputError
from ed_jax.rl import envs, losses, policy
from ed_jax.runs import checkpoints
from ed_jax.runs.folder import read_record


@dataclasses.dataclass(frozen=True, eq=False)
class TrainedPolicy:
    """A policy in float32. `apply(params, preprocess(observations))` gives the actions' logits."""

    config: Config = dataclasses.field(repr=False)
    step: int
    game: envs.Game
    model: nn.Module
    params: Any = dataclasses.field(repr=False)
    reward_statistics: losses.RewardStatistics

    preprocess = staticmethod(policy.preprocess)

    @property
    def apply(self) -> policy.Actor:
        """The function `apply(params, points)`, which gives the logits of the actions."""
        return policy.Actor(self.model)


def load_policy(workdir: storage.PathLike, step: int | None = None) -> TrainedPolicy:
    """Loads a policy from a run's checkpoint, by default the last. It does not need envpool."""
    folder = storage.as_path(workdir)
    record = read_record(folder)
    if schema_of(record["config"]) is not PPOSettings:
        raise InputError(f"{folder} holds a classifier; open it with training.load_run.")
    step = checkpoints.choose_step(folder, step)
    config = override(completed(record["config"]), {"model.dtype": "float32"})
    game = _stored_game(record["dataset"])
    model = policy.build_model(config.model, game.num_actions)

    example = jnp.zeros((1, *game.observation_shape))
    shapes = {
        "params": jax.eval_shape(model.init, jax.random.key(0), example)["params"],
        "reward_statistics": {name: jnp.zeros(()) for name in losses.RewardStatistics._fields},
    }
    variables = checkpoints.read_variables(folder, step, checkpoints.placed(shapes))
    reward_statistics = losses.RewardStatistics(**variables["reward_statistics"])
    return TrainedPolicy(config, step, game, model, variables["params"], reward_statistics)


def _stored_game(dataset: dict[str, Any]) -> envs.Game:
    """Rebuilds the game from the `dataset` entry of a run's record."""
    fields = {field.name for field in dataclasses.fields(envs.Game)}
    return envs.Game(**{name: value for name, value in flatten(dataset).items() if name in fields})
