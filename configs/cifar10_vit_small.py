"""A small ViT on 10,000 CIFAR-10 images without augmentation, with ED. Sized for a laptop.

    ed-jax train --config=cifar10_vit_small [--config.data.path=DIR]

Six minutes on two cores. docs/results.md has the accuracy to expect.
"""

from ed_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config()
    config.data.update(name="cifar10", num_classes=10, image_size=32, train_examples=10_000)
    config.data.update(mean=(0.4914, 0.4822, 0.4465), std=(0.2470, 0.2435, 0.2616))
    config.model.update(name="vit", patch_size=8, width=64, depth=3, num_heads=4, mlp_ratio=2.0)
    config.model.positions = "learned"
    config.train.update(steps=4000, batch_size=128)
    config.optimizer.update(learning_rate=6e-3, weight_decay=0.5, warmup_steps=100, clip_norm=1.0)
    config.ed.weight = 3.0
    config.measure.update(num_paths=100, num_nodes=64, degree=20)
    config.eval.every = 1000
    config.log.every = 50
    config.checkpoint.every = 1000
    return config
