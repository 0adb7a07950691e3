"""ResNet-18 with ED on your own photos, in one folder for each class.

    ed-jax train --config=image_folder --config.data.path=DIR

DIR holds the class folders, or train/ and test/ folders that do. See docs/data.md. This is a
starting point: choose the length and ed.weight on the validation accuracy.
ED has the paper's efficiency preset (r = 4, K = 3), and λ is untuned.
"""

from ed_jax.config import Config, default_config


def get_config() -> Config:
    config = default_config()
    config.data.update(image_size=128, central_fraction=0.875)
    config.augment.update(inception_crop=True, min_area=0.35, flip=True)
    config.model.update(name="resnet", stages=(2, 2, 2, 2), width=64, stem="imagenet")
    config.train.update(epochs=30.0, batch_size=64)
    config.optimizer.update(learning_rate=1e-3, weight_decay=0.05, warmup_steps=50, clip_norm=1.0)
    config.ed.weight = 1.0
    config.measure.update(num_paths=32, num_nodes=64, degree=20, chunk_size=64)
    config.eval.update(every=500, train_examples=2000)
    config.log.every = 10
    config.checkpoint.every = 200
    return config
