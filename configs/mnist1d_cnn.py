"""A small CNN with ED on MNIST-1D's 4,000 examples. It needs no download.

    ed-jax train --config=mnist1d_cnn
    ed-jax compare --config=mnist1d_cnn --config.data.train_examples=1000

A run takes seconds on a CPU. docs/results.md has the accuracy to expect.
"""

from ed_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config()
    config.data.name = "mnist1d"
    config.model.update(name="cnn", width=24, depth=3)
    config.train.update(steps=3000, batch_size=64)
    config.optimizer.update(learning_rate=2e-2, weight_decay=0.01, warmup_steps=50)
    config.ed.weight = 3.0
    config.measure.update(num_paths=64, num_nodes=64, degree=20)
    config.eval.update(every=500, batch_size=1000)
    return config
