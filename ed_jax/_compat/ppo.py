"""PPO's released `Experiment`, and the functions that told its configs apart."""

import dataclasses
from collections.abc import Container
from typing import Any

from etils import epath
from jax.sharding import Mesh

from ed_jax._compat import experiment as _supervised
from ed_jax.config._overrides import defaults_of, resolve, schema_of
from ed_jax.config._ppo import PPOSettings
from ed_jax.rl._building import checked
from ed_jax.rl._trainer import PPOTrainer

run_experiment, step_flops = _supervised.run_experiment, _supervised.step_flops
_from_trainer = _supervised._from_trainer
_KEYS = _supervised._SHARED_KEYS | {
    "steps": "train.steps",
    "num_envs": "env.num_envs",
    "rollout_length": "ppo.rollout_length",
    "episodes": "eval.episodes",
}


def is_ppo(config: Container[str]) -> bool:
    """Whether a config, nested or under dotted keys, is of a PPO run."""
    return schema_of(config) is PPOSettings


def defaults_for(config: Container[str]) -> Any:
    """A new config of the same kind."""
    return defaults_of(schema_of(config))


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A PPO run, ready to start."""

    settings: dict[str, Any]
    game: Any
    plan: Any
    strengths: Any
    seed: int
    steps: int
    num_envs: int
    rollout_length: int
    measure: Any
    measure_chunk_size: int
    episodes: int
    eval_every: int
    log_every: int
    tensorboard: bool
    checkpoint_every: int
    checkpoint_keep: int
    main_score = "return"

    example, fingerprint = _from_trainer("example"), _from_trainer("fingerprint")
    metrics, reporting = _from_trainer("metrics"), _from_trainer("reporting")
    mesh = property(lambda self: self.plan.mesh)

    def describe_data(self) -> dict[str, Any]:
        """As for a `Trainer`."""
        return dataclasses.asdict(self.game)

    def save_extras(self, folder: epath.Path) -> None:
        """A policy has none."""

    def _current(self) -> PPOTrainer:
        values = {key: getattr(self, name) for name, key in _KEYS.items()}
        config = resolve(self.settings | values | _supervised._measure_keys(self.measure))
        trainer = PPOTrainer(config, self.game, self.mesh)
        trainer.plan = self.plan
        trainer.hyperparameters = self.strengths
        trainer.settings = self.settings
        return trainer


def build_experiment(config: Any, *, mesh: Mesh | None = None) -> Experiment:
    """Checks a config and finds its game. Writes nothing."""
    built = PPOTrainer.build(config, mesh=mesh)
    fields: Any = {name: built.settings[key] for name, key in _KEYS.items()} | {
        "measure": built.measure
    }
    return Experiment(built.settings, built.game, built.plan, built.hyperparameters, **fields)


def check_config(config: Any, num_devices: int) -> None:
    """Refuses impossible settings, and resolves `ppo.minibatches` from `train.batch_size`."""
    config.ppo.minibatches = checked(resolve(config), num_devices).ppo.minibatches
    config.train.batch_size = None
