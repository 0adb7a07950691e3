"""The choices that shape the compiled training step."""

import dataclasses

from jax.sharding import Mesh

from ed_jax.tasks.task import Task
from ed_jax.training.optimizer import OptimizerPlan
from ed_jax.training.penalties import Penalty
from ed_jax.training.trainable import Trainable


@dataclasses.dataclass(frozen=True)
class StepPlan:
    """The static argument of the training step, which `step.build_plan` makes from a config.

    A method that is off is not compiled, and costs nothing. Numbers such as the learning rate are
    not here but in `Hyperparameters`, so that changing them compiles nothing.

    Attributes:
      penalties: the active penalties, each with the name under which it is logged.
      mixing: the value of `mixup.kind`, or an empty string if examples are not mixed.
      mixing_ramp: the number of steps over which RegMixup's weight rises.
      input_noise: whether Gaussian noise is added to the task's inputs.
      sam: `plain` or `adaptive`, or an empty string without sharpness-aware minimisation.
      microbatches: the number of parts over which a batch's gradient is accumulated.
      task_stride: the task sees every k-th example, while a penalty's `draw` sees them all.
      in_turn: whether to finish the task's backward pass before the penalties begin, so that they
        can reuse its memory.
      trainable: which weights are trained, and which are scored.
    """

    task: Task
    penalties: tuple[tuple[str, Penalty], ...]
    optimizer: OptimizerPlan
    mesh: Mesh
    mixing: str = ""
    mixing_ramp: int = 0
    input_noise: bool = False
    sam: str = ""
    microbatches: int = 1
    task_stride: int = 1
    batch_norm_momentum: float = 0.9
    in_turn: bool = False
    trainable: Trainable = Trainable()

    @property
    def penalties_read_outputs(self) -> bool:
        """Whether some penalty uses the outputs of the task's own forward pass."""
        return any(penalty.reads_outputs for _, penalty in self.penalties)
