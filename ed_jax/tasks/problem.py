"""Resolves a run's settings, and builds from them a task with its data."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax.config.checks import check_divisible
from ed_jax.config.keys import CUSTOM, MODELS, TASKS, TOKEN_MODELS, Settings
from ed_jax.config.load import fields_of, override
from ed_jax.config.parts import import_function
from ed_jax.core.errors import InputError, check_choice
from ed_jax.data.datasets import Dataset
from ed_jax.data.extra_tests import ExtraTest, open_extra_tests
from ed_jax.data.images import ImagePipeline
from ed_jax.data.loader import Unaugmented, example_input
from ed_jax.data.spec import DataSpec, Form
from ed_jax.models.adapters import Adapter, adapt
from ed_jax.pretrained import Pretrained, open_pretrained
from ed_jax.tasks import checks, decided, reading
from ed_jax.tasks.build import KINDS, build_task
from ed_jax.tasks.start import StartingPoint, build_tokenizer
from ed_jax.tasks.task import Task


class Opened(NamedTuple):
    """The checkpoint and the data that were opened in order to resolve a run's settings."""

    pretrained: Pretrained | None
    spec: DataSpec
    dataset: Dataset
    pipeline: ImagePipeline
    example: np.ndarray
    notes: tuple[str, ...]


class Problem(NamedTuple):
    """A task with its data.

    Attributes:
      example: a batch of one input, as the loader gives them.
      start: the pretrained weights that it starts from.
      extra_tests: further test sets, with None for one that is absent.
      notes: what the user is told about keys that the checkpoint or the data has replaced.
    """

    task: Task
    dataset: Dataset
    pipeline: ImagePipeline
    example: np.ndarray
    start: StartingPoint | None
    extra_tests: dict[str, ExtraTest | None]
    notes: tuple[str, ...] = ()

    @property
    def absent_tests(self) -> list[str]:
        """The names of the further test sets that were not found."""
        return [name for name, test in self.extra_tests.items() if test is None]

    @property
    def unaugmented(self) -> Unaugmented:
        """The training inputs, as they are measured."""
        return Unaugmented(self.dataset.splits["train"], self.pipeline)

    def batch_shapes(self, size: int) -> dict[str, Any]:
        """Returns the shapes and types of a batch of `size` examples, as the loader gives it."""
        rows = {
            "inputs": self.example[0],
            "labels": jnp.asarray(self.dataset.splits["train"][0][1]),
        }
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype), rows)

    def describe(self) -> dict[str, Any]:
        """Returns what it takes to open a run's model without its data."""
        description = {
            "examples": {name: len(source) for name, source in self.dataset.splits.items()},
            "input_shape": self.example.shape[1:],
            "input_dtype": str(self.example.dtype),
            "num_classes": self.dataset.num_classes,
            "class_names": self.dataset.class_names,
        }
        if self.dataset.encoding:
            description["encoding"] = self.dataset.encoding
        return description


