"""What a trainer needs to know of what is learnt."""

import abc
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ed_jax import models
from ed_jax.core.errors import InputError
from ed_jax.core.numerics import PyTree
from ed_jax.data import augment
from ed_jax.data.datasets import Dataset
from ed_jax.models.adapters import Adapter, BuiltIn
from ed_jax.models.adapters.base import Variables
from ed_jax.models.frozen import Frozen


class Targets(NamedTuple):
    """A label encoder, for a task of your own whose labels are not rows of floats.

    Return one from your override of `Task.read_targets`.
    """

    num_outputs: int
    encode: Callable[[np.ndarray], np.ndarray]
    names: tuple[str, ...] = ()


class Pixels(NamedTuple):
    """How the device normalises images, after a random shift and flip in training."""

    mean: tuple[float, ...] = (0.5,)
    std: tuple[float, ...] = (0.5,)
    pad: int = 0
    flip: bool = False


class Task(abc.ABC):
    """Defines the loss and the scores for a model's outputs. A subclass needs only `loss`.

    Paths, mixup and the Jacobian all live between `embed` and `predict`. Equal tasks share their
    compiled programs.

    Attributes:
      score_names: what is reported of each split: `loss`, and names from `metrics`.
      further_scores: the scores that are reported only if `eval.score` names them.
      main_score: the score by which a study chooses settings.
      lower_is_better: the direction of that score, unless `minimized` or `maximized` names it.
      minimized: scores for which lower is better. Base classes' lists count too.
      maximized: scores for which higher is better.
      output: what ED fits of the outputs, unless `ed.output` or `measure.output` is set.
      method: the model's method that `predict` calls.
      pixels: how `prepare` treats images, or None to leave inputs as they are.
      tokens: whether `embed` is the model's own, for token ids.
      frozen: the layers whose BatchNorm uses its stored statistics in training too.
    """

    score_names: tuple[str, ...] = ("loss",)
    further_scores: tuple[str, ...] = ()
    minimized: tuple[str, ...] = ("loss",)
    maximized: tuple[str, ...] = ()
    main_score = "loss"
    lower_is_better = True
    output = "softmax"
    method = "__call__"
    pixels: Pixels | None = None
    tokens = False
    frozen = Frozen()
    model: Any

    def __init__(self, model: Any, num_outputs: int) -> None:
        self.model = model
        self._num_outputs = num_outputs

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
        """Decides how targets are encoded. By default they become rows of floats.

        It is given the targets of all splits, and `data.num_classes` as `num_outputs`.
        """
        return Targets(targets[0].size, lambda y: y.reshape(len(y), -1).astype(np.float32))

    def training_targets(self, targets: jax.Array, smoothing: ArrayLike) -> jax.Array:
        """Returns a batch's targets as rows that mixup can blend."""
        return targets

    @abc.abstractmethod
    def loss(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        """Returns each example's loss `[n]`, against `training_targets`."""

    def training_metrics(self, outputs: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
        """Returns the scalars that are logged for a training batch."""
        return {}

    def metrics(self, outputs: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
        """Returns the figures `[n, ...]` that an evaluation keeps. One must be `loss`."""
        return {"loss": self.loss(outputs, self.training_targets(targets, 0.0))}

    def metrics_at(
        self, outputs: jax.Array, targets: jax.Array, temperature: ArrayLike
    ) -> dict[str, jax.Array]:
        """Returns `metrics`. A classifier adds those of its logits divided by the temperature."""
        return self.metrics(outputs, targets)

    def scores(self, metrics: Mapping[str, np.ndarray]) -> dict[str, float]:
        """Computes a split's scores from its examples' `metrics`, by default as their means."""
        return {name: float(values.mean(dtype=np.float64)) for name, values in metrics.items()}

    def jackknife_scores(
        self, metrics: Mapping[str, np.ndarray], groups: np.ndarray
    ) -> list[dict[str, float]]:
        """Computes `scores` without each group in turn. `groups` numbers the examples from 0."""
        return [
            self.scores({name: values[groups != group] for name, values in metrics.items()})
            for group in range(groups.max() + 1)
        ]

    def is_minimized(self, score: str) -> bool:
        """Whether lower is better for one of its scores, as the task has declared."""
        for task_class in type(self).__mro__:
            declared = vars(task_class)
            if score in declared.get("minimized", ()):
                return True
            if score in declared.get("maximized", ()):
                return False
        if score == self.main_score:
            return self.lower_is_better
        raise InputError(
            f"{type(self).__name__} does not say whether a lower or a higher {score} is better. "
            f'Give the class minimized = ("{score}",) or maximized = ("{score}",).'
        )

    def constant_outputs(self, targets: np.ndarray) -> np.ndarray | None:
        """Returns the best outputs on these targets for a model that ignores its input."""
        return None

    def reference_scores(self, dataset: Dataset) -> dict[str, Any]:
        """Returns entries for `results.json` that put the run's scores in proportion."""
        return {}

    def init(self, key: jax.Array, inputs: PyTree) -> Variables:
        """Initialises the model's variables, for batches like the loader's `inputs`."""
        return self.adapter.init(key, self.prepare(inputs, key))

    def prepare(self, inputs: PyTree, key: jax.Array | None = None) -> PyTree:
        """Preprocesses the loader's inputs, and with a key augments them too."""
        if self.pixels is None:
            return inputs
        mean, std, pad, flip = self.pixels
        if inputs.ndim != 4 and key is not None and (pad or flip):
            raise InputError("augment.pad and augment.flip need images, not rows of features.")
        if inputs.ndim == 2:
            return inputs
        if key is not None:
            pad_keys, flip_keys = jax.random.split(key, (2, len(inputs)))
            if pad:
                shift = functools.partial(augment.pad_and_crop, padding=pad)
                inputs = jax.vmap(shift)(inputs, pad_keys)
            if flip:
                inputs = jax.vmap(augment.random_flip)(inputs, flip_keys)
        return augment.normalize(inputs, mean, std)

    def embed(self, variables: Variables, inputs: PyTree) -> PyTree:
        """Maps prepared inputs into the space where paths are drawn."""
        return self.adapter.apply(variables, inputs, "embed") if self.tokens else inputs

    def points(self, variables: Variables, inputs: PyTree) -> PyTree:
        """Prepares the loader's inputs without augmentation, and embeds them."""
        return self.embed(variables, self.prepare(inputs))

    def predict(self, variables: Variables, points: PyTree) -> jax.Array:
        """Returns the outputs for embedded inputs, with no dropout and the given statistics."""
        return self.adapter.apply(variables, points, self.method)

    def predict_training(
        self, variables: Variables, points: PyTree, key: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        """Returns the outputs in training mode, and this batch's own BatchNorm statistics."""
        return self.adapter.apply_training(variables, points, key, self.method, self.frozen)

    @property
    def has_hidden_paths(self) -> bool:
        """Whether a user's model has `embed` and `classify`, which then put ED's paths between."""
        return isinstance(self.model, Adapter) and self.model.hidden and self.method == "__call__"

    def below_paths(self, variables: Variables, points: PyTree) -> PyTree:
        """Applies the part of `predict` that comes before ED's paths."""
        return self.adapter.apply(variables, points, "embed") if self.has_hidden_paths else points

    def above_paths(self, variables: Variables, points: PyTree) -> jax.Array:
        """Applies the part of `predict` that follows `below_paths`, and whose ED is taken."""
        if self.has_hidden_paths:
            return self.adapter.apply(variables, points, "classify")
        return self.predict(variables, points)

    def in_float32(self) -> Self:
        """Returns the task with a built-in model in float32. Measuring widens a user's model."""
        return self if isinstance(self.model, Adapter) else self._cloned(dtype=jnp.dtype("float32"))

    def for_scan(self) -> Self:
        """Returns the task for gradients inside `lax.scan`. See `models.convolution`."""
        return self._cloned(in_loop=True) if isinstance(self.model, models.ResNet) else self

    def with_frozen(self, frozen: Frozen) -> Self:
        """Returns the task in which the `frozen` layers keep their statistics."""
        task = copy.copy(self)
        task.frozen = frozen
        return task if frozen else self

    def with_outputs(self, count: int) -> Self:
        """Returns the task with a built-in model whose head has `count` outputs."""
        return self._cloned(num_classes=count)

    def with_attention(self, attention: str) -> Self:
        """Returns the task with `xla` or `cudnn` for the attention of a built-in transformer."""
        if isinstance(self.model, models.FUSABLE) and self.model.attention != attention:
            return self._cloned(attention=attention)
        return self

    @property
    def adapter(self) -> Adapter | BuiltIn:
        """The model, as pure functions of its variables."""
        return self.model if isinstance(self.model, Adapter) else BuiltIn(self.model)

    def shapes(self, inputs: Any) -> Variables:
        """Returns the shapes of the model's variables, for batches like the loader's `inputs`."""
        if isinstance(self.model, Adapter):
            return self.model.shapes
        return jax.eval_shape(self.init, jax.random.key(0), inputs)

    def _cloned(self, **fields: Any) -> Self:
        """Returns a copy of the task, in whose Linen model some fields are replaced."""
        task = copy.copy(self)
        vars(task)["model"] = self.model.clone(**fields)
        return task
