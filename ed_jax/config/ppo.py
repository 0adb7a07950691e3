"""Every config key of PPO. The defaults are the usual ones for Procgen's easy mode."""

from collections.abc import Mapping
from typing import Any

from ed_jax.config import keys
from ed_jax.config.keys import Section, key


class Env(Section):
    """The game."""

    name: str = key("starpilot", "A Procgen game, or an envpool task with discrete actions.")
    mode: str = key("easy", "Procgen's difficulty.")
    num_levels: int = key(200, "Training levels; 0 is the most.", most=2**29)
    num_envs: int = key(64, "Games played side by side.", least=1, most=4096)


class Model(Section):
    """The network."""

    name: str = key("impala", "The network.", choices=("impala", "mlp"))
    channels: tuple[int, ...] = key((16, 32, 32), "IMPALA's stages.", least=1)
    blocks: int = key(2, "The residual blocks in each.", most=1000)
    width: int = key(256, "The hidden layer's units.", least=1)
    patch_size: int = key(1, "Fold patches into channels first, which is much cheaper.", least=1)
    dtype: str = key("float32", "To compute in.", choices=keys.DTYPES)


class Train(Section):
    """The run's length and its batches."""

    steps: int = key(1526, "Rollouts.", least=1, most=keys.INT32)
    batch_size: int | None = key(None, "If set, it decides `ppo.minibatches`.", least=1)
    microbatches: int = key(1, "Accumulate the gradient over this many parts.", least=1)


class PPO(Section):
    """The algorithm."""

    rollout_length: int = key(256, "Steps of each game in a rollout.", least=1)
    epochs: int = key(3, "Passes over a rollout.", least=1)
    minibatches: int = key(8, "Updates in each.", least=1)
    gamma: float = key(0.999, "The discount.", most=1)
    gae_lambda: float = key(0.95, "GAE's λ.", most=1)
    clip: float = key(0.2, "For the probability ratio and for the value.", positive=True)
    entropy_weight: float = key(0.01, "In the loss.")
    value_weight: float = key(0.5, "In the loss.")
    normalize_rewards: bool = key(True, "Divide rewards by the deviation of their discounted sum.")


class Optimizer(Section):
    """The update."""

    learning_rate: float = key(5e-4, "Adam's.", positive=True)
    weight_decay: float = key(0.0, "On kernels only.")
    schedule: str = key("constant", "Of the rate.", choices=keys.SCHEDULES)
    clip_norm: float = key(0.5, "Clip the gradient's global norm; 0 is off.")
    epsilon: float = key(1e-5, "Adam's.", positive=True)


class Eval(Section):
    """Scoring during the run."""

    operational = True
    every: int = key(50, "Rollouts between evaluations.")
    episodes: int = key(200, "For each set of levels.", least=2)


class Log(keys.Log):
    """The log."""

    every: int = key(1, "Rollouts between rows of the log.", least=1)


class Checkpoint(keys.Checkpoint):
    """Saving."""

    every: int = key(50, "Rollouts between checkpoints; 0 is at the end only.")


class PPOSettings(keys.Common):
    """A PPO run."""

    env: Env = Env()
    model: Model = Model()
    train: Train = Train()
    ppo: PPO = PPO()
    optimizer: Optimizer = Optimizer()
    ed: keys.EDPenalty = keys.EDPenalty()
    measure: keys.MeasureED = keys.MeasureED()
    eval: Eval = Eval()
    log: Log = Log()
    checkpoint: Checkpoint = Checkpoint()

    @staticmethod
    def without_effect(values: Mapping[str, Any]) -> dict[str, Any]:
        """As for `Settings`. The fingerprint names the game, however it was spelt."""
        return {"train.microbatches": 1, "env.name": "", "env.mode": ""}
