"""The built-in penalties, and a user's function as one."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ed_jax.core.config import EDConfig
from ed_jax.core.numerics import PyTree
from ed_jax.core.outputs import activate
from ed_jax.core.pairs import pair_examples
from ed_jax.core.paths import Paths
from ed_jax.core.penalty import paths_ed, ramp_schedule, sample_paths
from ed_jax.regularizers import jacobian_penalty
from ed_jax.tasks.task import Task, Variables
from ed_jax.training.penalty import Context, Hyperparameters, Penalty

_STREAMS = ("augmentation", "paths", "noise", "jacobian")


def stream(key: jax.Array, name: str) -> jax.Array:
    """One of a step's random streams. Stored runs depend on their number and their order."""
    return jax.random.split(key, len(_STREAMS))[_STREAMS.index(name)]


@dataclasses.dataclass(frozen=True)
class ED(Penalty):
    """The mean ED on paths between neighbours in the batch."""

    config: EDConfig
    anchored: bool = True
    ramp_steps: int = 0
    _first_order = True

    def draw(self, inputs: PyTree, targets: jax.Array, key: jax.Array) -> Paths:
        anchors, key = targets if self.anchored else None, stream(key, "paths")
        return sample_paths(inputs, key, targets=anchors, config=self.config, pairing="adjacent")

    def weight(self, hyperparameters: Hyperparameters, step: jax.Array) -> ArrayLike:
        return ramp_schedule(hyperparameters.ed_weight, self.ramp_steps)(step)

    def __call__(self, context: Context) -> jax.Array:
        paths = context.draws
        x1, x2 = (context.task.embed(context.variables, x) for x in (paths.x1, paths.x2))
        return paths_ed(context.f, paths._replace(x1=x1, x2=x2), config=self.config).mean()


@dataclasses.dataclass(frozen=True)
class OwnAnchors(ED):
    """`ed.anchors=outputs`: paths join the points of the task's pass, and end at its outputs."""

    count: int = 1

    def draw(self, inputs: PyTree, targets: jax.Array, key: jax.Array) -> Any:
        config, rows = dataclasses.replace(self.config, num_paths=self.count), jnp.arange(2)
        return sample_paths(rows, stream(key, "paths"), targets=rows, config=config).alphas

    def forward(self, task: Task, variables: Variables, points: PyTree, key: jax.Array) -> Any:
        outputs, statistics = task.predict_training(variables, points, key)
        return outputs, statistics, (points, activate(outputs, self.config.output))

    def __call__(self, context: Context) -> jax.Array:
        alphas = context.draws
        ends = pair_examples(context.hidden, context.key, len(alphas), pairing="adjacent")
        (x1, y1), (x2, y2) = ends
        return paths_ed(context.f, Paths(alphas, x1, x2, y1, y2), config=self.config).mean()


@dataclasses.dataclass(frozen=True)
class Jacobian(Penalty):
    """The squared norm of the input Jacobian."""

    per_example = True

    def draw(self, inputs: PyTree, targets: jax.Array, key: jax.Array) -> jax.Array:
        return jax.random.split(stream(key, "jacobian"), len(targets))

    def weight(self, hyperparameters: Hyperparameters, step: jax.Array) -> ArrayLike:
        return hyperparameters.jacobian_weight

    def __call__(self, context: Context) -> jax.Array:
        return jacobian_penalty(context.f, context.inputs, context.draws)


@dataclasses.dataclass(frozen=True, eq=False)
class Function(Penalty):
    """A user's `fn(context)`."""

    fn: Callable[[Context], ArrayLike]

    def __call__(self, context: Context) -> jax.Array:
        return jnp.asarray(self.fn(context))
