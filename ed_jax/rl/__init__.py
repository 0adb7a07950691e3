"""PPO with ED on the actor. The games need the `rl` extra. See docs/paper.md."""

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
