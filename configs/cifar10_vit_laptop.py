"""A small ViT on all of CIFAR-10, with crops, flips and ED. A laptop trains it within an hour.

    ed-jax train --config=cifar10_vit_laptop [--config.data.path=DIR]

It trains on 48,000 images and validates on 2,000. The baseline, with `ed.weight=0`, takes about 20
minutes of one core and reaches about 76%. ED takes nearly twice as long. The optimiser is Muon.
The study `cifar10_laptop` compares the methods.
"""

from ed_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config()
    config.data.update(name="cifar10", num_classes=10, image_size=32, validation_fraction=0.04)
    config.data.update(mean=(0.4914, 0.4822, 0.4465), std=(0.2470, 0.2435, 0.2616))
    config.augment.update(pad=4, flip=True)
    config.model.update(name="vit", patch_size=8, width=128, depth=4, num_heads=4, mlp_ratio=2.0)
    config.train.update(epochs=18.0, batch_size=256)
    config.optimizer.update(name="muon", learning_rate=6e-3, weight_decay=0.1)
    config.optimizer.update(warmup_steps=100, clip_norm=1.0)
    config.ed.weight = 3.0
    config.measure.update(num_paths=100, num_nodes=64, degree=20)
    config.eval.update(every=500, batch_size=500)
    config.checkpoint.every = 500
    return config
