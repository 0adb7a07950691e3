"""An MLP on your own table, for classification, regression or several labels at once.

    ed-jax compare --config=tabular --config.data.path=FILE --config.data.label_column=NAME
    ed-jax train --config=tabular --config.data.path=FILE --config.task=regression

A run takes seconds on a CPU. Its length suits up to some thousands of rows: for more, set
train.epochs. ed.weight is only a starting point, which `compare` replaces. See docs/data.md.
"""

from ed_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config()
    config.data.update(validation_fraction=0.2, test_fraction=0.25, standardize=True)
    config.model.update(name="mlp", width=128, depth=2)
    config.train.update(steps=1000, batch_size=64)
    config.optimizer.update(learning_rate=3e-3, warmup_steps=20)
    config.ed.weight = 0.3
    config.measure.update(num_paths=64, num_nodes=64, degree=20)
    config.eval.update(every=100, batch_size=512)
    return config
