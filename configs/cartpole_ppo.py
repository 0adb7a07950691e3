"""PPO on CartPole, with ED on the actor: a quick check that the algorithm learns.

    ed-jax train --config=cartpole_ppo

It passes a mean return of 475, of at most 500.
"""

from ed_jax import rl
from ed_jax.config import Config


def get_config() -> Config:
    config = rl.default_config()
    config.env.update(name="CartPole-v1", num_envs=32)
    config.model.update(name="mlp", width=64)
    config.train.steps = 80
    config.ppo.update(rollout_length=64, epochs=8, minibatches=4, gamma=0.99, entropy_weight=0.0)
    config.optimizer.update(learning_rate=2e-3, schedule="cosine")
    config.ed.update(weight=0.03, num_paths=32)
    config.measure.update(num_paths=64, num_nodes=64, degree=20)
    config.eval.update(every=40, episodes=100)
    config.log.every = 5
    config.checkpoint.every = 40
    return config
