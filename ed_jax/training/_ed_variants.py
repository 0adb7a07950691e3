"""Forms of the ED penalty that our own studies did not favour. See docs/performance.md."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ed_jax.config._checks import count_paths
from ed_jax.config._settings import Settings
from ed_jax.core.errors import InputError
from ed_jax.core.numerics import PyTree
from ed_jax.core.paths import Paths
from ed_jax.core.penalty import paths_ed
from ed_jax.training._penalties import ED, OwnAnchors, stream
from ed_jax.training.penalty import Context, Hyperparameters, Penalty


@dataclasses.dataclass(frozen=True)
class Timetable:
    """Every `every`-th step from `start` on, and before `stop`. Steps count from 0.

    >>> timetable = Timetable(start=2, stop=9, every=3)
    >>> [step for step in range(12) if timetable.includes(jnp.asarray(step))], len(timetable)
    ([2, 5, 8], 3)
    """

    start: int
    stop: int
    every: int = 1

    def includes(self, step: jax.Array) -> jax.Array:
        """Whether a step is one of them."""
        within = jnp.logical_and(step >= self.start, step < self.stop)
        return within & ((step - self.start) % self.every == 0)

    def __len__(self) -> int:
        return len(range(self.start, self.stop, self.every))


def timetable(config: Settings) -> Timetable:
    """The steps that have the penalty. `train.steps` must be set."""
    ed, steps = config.ed, config.train.steps or 0
    result = Timetable(round(ed.start_fraction * steps), round(ed.stop_fraction * steps), ed.every)
    if not result:
        raise InputError(
            f"None of the {steps} steps lies between ed.start_fraction={ed.start_fraction} and "
            f"ed.stop_fraction={ed.stop_fraction}; widen that range, or set ed.weight=0."
        )
    return result


def ed_variant(config: Settings, method: Any) -> Penalty:
    """The penalty that the `ed.*` keys describe, which by default is `ED` itself."""
    ed, steps = config.ed, timetable(config)
    fields = method, ed.anchored, round(ed.ramp_fraction * (steps.stop - steps.start))
    plain = NoiseEnds(*fields) if ed.ends == "noise" else ED(*fields)
    if ed.anchors == "outputs":
        plain = OwnAnchors(*fields, count_paths(config))
    penalty = HiddenPaths(*fields, ed.first_block) if ed.first_block else plain
    always = steps == Timetable(0, config.train.steps or 0)
    return penalty if always else Scheduled(penalty, steps)


class NoiseEnds(ED):
    """`ed.ends=noise`."""

    def draw(self, inputs: PyTree, targets: jax.Array, key: jax.Array) -> Paths:
        return super().draw(optax.tree.random_like(stream(key, "noise"), inputs), targets, key)


@dataclasses.dataclass(frozen=True)
class HiddenPaths(ED):
    """`ed.first_block`: paths between the tokens that enter a ViT's block in the task's pass."""

    block: int = 1

    def draw(self, inputs: PyTree, targets: jax.Array, key: jax.Array) -> Paths:
        return super().draw(jnp.arange(len(targets)), targets, key)  # The ends' row numbers.

    def forward(self, task: Any, variables: Any, points: jax.Array, key: jax.Array) -> Any:
        logits, hidden = task.predict_with_hidden(variables, points, key, self.block)
        return logits, variables["batch_stats"], hidden

    def __call__(self, context: Any) -> jax.Array:
        f = functools.partial(context.task.predict_from_hidden, context.variables, block=self.block)
        paths = context.draws
        x1, x2 = (jnp.take(context.hidden, rows, axis=0) for rows in (paths.x1, paths.x2))
        return paths_ed(f, paths._replace(x1=x1, x2=x2), config=self.config).mean()


@dataclasses.dataclass(frozen=True)
class _Wrapped(Penalty):
    inner: Penalty

    def __post_init__(self) -> None:
        for name in ("per_example", "forward", "_first_order"):
            vars(self)[name] = getattr(self.inner, name)

    def draw(self, inputs: PyTree, targets: jax.Array, key: jax.Array) -> PyTree:
        return self.inner.draw(inputs, targets, key)

    def weight(self, hyperparameters: Hyperparameters, step: jax.Array) -> ArrayLike:
        return self.inner.weight(hyperparameters, step)


class StoredStatistics(_Wrapped):
    """`ed.statistics=stored`: BatchNorm uses its running averages."""

    def __call__(self, context: Context) -> jax.Array:
        variables = {**context.variables, "batch_stats": context.stored_statistics}
        return self.inner(context._replace(variables=variables))

    def cost(self, steps: int) -> tuple[Penalty, float]:
        inner, share = self.inner.cost(steps)
        return StoredStatistics(inner), share


@dataclasses.dataclass(frozen=True)
class Scheduled(_Wrapped):
    """`ed.every`, `ed.start_fraction` and `ed.stop_fraction`. A step makes up for those skipped."""

    steps: Timetable

    def __call__(self, context: Context) -> jax.Array:
        due = self.steps.includes(context.step)
        return self.steps.every * jax.lax.cond(due, lambda: self.inner(context), lambda: 0.0)

    def weight(self, hyperparameters: Hyperparameters, step: jax.Array) -> ArrayLike:
        within = dataclasses.replace(self.steps, every=1).includes(step)
        return within * self.inner.weight(hyperparameters, step - self.steps.start)

    def cost(self, steps: int) -> tuple[Penalty, float]:
        return self.inner, len(self.steps) / steps
