"""ResNet-18 with BatchNorm on CIFAR-10, with ED.

    ed-jax train --config=cifar10_resnet18

Sized for a GPU. The recipe is the usual one.
ED has the paper's efficiency preset (r = 4, K = 3), and λ is untuned.
"""

from ed_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config()
    config.data.update(name="cifar10", num_classes=10, image_size=32, validation_fraction=0.04)
    config.data.update(mean=(0.4914, 0.4822, 0.4465), std=(0.2470, 0.2435, 0.2616))
    config.augment.update(pad=4, flip=True)
    config.model.update(name="resnet", stages=(2, 2, 2, 2), width=64, stem="cifar")
    config.train.update(epochs=200.0, batch_size=128)
    config.optimizer.update(name="sgd", learning_rate=0.1, weight_decay=5e-4, warmup_steps=375)
    config.ed.weight = 1.0
    config.eval.update(every=3750, batch_size=512)
    config.checkpoint.every = 3750
    return config
