"""Fine-tunes DINOv2-small with ED on your own photos, in one folder for each class.

    ed-jax train --config=finetune --config.data.path=DIR

It takes a few minutes on a laptop, and needs the `pretrained` extra. The head starts from a linear
probe. With a GPU, raise data.image_size to 224, and train for longer. See docs/finetune.md.
ED has the paper's efficiency preset (r = 4, K = 3), and λ is untuned.
"""

from ed_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config()
    config.data.image_size = 112
    config.augment.update(inception_crop=True, min_area=0.5, flip=True)
    config.model.update(pretrained="facebook/dinov2-small", linear_probe=True)
    config.train.update(steps=60, batch_size=16)
    config.optimizer.update(learning_rate=1e-5, layer_decay=0.8, warmup_steps=6, clip_norm=1.0)
    config.ed.weight = 1.0
    config.measure.update(num_paths=16, num_nodes=24, degree=8, chunk_size=48)
    config.eval.update(every=0, batch_size=32, train_examples=128)
    config.log.every = 10
    config.checkpoint.update(every=100, keep=1)
    return config
