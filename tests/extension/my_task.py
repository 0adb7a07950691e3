"""A task from outside the package."""

import jax.numpy as jnp

from ed_jax.tasks import Task


class Regression(Task):
    score_names, main_score = ("loss", "mae"), "mae"

    def loss(self, outputs, targets):
        return jnp.mean((outputs - targets) ** 2, axis=1)

    def metrics(self, outputs, targets):
        return super().metrics(outputs, targets) | {"mae": jnp.abs(outputs - targets).mean(axis=1)}
