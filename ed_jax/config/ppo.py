"""Every config key of PPO. The defaults are the usual ones for Procgen's easy mode."""

from collections.abc import Mapping
from typing import Any

from ed_jax.config import keys
from ed_jax.config.method_keys import EDPenalty, MeasureED
from ed_jax.config.schema import Section, key


class Env(Section):
    """The game."""

    name: str = key(
        "starpilot", "The name of a Procgen game, or of an envpool task with discrete actions."
    )
    mode: str = key("easy", "The difficulty of a Procgen game.")
    num_levels: int = key(
        200, "The number of levels to train on. With 0, all available levels are used.", most=2**29
    )
    num_envs: int = key(64, "The number of games that are played side by side.", least=1, most=4096)


class Model(Section):
    """The network."""

    name: str = key("impala", "The architecture of the network.", choices=("impala", "mlp"))
    channels: tuple[int, ...] = key(
        (16, 32, 32), "The number of channels in each stage of IMPALA.", least=1
    )
    blocks: int = key(2, "The number of residual blocks in each stage of IMPALA.", most=1000)
    width: int = key(256, "The number of units in the hidden layer.", least=1)
    patch_size: int = key(
        1,
        "The block size of a space-to-depth step, which moves pixels into channels before the "
        "first layer. Above 1, that makes the network much cheaper.",
        least=1,
    )
    dtype: str = key("float32", "The type in which the network computes.", choices=keys.DTYPES)


class Train(Section):
    """The run's length and its batches."""

    steps: int = key(1526, "The run's length in rollouts.", least=1, most=keys.INT32)
    batch_size: int | None = key(
        None,
        "The number of observations in a minibatch. If it is set, it decides `ppo.minibatches`.",
        least=1,
    )
    microbatches: int = key(
        1, "The gradient is accumulated over this many parts of a minibatch.", least=1
    )


class PPO(Section):
    """The algorithm."""

    rollout_length: int = key(
        256, "The number of steps that each game takes in a rollout.", least=1
    )
    epochs: int = key(3, "The number of passes over each rollout.", least=1)
    minibatches: int = key(8, "The number of updates in each pass over a rollout.", least=1)
    gamma: float = key(0.999, "The discount factor of the rewards.", most=1)
    gae_lambda: float = key(0.95, "The λ of generalised advantage estimation.", most=1)
    clip: float = key(
        0.2,
        "The range to which the probability ratio and the value's change are clipped.",
        positive=True,
    )
    entropy_weight: float = key(0.01, "The weight of the policy's entropy in the loss.")
    value_weight: float = key(0.5, "The weight of the value's error in the loss.")
    normalize_rewards: bool = key(
        True, "Whether rewards are divided by the standard deviation of their discounted sum."
    )


class Optimizer(Section):
    """The update."""

    learning_rate: float = key(5e-4, "The learning rate of Adam.", positive=True)
    weight_decay: float = key(0.0, "The weight decay, which applies to kernels only.")
    schedule: str = key("constant", "The schedule of the learning rate.", choices=keys.SCHEDULES)
    clip_norm: float = key(0.5, "The gradient's global norm is clipped to this. 0 is off.")
    epsilon: float = key(1e-5, "The ε in the denominator of Adam's update.", positive=True)


class Eval(Section):
    """Scoring during the run."""

    operational = True
    every: int = key(50, "The number of rollouts between evaluations.")
    episodes: int = key(
        200, "The number of episodes that an evaluation plays on each set of levels.", least=2
    )


class Log(keys.Log):
    """The log."""

    every: int = key(1, "The number of rollouts between rows of the log.", least=1)


class Checkpoint(keys.Checkpoint):
    """Saving."""

    every: int = key(
        50, "The number of rollouts between checkpoints. With 0 there is one, at the end."
    )


class PPOSettings(keys.Common):
    """A PPO run."""

    env: Env = Env()
    model: Model = Model()
    train: Train = Train()
    ppo: PPO = PPO()
    optimizer: Optimizer = Optimizer()
    ed: EDPenalty = EDPenalty()
    measure: MeasureED = MeasureED()
    eval: Eval = Eval()
    log: Log = Log()
    checkpoint: Checkpoint = Checkpoint()

    @staticmethod
    def without_effect(values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns standard values for the dotted keys that are no part of a run's identity.

        Microbatches give the same update, and the fingerprint names the game, however it was spelt.
        """
        return {"train.microbatches": 1, "env.name": "", "env.mode": ""}