class Problems:
    """Builds problems, reading the same data and adapting the same model only once.

    `model`, `data`, `task` and `groups` are the arguments of `training.train_and_evaluate`.
    """

    def __init__(
        self, model: Any = None, data: Any = None, task: Any = None, groups: Any = None
    ) -> None:
        if groups is not None and data is None:
            raise InputError("groups= goes with data=; for a table, set data.group_column.")
        self.task_name = task if isinstance(task, str) else ""
        if self.task_name:
            task = None
        if task is not None and not (isinstance(task, type) and issubclass(task, Task)):
            raise InputError(
                f"task= takes a subclass of ed_jax.tasks.Task, or one of {', '.join(TASKS)}; "
                f"not {task!r}."
            )
        self.model = model
        self.data = data
        self.task = task
        self.groups = groups
        self.load: Callable[[DataSpec], Dataset] = functools.cache(self._load)
        self._adapt = functools.cache(self._adapted)

    def resolve(
        self,
        config: Settings,
        stored_keys: Mapping[str, Any] | None = None,
        num_devices: int | None = None,
    ) -> tuple[Settings, Opened]:
        """Fills in and checks a run's settings. This is the only place where they are filled in.

        Args:
          config: the settings as the user gave them.
          stored_keys: the dotted keys that a stored run decides, if this run resumes one.
          num_devices: if it is known, a batch that does not divide is refused before data is read.
        """
        config = override(config, stored_keys or {})
        config = override(config, decided.by_arguments(self.model, self.data, self.task_name))
        check_choice("task", config.task, TASKS)
        checks.check_arguments(
            config, has_groups=self.groups is not None, has_task_class=self.task is not None
        )
        task_class = self._task_class(config.task)
        config = override(config, decided.by_task(config, task_class))
        # Weights and data can take minutes to open, so the settings are checked before each.
        checks.check_settings(config, task_class)

        notes = []
        pretrained = None
        if config.model.pretrained:
            pretrained = open_pretrained(config.model.pretrained)
            pretrained = pretrained.at_image_size(config.data.image_size)
            values = decided.by_checkpoint(pretrained)
            notes += decided.notes_on_replaced(config, values, "To fit the pretrained weights")
            config = override(config, values)
            checks.check_settings(config, task_class)
        config = override(config, decided.preprocessing(config, pretrained))
        if num_devices is not None:
            check_divisible(config, num_devices)

        spec = build_data_spec(config, pretrained)
        spec = dataclasses.replace(spec, encoding=reading.inherited_encoding(config))
        dataset = self.load(spec)
        pipeline = build_pipeline(config)
        example = example_input(list(dataset.splits.values()), pipeline)[None]
        values = decided.by_data(config, dataset, example, passed_in_python=self.data is not None)
        if example.ndim > 2:  # Rows of features are not normalised in any case.
            notes += decided.notes_on_replaced(config, values, "As data= holds no 8-bit pixels")
        config = override(config, values)
        return config, Opened(pretrained, spec, dataset, pipeline, example, tuple(notes))

    def build(self, config: Settings, opened: Opened) -> tuple[Settings, Problem]:
        """Builds the problem from what `resolve` returns. The settings come back unchanged."""
        dataset, example, pretrained = opened.dataset, opened.example, opened.pretrained
        task = self.build_task(config, dataset.num_classes, example, pretrained, dataset.encoding)
        if config.eval.score:
            dataset = reading.with_main_score(dataset, config.eval.score, task)
        extra_tests, notes = _open_extra_tests(config, opened)
        dataset = dataclasses.replace(dataset, notes=(*dataset.notes, *notes))
        start = StartingPoint.of(config, pretrained, dataset.class_names) if pretrained else None
        if self.task or self.data is not None or isinstance(task.model, Adapter):
            checks.check_model(task, example, config)
        checks.check_anchors(config, dataset, task)
        problem = Problem(task, dataset, opened.pipeline, example, start, extra_tests, opened.notes)
        return config, problem

    def build_task(
        self,
        config: Settings,
        num_outputs: int,
        example: Any,
        pretrained: Pretrained | None,
        encoding: Any,
    ) -> Task:
        """Builds the task and its model, for inputs like the loader's `example`."""
        model = None
        if config.model.name not in MODELS:
            # Pixels are normalised before they reach the model.
            are_pixels = example.dtype == np.uint8 and example.ndim > 2
            dtype = np.dtype(np.float32) if are_pixels else example.dtype
            model = self._adapt(config.model.name, num_outputs, (2, *example.shape[1:]), dtype)
        return build_task(
            config, num_outputs, pretrained, model=model, task=self.task, encoding=encoding
        )

    def _task_class(self, name: str) -> type[Task]:
        return self.task or KINDS[name]

    def _adapted(self, name: str, num_outputs: int, shape: tuple[int, ...], dtype: Any) -> Adapter:
        """Wraps the model that was passed in Python, or else the factory that `name` names."""
        model = name if self.model is None else self.model
        if isinstance(model, str):
            if model == CUSTOM:
                raise InputError("That run's model was passed in Python; pass it again, as model=.")
            model = import_function(model)
        return adapt(model, num_outputs, jax.ShapeDtypeStruct(shape, dtype))

    def _load(self, spec: DataSpec) -> Dataset:
        task_class = self._task_class(spec.task)
        if self.data is None:
            dataset = reading.read_location(spec)
        else:
            dataset = reading.read_objects(self.data, self.groups, task_class, spec)
        if self.task is None and spec.task == "classification":
            return dataset  # For the built-in classifier, the kind of data decides the scores.
        return dataclasses.replace(
            dataset, scores=task_class.score_names, main_score=task_class.main_score
        )


