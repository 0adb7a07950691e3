"""`mnist1d_cnn` with an MLP of the width and rate of MNIST-1D's authors, and no regulariser.

ed-jax train --config=mnist1d_mlp

Seeds 0 to 2 reach 68.5, 67.5 and 67.7%, where its authors report 68%.
"""

from ed_jax.config import Config, load_config


def get_config() -> Config:
    config = load_config("mnist1d_cnn")
    config.model.update(name="mlp", width=100, depth=2)
    config.optimizer.update(learning_rate=1e-2, weight_decay=0.0)
    config.ed.weight = 0.0
    return config
