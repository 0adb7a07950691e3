"""What is learnt. Subclass `Task` for a loss and metrics of your own."""

from ed_jax.tasks.classification import Classification
from ed_jax.tasks.task import Targets, Task

__all__ = ["Classification", "Targets", "Task"]
