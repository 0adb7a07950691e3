"""PPO with a small IMPALA on patches, with ED on the actor. Sized for a CPU.

    ed-jax train --config=procgen_ppo_small

docs/results.md has the return to expect on StarPilot.
"""

from ed_jax import rl
from ed_jax.config import Config


def get_config() -> Config:
    config = rl.default_config()
    config.env.num_envs = 32
    config.model.update(patch_size=4, channels=(16, 32), blocks=1, width=128)
    config.train.steps = 120
    config.ppo.update(rollout_length=64, epochs=2, gamma=0.99)
    config.optimizer.learning_rate = 1e-3
    config.ed.update(weight=0.03, num_paths=16)
    config.measure.update(num_paths=64, num_nodes=64, degree=20)
    config.eval.every = 40
    config.log.every = 5
    config.checkpoint.every = 40
    return config
