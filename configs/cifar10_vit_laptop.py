"""A small ViT on all of CIFAR-10, with crops, flips and ED. A laptop trains it in a few hours.

    ed-jax train --config=cifar10_vit_laptop [--config.data.path=DIR]

It trains on 48,000 images and validates on 2,000. The baseline, with `ed.weight=0`, takes about an
hour of one core, and ED twice that. The study `cifar10_laptop` compares them.
"""

from ed_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config()
    config.data.update(name="cifar10", num_classes=10, image_size=32, validation_fraction=0.04)
    config.data.update(mean=(0.4914, 0.4822, 0.4465), std=(0.2470, 0.2435, 0.2616))
    config.augment.update(pad=4, flip=True)
    config.model.update(name="vit", patch_size=8, width=128, depth=4, num_heads=4, mlp_ratio=2.0)
    config.train.update(epochs=60.0, batch_size=128)
    config.optimizer.update(learning_rate=2e-3, weight_decay=0.1, warmup_steps=750, clip_norm=1.0)
    config.ed.weight = 3.0
    config.measure.update(num_paths=100, num_nodes=64, degree=20)
    config.eval.update(every=1875, batch_size=500)
    config.checkpoint.every = 1875
    return config
