"""One change to the penalty at a time, for the CNN on 1,000 examples of MNIST-1D, with 16 paths."""

from ed_jax.config import Config
from ed_jax.studies import presets, study_config


def get_config() -> Config:
    overrides = {"data.train_examples": 1000, "data.test_examples": 20_000, "ed.num_paths": 16}
    return study_config(
        "mnist1d_cnn", variants=presets.ablations(), overrides=overrides, seeds=range(8)
    )
