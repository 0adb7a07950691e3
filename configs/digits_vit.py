"""A tiny ViT on 400 of scikit-learn's digits, with ED. It needs no download.

    ed-jax train --config=digits_vit

Under a minute on a CPU. docs/results.md has the accuracy to expect.
"""

from ed_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config()
    config.data.name = "digits"
    config.model.update(name="vit", patch_size=2, width=32, depth=2, num_heads=2, mlp_ratio=2.0)
    config.model.positions = "learned"
    config.train.update(steps=1500, batch_size=64)
    config.optimizer.update(learning_rate=1e-2, weight_decay=0.5, warmup_steps=30, clip_norm=1.0)
    config.ed.weight = 3.0
    config.measure.update(num_paths=64, num_nodes=64, degree=20)
    config.eval.update(every=150, batch_size=256)
    config.log.every = 30
    return config
