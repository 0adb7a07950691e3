"""The released `Task`, which was a classifier with no loss of its own."""

import dataclasses
from typing import Any, Protocol

import jax

from ed_jax import tasks
from ed_jax.core.errors import InputError
from ed_jax.tasks.building import build_task
from ed_jax.tasks.classification import ImageTask


class Task(Protocol):
    """A hashable classifier. The methods are those of `ed_jax.tasks.Task`."""

    @property
    def num_classes(self) -> int: ...
    def init(self, key: jax.Array, inputs: Any) -> Any: ...
    def prepare(self, inputs: Any, key: jax.Array | None = None) -> Any: ...
    def embed(self, variables: Any, inputs: Any) -> Any: ...
    def predict(self, variables: Any, points: Any) -> jax.Array: ...
    def predict_training(self, variables: Any, points: Any, key: jax.Array) -> Any: ...
    def in_float32(self) -> "Task": ...


@dataclasses.dataclass(frozen=True)
class _Released(tasks.Classification):
    inner: Any

    def __post_init__(self) -> None:
        stages = ("init", "prepare", "embed", "predict", "predict_training")
        vars(self).update(
            {name: getattr(self.inner, name) for name in stages if hasattr(self.inner, name)}
        )
        vars(self).update(model=None, _num_outputs=getattr(self.inner, "num_classes", 0))

    def in_float32(self) -> "_Released":
        return _Released(self.inner.in_float32())


def _current(task: Any) -> tasks.Task:
    return task if isinstance(task, tasks.Task) else _Released(task)


def for_loops(task: Any) -> Any:
    """`Task.for_scan`."""
    return task.for_scan() if isinstance(task, tasks.Task) else task


def build_image_task(config: Any, num_classes: int) -> ImageTask:
    """`build_task`, for a config of images."""
    task = build_task(config, num_classes)
    if not isinstance(task, ImageTask):
        raise InputError("That config classifies tokens; use tasks.build_task.")
    return task