def _open_extra_tests(
    config: Settings, opened: Opened
) -> tuple[dict[str, ExtraTest | None], Sequence[str]]:
    """Opens the further test sets, encoded as the training data is, and returns notes on them."""
    dataset = opened.dataset
    spec = dataclasses.replace(opened.spec, encoding=json.dumps(dataset.encoding))
    tests, notes = open_extra_tests(
        config.data.extra_tests, config.data.extra_path, dataset.class_names, spec
    )
    input_shape = opened.example.shape[1:]
    for test in tests.values():
        if test:
            example = example_input([test.source], opened.pipeline)
            check_input_shape(example, input_shape, test.source.describe(0), dataset.encoding)
    return tests, notes


def is_own_data(dataset: Dataset, stored: Mapping[str, str], overrides: Mapping[str, Any]) -> bool:
    """Whether `dataset` has the splits of a run with the `stored` fingerprint.

    Other splits are refused, unless the user's `overrides` ask for other data or other splits.
    """
    changed = [name for name in dataset.splits if dataset.fingerprint[name] != stored.get(name)]
    asks_for_data = any(key in overrides for key in ("data.path", "data.name", "data.max_length"))
    asks_for_split = "train" not in changed and any(key.endswith("_split") for key in overrides)
    if changed and not (asks_for_data or asks_for_split):
        raise InputError(
            f"The run's data has changed, or is split otherwise: its {changed[0]} split is not the "
            "one that it had, so training examples could be scored as held out. Restore the data, "
            "or name other data with --data."
        )
    return not changed


def build_data_spec(config: Settings, pretrained: Pretrained | None = None) -> DataSpec:
    """Builds the description of how the data is read and split, from the `data.*` keys."""
    tokenizer = build_tokenizer(config, pretrained)
    form = _synthetic_form(config) if config.data.name == "synthetic" else None
    keys = fields_of(DataSpec, config.data)
    return DataSpec(**keys, tokenizer=tokenizer, task=config.task, synthetic=form)


def _synthetic_form(config: Settings) -> Form:
    """Chooses the kind and the size of synthetic examples that suit the model."""
    batch_size = config.train.batch_size
    if config.model.name == "bert":
        return Form("texts", config.data.max_length, batch_size)
    if config.model.name in TOKEN_MODELS:
        return Form("symbols", 2, batch_size)
    if config.data.image_size:
        kind = "photos" if config.augment.inception_crop else "pixels"
        return Form(kind, config.data.image_size, batch_size)
    kind = "pixels" if config.model.name in ("vit", "resnet") else "features"
    return Form(kind, 32, batch_size)


def build_pipeline(config: Settings) -> ImagePipeline:
    """Builds the host's work on an image, from the `data.*` and `augment.*` keys."""
    keys = fields_of(ImagePipeline, config.data) | fields_of(ImagePipeline, config.augment)
    keys = {name: value for name, value in keys.items() if value is not None}
    needs_colour = config.model.pretrained and config.model.name not in TOKEN_MODELS
    return ImagePipeline(config.data.image_size, channels=3 if needs_colour else 0, **keys)


def check_input_shape(
    example: np.ndarray,
    shape: tuple[int, ...],
    origin: str,
    encoding: Mapping[str, Any] | None = None,
) -> None:
    """Refuses an input unlike those of a run with this shape and `Dataset.encoding`."""
    are_tokens = example.ndim == len(shape) == 2 and example.dtype.kind == "i"
    is_text = are_tokens and len(example) == shape[0] == 3  # BERT's three rows have any length.
    if example.shape != shape and not is_text:
        raise InputError(
            f"The model takes inputs of shape {list(shape)}, but {origin} has "
            f"{list(example.shape)}; use data like that it was trained on."
        )
    low, high = (encoding or {}).get("input_range", (0, 1))
    if example.dtype == np.uint8 and not 0 <= low <= high <= 1:
        raise InputError(
            f"The model was trained on values from {low:.3g} to {high:.3g}, but {origin} has 8-bit "
            "pixels. Scale them as the training data was, and pass floats."
        )
