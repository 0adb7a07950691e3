"""A term that is added to the task's loss. The built-in ones have this interface too."""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.typing import ArrayLike

from ed_jax.core.numerics import PyTree
from ed_jax.tasks.task import Task, Variables


class Hyperparameters(NamedTuple):
    """The numbers of a run. They are traced, so runs that differ in them share one program."""

    learning_rate: ArrayLike
    weight_decay: ArrayLike = 0.0
    label_smoothing: ArrayLike = 0.0
    ed_weight: ArrayLike = 0.0
    sam_rho: ArrayLike = 0.0
    mixup_alpha: ArrayLike = 0.0
    jacobian_weight: ArrayLike = 0.0


class Context(NamedTuple):
    """What a penalty sees of one microbatch.

    Attributes:
      inputs: its examples as `f` takes them: augmented and embedded, but not mixed.
      targets: theirs, unsmoothed.
      key: a PRNG key for this penalty, step and microbatch alone.
      step: counts from 0.
      variables: `params`, with the BatchNorm statistics of this batch.
      stored_statistics: BatchNorm's running averages.
      draws: the microbatch's rows of what `Penalty.draw` returned.
      hidden: what `Penalty.forward` kept of the task's pass.
    """

    inputs: PyTree
    targets: jax.Array
    key: jax.Array
    step: jax.Array
    task: Task
    variables: Variables
    stored_statistics: PyTree
    draws: PyTree = None
    hidden: PyTree = None

    @property
    def params(self) -> PyTree:
        """The weights that are differentiated, as a nested dict."""
        return self.variables["params"]

    @property
    def f(self) -> Callable[[PyTree], jax.Array]:
        """The model, which applies no dropout and changes no state."""
        return functools.partial(self.task.predict, self.variables)


class Penalty(abc.ABC):
    """A scalar from a `Context`. A plain function will do, unless it needs the other methods.

    Attributes:
      per_example: whether `draw` gives a row for each example, to stay with it.
      _first_order: whether it takes no derivative of `f`, so that fused attention can serve.
      forward: None, or `forward(task, variables, points, key)` to take the place of
        `task.predict_training`. It returns the same, and then `Context.hidden`.
    """

    per_example = _first_order = False
    forward: Any = None

    @abc.abstractmethod
    def __call__(self, context: Context) -> jax.Array:
        """The value that is logged, before its weight."""

    def draw(self, inputs: PyTree, targets: jax.Array, key: jax.Array) -> PyTree:
        """Random choices over a step's whole batch, whose rows are split over the microbatches."""
        return None

    def weight(self, hyperparameters: Hyperparameters, step: jax.Array) -> ArrayLike:
        """Its factor in the loss."""
        return 1.0

    def cost(self, steps: int) -> tuple["Penalty", float]:
        """For counting FLOPs: what is computed, and on which share of a run's steps."""
        return self, 1.0
