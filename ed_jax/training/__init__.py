"""The supervised trainer.

`load_config` and `train_and_evaluate` run an experiment, and `load_run` opens its result.
`load_pretrained` opens published weights in the same form.
"""

from ed_jax.training.config import default_config, load_config, override
from ed_jax.training.defaults import FAST_ED
from ed_jax.training.loop import DivergedError, Interrupted, train_and_evaluate
from ed_jax.training.trained import TrainedRun, load_pretrained, load_run

__all__ = [
    "FAST_ED",
    "DivergedError",
    "Interrupted",
    "TrainedRun",
    "default_config",
    "load_config",
    "load_pretrained",
    "load_run",
    "override",
    "train_and_evaluate",
]
