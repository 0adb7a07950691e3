"""What the loop needs to know of a kind of task."""

import dataclasses
from typing import Any, Protocol

import jax

from ed_jax.core.paths import PyTree

Variables = dict[str, Any]  # `params`, and `batch_stats`, which may be empty.


class Task(Protocol):
    """A classifier, in the stages that training tells apart. It must be hashable.

    Paths, mixup and the Jacobian all live between `embed` and `predict`.
    """

    @property
    def num_classes(self) -> int: ...

    def init(self, key: jax.Array, inputs: PyTree) -> Variables:
        """New variables, for batches like the loader's `inputs`."""

    def prepare(self, inputs: PyTree, key: jax.Array | None = None) -> PyTree:
        """Preprocesses the loader's inputs, and with a key augments them too."""

    def embed(self, variables: Variables, inputs: PyTree) -> PyTree:
        """Maps prepared inputs into the space where paths are drawn."""

    def predict(self, variables: Variables, points: PyTree) -> jax.Array:
        """Logits for points of that space, with no dropout and the given statistics."""

    def predict_training(
        self, variables: Variables, points: PyTree, key: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        """Logits in training mode, and the BatchNorm statistics of this batch alone."""

    def in_float32(self) -> "Task":
        """The same task, computed in float32."""


@dataclasses.dataclass(frozen=True)
class Predict:
    """`task.predict`, but equal for equal tasks, so that checkpoints share a compilation."""

    task: Task

    def __call__(self, variables: Variables, inputs: PyTree) -> jax.Array:
        return self.task.predict(variables, inputs)


@dataclasses.dataclass(frozen=True)
class Embed:
    """Maps the loader's inputs, unaugmented, into the space where paths are drawn."""

    task: Task

    def __call__(self, variables: Variables, inputs: PyTree) -> PyTree:
        return self.task.embed(variables, self.task.prepare(inputs))
