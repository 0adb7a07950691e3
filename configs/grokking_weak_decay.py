"""Grokking under a weight decay of 0.1, and no dropout: a smaller transformer, on division mod 41.

    ed-jax train --config=grokking_weak_decay

docs/results.md has the result.
"""

from ed_jax.config import Config, load_config


def get_config() -> Config:
    config = load_config("grokking")
    config.data.update(num_classes=41, test_fraction=0.125, validation_fraction=1 / 7)  # 75% train.
    config.model.update(width=64, equation=False, dropout=0.0)
    config.train.update(steps=15_000, batch_size=256)
    config.optimizer.update(learning_rate=2e-3, weight_decay=0.1)
    config.measure.update(examples=64, num_paths=48)
    config.eval.every = config.log.every = 250
    return config
