"""ViT-Tiny on CIFAR-10 with ED, the model of the paper's main comparison.

    ed-jax train --config=cifar10_vit_tiny

Sized for a GPU. The recipe is ours, as the paper's is unknown to us.
ED has the paper's efficiency preset (r = 4, K = 3), and λ is untuned.
"""

from ed_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config()
    config.data.update(name="cifar10", num_classes=10, image_size=32, validation_fraction=0.04)
    config.data.update(mean=(0.4914, 0.4822, 0.4465), std=(0.2470, 0.2435, 0.2616))
    config.augment.update(pad=4, flip=True, randaugment_ops=2, randaugment_magnitude=9.0)
    config.model.update(name="vit", patch_size=4, width=192, depth=12, num_heads=3)
    config.model.update(pool="token", positions="learned")
    config.train.update(epochs=200.0, batch_size=128, label_smoothing=0.1)
    # 1,875 steps are five epochs.
    config.optimizer.update(learning_rate=1e-3, weight_decay=0.05, warmup_steps=1875, clip_norm=1.0)
    config.ed.weight = 3.0
    config.eval.update(every=3750, batch_size=512)
    config.checkpoint.every = 3750
    return config
