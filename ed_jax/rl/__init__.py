"""PPO with ED on the actor. The games need the `rl` extra.

The penalty is the unanchored ED of the action probabilities, between a minibatch's observations.
The reported ED is measured on 1,024 observations of random play. Training, validation and test
levels have seeds from 0, 2²⁹ and 2³⁰. Evaluation samples actions, and plays every episode out.

A time limit bootstraps from the last value, where the Procgen baselines treat it as an end. The
step in which envpool resets a game is left out. Episodes restart on resuming. PPO runs on one
host, and each device holds the whole rollout, of up to 8 GiB.
"""

from ed_jax.config.load import ppo_config as default_config
from ed_jax.rl.losses import gae, policy_loss, value_loss
from ed_jax.rl.train import train_and_evaluate
from ed_jax.rl.trained import TrainedPolicy, load_policy

__all__ = [
    "TrainedPolicy",
    "default_config",
    "gae",
    "load_policy",
    "policy_loss",
    "train_and_evaluate",
    "value_loss",
]
