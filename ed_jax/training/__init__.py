"""The supervised trainer.

`load_config` and `train_and_evaluate` run an experiment, and `load_run` opens its result.
`load_pretrained` opens published weights in the same form.
"""

from ed_jax.config import FAST_ED, HALF_BATCH_ED, default_config, load_config, override
from ed_jax.runs.log import DivergedError
from ed_jax.runs.loop import Interrupted
from ed_jax.training.from_pretrained import load_pretrained
from ed_jax.training.penalties import Context, Penalty
from ed_jax.training.train import train_and_evaluate
from ed_jax.training.trained import TrainedRun, load_run

__all__ = [
    "FAST_ED",
    "HALF_BATCH_ED",
    "Context",
    "DivergedError",
    "Interrupted",
    "Penalty",
    "TrainedRun",
    "default_config",
    "load_config",
    "load_pretrained",
    "load_run",
    "override",
    "train_and_evaluate",
]
