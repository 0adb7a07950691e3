"""The released step, whose `Objective` had a field for each method."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from ed_jax._compat.tasks import _current
from ed_jax.core.config import EDConfig
from ed_jax.training import _ed_variants, _objective, _penalties, _step
from ed_jax.training.optimizer import OptimizerPlan
from ed_jax.training.penalty import Penalty


@dataclasses.dataclass(frozen=True)
class Objective:
    """Which terms the loss has. The fields are named after the `ed.*` keys."""

    task: Any
    ed: EDConfig | None = None
    anchored: bool = True
    noise_ends: bool = False
    stored_statistics: bool = False
    mixup: bool = False
    jacobian: bool = False
    first_block: int = 0
    task_stride: int = 1
    _own_anchors: int = 0  # The number of paths, for `ed.anchors=outputs`.
    _mixing: str = "mixup"

    def _current(self, ramp_steps: int = 0, timetable: Any = None) -> _objective.Objective:
        penalties: dict[str, Penalty] = {}
        if self.ed is not None:
            fields = self.ed, self.anchored, ramp_steps
            ed = (_ed_variants.NoiseEnds if self.noise_ends else _penalties.ED)(*fields)
            ed = _ed_variants.HiddenPaths(*fields, self.first_block) if self.first_block else ed
            ed = _penalties.OwnAnchors(*fields, self._own_anchors) if self._own_anchors else ed
            penalties["ed_penalty"] = _ed_variants.Scheduled(ed, timetable) if timetable else ed
        if self.jacobian:
            penalties["jacobian_penalty"] = _penalties.Jacobian()
        if self.stored_statistics:
            penalties = {name: _ed_variants.StoredStatistics(p) for name, p in penalties.items()}
        stride = self.task_stride if self.ed else 1
        terms = (*penalties.items(),), self.mixup, stride, self._mixing
        return _objective.Objective(_current(self.task), *terms)


class Examples(NamedTuple):
    """A step's examples with their random draws."""

    inputs: Any
    labels: jax.Array
    jacobian_keys: jax.Array


def draw(objective: Objective, inputs: Any, labels: jax.Array, key: jax.Array) -> Any:
    """Augments a batch, and returns its `Examples` and its paths."""
    current = dataclasses.replace(objective, jacobian=True)._current()
    (inputs, labels, own), draws = _objective.draw(current, inputs, labels, key)
    return Examples(inputs, labels, own["jacobian_penalty"]), draws.get("ed_penalty")


def loss(
    objective: Objective,
    variables: Any,
    examples: Examples,
    paths: Any,
    strengths: Any,
    mixup_key: jax.Array,
    dropout_key: jax.Array,
) -> Any:
    """Returns the loss, with its terms and the batch's BatchNorm statistics."""
    current = (dataclasses.replace(objective, ed=None) if paths is None else objective)._current()
    rows = _objective.Examples(*examples[:2], {"jacobian_penalty": examples.jacobian_keys})
    part = rows, {"ed_penalty": paths}, dropout_key
    total, (terms, statistics) = _objective.loss(
        current, variables, part, strengths, jnp.zeros(()), mixup_key
    )
    return total, (({"ed_penalty": jnp.zeros(())} if objective.ed else {}) | terms, statistics)


@dataclasses.dataclass(frozen=True)
class StepPlan:
    """All that shapes the compiled step."""

    objective: Objective
    optimizer: OptimizerPlan
    mesh: Mesh
    microbatches: int = 1
    ramp_steps: int = 0
    sam: bool = False
    adaptive_sam: bool = False
    batch_norm_momentum: float = 0.9
    timetable: _ed_variants.Timetable | None = None
    in_turn: bool = False
    paired: bool = False

    def _current(self) -> _step.StepPlan:
        fields = {f.name: getattr(self, f.name) for f in dataclasses.fields(_step.StepPlan)}
        fields["objective"] = self.objective._current(self.ramp_steps, self.timetable)
        return _step.StepPlan(**fields)


def init_state(plan: StepPlan, key: jax.Array, inputs: Any) -> Any:
    """The state before the first step, replicated on every device."""
    return _step.init_state(plan._current(), key, inputs)


@functools.partial(jax.jit, static_argnames="plan", donate_argnames="state")
def train_step(plan: StepPlan, state: Any, batch: Any, strengths: Any, key: jax.Array) -> Any:
    """Updates the state on one batch."""
    return _step.train_step.__wrapped__(plan._current(), state, batch, strengths, key)  # type: ignore[attr-defined]
