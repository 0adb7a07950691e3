"""Finds the trainer for a config."""

from typing import Any

from ed_jax.config._overrides import schema_of
from ed_jax.rl._trainer import PPOTrainer
from ed_jax.runs.trainer import Trainer
from ed_jax.training._trainer import SupervisedTrainer
from ed_jax.training._user import UserParts

_TRAINERS: dict[type, Any] = {kind.schema: kind for kind in (SupervisedTrainer, PPOTrainer)}


def build_trainer(config: Any, parts: UserParts | None = None) -> Trainer:
    """A run that is ready to start."""
    return _TRAINERS[schema_of(config)].build(config, parts)
