"""`imagenet_vits` in ViT's first form: a class token, learned positions and batch 4,096.

    python -m experiments.train --config=configs/imagenet_vits_original.py

Sized for eight GPUs of 80 GB; on those of 40 GB, set train.microbatches=2. Never run to its end.
The paper reports 71.4% without ED and 72.8% with it for its "original" recipe, which we take to
be this one.
"""

from ed_jax.config import Config, load_config


def get_config() -> Config:
    config = load_config("imagenet_vits")
    config.model.update(pool="token", positions="learned")
    config.train.batch_size = 4096
    config.eval.every = 1250
    config.checkpoint.every = 250
    return config
