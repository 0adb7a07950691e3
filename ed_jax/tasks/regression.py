"""Regression on standardised targets, with scores in their own units."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax.data.targets import as_rows
from ed_jax.tasks.task import Targets, Task


class Regression(Task):
    """The loss is the mean squared error. `scale` is each target's standard deviation."""

    score_names: tuple[str, ...] = ("rmse", "mae", "r2", "loss")
    main_score = "rmse"
    lower_is_better = True
    output = "raw"
    minimized: tuple[str, ...] = ("rmse", "mae")
    maximized: tuple[str, ...] = ("r2",)
    scale: tuple[float, ...] = (1.0,)

    @classmethod
    def read_targets(cls, targets: np.ndarray, num_outputs: int) -> Targets:
        encode = functools.partial(as_rows, task="regression", where="The data")
        width = encode(targets).shape[1]
        return Targets(width, encode, tuple(map(str, range(width))))

    def loss(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        return jnp.mean((outputs - targets) ** 2, axis=1)

    def metrics(self, outputs: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
        return {
            "loss": self.loss(outputs, targets),
            "errors": outputs - targets,
            "targets": targets,
        }

    def scores(self, metrics: Mapping[str, np.ndarray]) -> dict[str, float]:
        """Computes each score for every target and averages them, as scikit-learn does."""
        errors = metrics["errors"].astype(np.float64)
        squared = (errors**2).mean(0)
        variance = metrics["targets"].var(0, dtype=np.float64)
        unexplained = np.divide(squared, variance, out=np.ones_like(squared), where=variance > 0)
        return {
            "rmse": float(np.mean(np.sqrt(squared) * self.scale)),
            "mae": float(np.mean(np.abs(errors).mean(0) * self.scale)),
            "r2": float(1 - unexplained.mean()),
            "loss": float(squared.mean()),
        }

    def constant_outputs(self, targets: np.ndarray) -> np.ndarray:
        return targets.mean(axis=0)
