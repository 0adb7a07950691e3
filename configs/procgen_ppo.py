"""PPO with IMPALA on 200 easy levels of a Procgen game, with ED on the actor.

    python -m experiments.train --config=configs/procgen_ppo.py --config.env.name=dodgeball

25 million steps, for a GPU of 16 GB or more. It has not been run at this size, and λ is not
tuned. docs/rl.md has the install, and a size for a CPU.
"""

from ed_jax import rl
from ed_jax.config import Config


def get_config() -> Config:
    config = rl.default_config()
    config.ed.weight = 0.03
    return config
