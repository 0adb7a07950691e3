"""PPO's entry point."""

from collections.abc import Sequence
from typing import Any

from ed_jax import storage
from ed_jax.config import Config
from ed_jax.rl._trainer import PPOTrainer
from ed_jax.runs.recorder import Callback


def train_and_evaluate(
    config: Config,
    workdir: storage.PathLike | None = None,
    *,
    callbacks: Sequence[Callback] = (),
    progress: bool = True,
) -> dict[str, Any]:
    """Trains, or resumes, a PPO run. It works as `training.train_and_evaluate` does."""
    return PPOTrainer.build(config).start(workdir, progress, callbacks)
