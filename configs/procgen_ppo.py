"""PPO with IMPALA on 200 easy levels of a Procgen game, with ED on the actor.

    ed-jax train --config=procgen_ppo --config.env.name=dodgeball

25 million steps, for a GPU of 16 GB or more. See docs/paper.md.
ED has the paper's efficiency preset (r = 4, K = 3), and λ is untuned.
"""

from ed_jax import rl
from ed_jax.config import Config


def get_config() -> Config:
    config = rl.default_config()
    config.ed.weight = 0.03
    return config
