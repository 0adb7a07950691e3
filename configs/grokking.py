"""Grokking without weight decay: a two-layer transformer learns division mod 97.

    ed-jax train --config=grokking

It tracks the forms of ED in embedding space, sharpness and the L2 norm, and plots them in
curves.png. The penalty is off. The recipe is that of Snell's public replication, which we take
the paper to follow. docs/results.md has the result.
"""

from ed_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config()
    config.data.update(name="modular_division", num_classes=97)
    config.data.update(test_fraction=0.5, validation_fraction=0.4)  # 30% remain for training.
    config.model.update(name="transformer", width=128, depth=2, num_heads=4, mlp_ratio=4.0)
    config.model.update(equation=True, dropout=0.1)
    config.train.update(steps=100_000, batch_size=512)
    config.optimizer.update(learning_rate=1e-3, b2=0.98, schedule="constant", warmup_steps=10)
    config.measure.update(num_paths=64, num_nodes=32, degree=15, chunk_size=512)
    config.measure.update(predictors="always", examples=128, batch_size=64)
    config.measure.update(sharpness_radii=(1e-4,), adaptive_radii=(2e-3,))
    config.eval.update(every=1000, train_examples=1024)
    config.log.every = 1000
    return config
