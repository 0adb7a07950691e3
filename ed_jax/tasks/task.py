"""What a trainer needs to know of what is learnt."""

import abc
import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ed_jax import models
from ed_jax.core.numerics import PyTree
from ed_jax.data.datasets import Dataset
from ed_jax.models._adapters import Adapter, BuiltIn
from ed_jax.models._adapters.base import Variables


class Targets(NamedTuple):
    """How a user's targets are read: `encode` maps an array of them to what a batch holds."""

    num_outputs: int
    encode: Callable[[np.ndarray], np.ndarray]
    names: tuple[str, ...] = ()


class Task(abc.ABC):
    """A model with its targets, its loss and its scores. A subclass needs only `loss`.

    Paths, mixup and the Jacobian all live between `embed` and `predict`. Equal tasks share their
    compiled programs.

    Attributes:
      score_names: what is reported of each split: `loss`, and names from `metrics`.
      main_score: the one by which a study chooses settings.
      lower_is_better: for that score.
      output: what ED fits of the outputs, in place of the default `softmax`.
      method: the model's method that `predict` calls.
    """

    score_names: tuple[str, ...] = ("loss",)
    main_score, lower_is_better, output, method = "loss", True, "softmax", "__call__"
    model: Any

    def __init__(self, model: Any, num_outputs: int) -> None:
        self.model, self._num_outputs = model, num_outputs

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((type(self), *vars(self).values()))

    @property
    def num_outputs(self) -> int:
        """The width of the model's outputs."""
        return self._num_outputs

    @classmethod
    def read_targets(cls, targets: np.ndarray, num_outputs: int) -> Targets:
        """From all splits' targets, and `data.num_classes`. By default they are rows of floats."""
        return Targets(targets[0].size, lambda y: y.reshape(len(y), -1).astype(np.float32))

    def training_targets(self, targets: jax.Array, smoothing: ArrayLike) -> jax.Array:
        """A batch's targets as rows that mixup can blend."""
        return targets

    @abc.abstractmethod
    def loss(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        """Each example's loss `[n]`, against `training_targets`."""

    def training_metrics(self, outputs: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
        """Scalars to log of a training batch."""
        return {}

    def metrics(self, outputs: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
        """Each example's figures `[n, ...]`, which an evaluation keeps. One must be `loss`."""
        return {"loss": self.loss(outputs, self.training_targets(targets, 0.0))}

    def scores(self, metrics: Mapping[str, np.ndarray]) -> dict[str, float]:
        """From the `metrics` of all of a split's examples. By default, their means."""
        return {name: float(values.mean(dtype=np.float64)) for name, values in metrics.items()}

    def constant_outputs(self, targets: np.ndarray) -> np.ndarray | None:
        """The best outputs for a model that ignores its input, given the training targets."""
        return None

    def reference_scores(self, dataset: Dataset) -> dict[str, Any]:
        """Entries for `results.json` that put its scores in proportion."""
        return {}

    def init(self, key: jax.Array, inputs: PyTree) -> Variables:
        """New variables, for batches like the loader's `inputs`."""
        return self._adapter.init(key, self.prepare(inputs, key))

    def prepare(self, inputs: PyTree, key: jax.Array | None = None) -> PyTree:
        """Preprocesses the loader's inputs, and with a key augments them too."""
        return inputs

    def embed(self, variables: Variables, inputs: PyTree) -> PyTree:
        """Maps prepared inputs into the space where paths are drawn."""
        return inputs

    def predict(self, variables: Variables, points: PyTree) -> jax.Array:
        """Outputs for points of that space, with no dropout and the given statistics."""
        return self._adapter.apply(variables, points, self.method)

    def predict_training(
        self, variables: Variables, points: PyTree, key: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        """Outputs in training mode, and the BatchNorm statistics of this batch alone."""
        return self._adapter.apply_training(variables, points, key, self.method)

    def in_float32(self) -> Self:
        """The same task, computed in float32. A user's own model keeps its types."""
        return self if isinstance(self.model, Adapter) else self._cloned(dtype=jnp.dtype("float32"))

    def for_scan(self) -> Self:
        """The same task, for taking gradients inside `lax.scan`. See `models.convolution`."""
        return self._cloned(in_loop=True) if isinstance(self.model, models.ResNet) else self

    @property
    def _adapter(self) -> Adapter | BuiltIn:
        return self.model if isinstance(self.model, Adapter) else BuiltIn(self.model)

    def _with_attention(self, attention: str) -> Self:
        fusable = isinstance(getattr(self, "model", None), models._FUSABLE)
        other = fusable and self.model.attention != attention
        return self._cloned(attention=attention) if other else self

    def _shapes(self, inputs: Any) -> Variables:
        if isinstance(self.model, Adapter):
            return self.model.shapes
        return jax.eval_shape(self.init, jax.random.key(0), inputs)

    def _cloned(self, **fields: Any) -> Self:
        other = copy.copy(self)
        vars(other)["model"] = self.model.clone(**fields)
        return other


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
