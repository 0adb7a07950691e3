"""ViT-S/16 on ImageNet with ED: the 90-epoch recipe of Beyer et al. 2022 (arXiv 2205.01580).

    python -m experiments.train --config=configs/imagenet_vits.py

111,477 steps of 1,024 images, sized for eight A100s or H100s. We take it to be the paper's
"strong" recipe. ED has the paper's efficiency preset (r = 4, K = 3), and λ is untuned.
"""

from ed_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config()
    config.data.update(name="imagenet2012", num_classes=1000)
    config.data.update(test_split="validation", validation_fraction=0.01)
    config.data.update(image_size=224, central_fraction=224 / 256, mean=(0.5,), std=(0.5,))
    config.augment.update(inception_crop=True, crop_sampler="tensorflow", flip=True)
    config.augment.update(randaugment_ops=2, randaugment_magnitude=10.0)
    config.mixup.alpha = 0.2
    config.model.update(name="vit", patch_size=16, width=384, depth=12, num_heads=6)
    config.model.update(pool="mean", positions="sincos", pre_logits=True, dtype="bfloat16")
    config.train.update(epochs=90.0, batch_size=1024)
    # The recipe's decay of 1e-4 is not multiplied by the rate of 1e-3, and optax's is.
    config.optimizer.update(
        learning_rate=1e-3, weight_decay=0.1, warmup_steps=10_000, clip_norm=1.0
    )
    config.ed.weight = 1.0
    config.eval.every = 5000
    return config
