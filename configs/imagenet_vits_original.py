"""`imagenet_vits` in ViT's first form: a class token, learned positions and batch 4,096.

    ed-jax train --config=imagenet_vits_original

Sized for eight GPUs of 80 GB; on those of 40 GB, set train.microbatches=2.
We take it to be the paper's "original" recipe.
ED has the paper's efficiency preset (r = 4, K = 3), and λ is untuned.
"""

from ed_jax.config import Config, load_config


def get_config() -> Config:
    config = load_config("imagenet_vits")
    config.model.update(pool="token", positions="learned")
    config.train.batch_size = 4096
    config.eval.every = 1250
    config.checkpoint.every = 250
    return config
