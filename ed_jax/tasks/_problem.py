"""From settings, and whatever the user passes in Python, to a task with its data."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax import storage
from ed_jax.config._checks import check_config
from ed_jax.config._overrides import fields_of, override
from ed_jax.config._settings import CUSTOM, MODELS, TASKS, TOKEN_MODELS, Settings
from ed_jax.core.errors import InputError, check_choice
from ed_jax.data import datasets
from ed_jax.data.datasets import Dataset, DataSpec
from ed_jax.data.extra_tests import ExtraTest, open_extra_tests
from ed_jax.data.readers._objects import open_objects
from ed_jax.data.readers._synthetic import Form
from ed_jax.data.readers._table_files import table_suffix
from ed_jax.data.transforms.batches import example_input
from ed_jax.data.transforms.images import ImagePipeline, _check_readable
from ed_jax.models._adapters import Adapter, adapt, explaining, import_factory
from ed_jax.pretrained import Pretrained, open_pretrained
from ed_jax.regularizers import mixing
from ed_jax.tasks import fine_tuning
from ed_jax.tasks.building import _TASKS, build_task
from ed_jax.tasks.classification import Classification
from ed_jax.tasks.task import Embed, Task


class Problem(NamedTuple):
    """A task with its data.

    Attributes:
      example: a batch of one input, as the loader gives them.
      start: the pretrained weights that it starts from.
      extra_tests: further test sets, with None for one that is absent.
    """

    task: Task
    dataset: Dataset
    pipeline: ImagePipeline
    example: np.ndarray
    start: fine_tuning.StartingPoint | None
    extra_tests: dict[str, ExtraTest | None]


class Problems:
    """Builds problems, reading the same data and adapting the same model only once.

    `model`, `data` and `task` are those of `training.train_and_evaluate`.
    """

    def __init__(self, model: Any = None, data: Any = None, task: Any = None) -> None:
        self.name = task if isinstance(task, str) else ""
        task = None if self.name else task
        if task is not None and not (isinstance(task, type) and issubclass(task, Task)):
            raise InputError(
                f"task= takes a subclass of ed_jax.tasks.Task, or one of {', '.join(TASKS)}; "
                f"not {task!r}."
            )
        self.model, self.data, self.task = model, data, task
        self.load: Callable[[DataSpec], Dataset] = functools.cache(self._load)
        self._adapt = functools.cache(self._adapted)

    def resolve(self, config: Settings) -> tuple[Settings, Pretrained | None]:
        """Checks the settings, and sets those that the model and the data decide."""
        values: dict[str, Any] = {}
        if self.model is not None:
            values["model.name"] = self.model if isinstance(self.model, str) else CUSTOM
        if self.data is not None:
            values |= {"data.name": CUSTOM, "data.path": ""}
        config = override(config, values | ({"task": self.name} if self.name else {}))
        check_choice("task", config.task, TASKS)
        if self.task and config.task != "classification":
            raise InputError(f"Your own task takes the place of task={config.task}; unset that.")
        kind = self._kind(config.task)
        outputs = [name for name in ("ed", "measure") if getattr(config, name).output == "softmax"]
        config = override(config, {f"{name}.output": kind.output for name in outputs})
        labels = issubclass(kind, Classification)
        check_config(config, labels=labels)
        if config.train.label_smoothing and kind.training_targets is Task.training_targets:
            raise InputError("train.label_smoothing needs classes; unset it.")
        images = config.model.name in ("vit", "resnet") and not config.model.pretrained
        if images and table_suffix(storage.as_path(config.data.path)):
            raise InputError(
                f"{config.data.path} is a table, and a {config.model.name} takes images. Use "
                "--config=tabular, or for texts, which need a BERT, --config=glue_bert."
            )
        if not config.model.pretrained:
            return config, None
        if config.model.name not in MODELS:
            raise InputError("Your model loads its own weights; leave model.pretrained empty.")
        pretrained = open_pretrained(config.model.pretrained)
        config = fine_tuning.adapt_config(config, pretrained)
        check_config(config, labels=labels)
        return config, pretrained

    def build(self, config: Settings, pretrained: Pretrained | None) -> tuple[Settings, Problem]:
        """Reads the data of resolved settings, and sets those that depend on it."""
        spec = build_data_spec(config, pretrained)
        dataset, pipeline = self.load(spec), build_pipeline(config)
        if config.train.steps is None:
            examples = (config.train.epochs or 0) * len(dataset.splits["train"])
            steps = max(round(examples / config.train.batch_size), 1)
            config = override(config, {"train.steps": steps})
        example = example_input(list(dataset.splits.values()), pipeline)[None]
        if self.data is not None and example.dtype != np.uint8:  # They are no raw pixels.
            config = override(config, {"data.mean": 0.0, "data.std": 1.0})
        task = self.build_task(config, dataset.num_classes, example, pretrained, dataset.encoding)
        listing, root = config.data.extra_tests, config.data.extra_path
        encoded = dataclasses.replace(spec, encoding=json.dumps(dataset.encoding))
        notes = list(dataset.notes)
        tests = open_extra_tests(listing, root, dataset.class_names, encoded, _notes=notes)
        dataset = dataclasses.replace(dataset, notes=tuple(notes))
        for source in (test.source for test in tests.values() if test):
            other = example_input([source], pipeline)
            check_fits(other, example.shape[1:], source.describe(0), dataset.encoding)
        start = None
        if pretrained:
            start = fine_tuning.StartingPoint.of(config, pretrained, dataset.class_names)
        if self.task or self.data is not None or isinstance(task.model, Adapter):
            _check_model(task, example, config)
        return config, Problem(task, dataset, pipeline, example, start, tests)

    def build_task(
        self,
        config: Settings,
        num_outputs: int,
        example: Any,
        pretrained: Pretrained | None,
        encoding: Any,
    ) -> Task:
        """The task for inputs like the loader's `example`."""
        model, pixels = None, example.dtype == np.uint8 and example.ndim > 2
        if config.model.name not in MODELS:
            dtype = np.dtype(np.float32) if pixels else example.dtype
            model = self._adapt(config.model.name, num_outputs, (2, *example.shape[1:]), dtype)
        own = {"model": model, "task": self.task, "encoding": encoding}
        return build_task(config, num_outputs, pretrained, **own)

    def _kind(self, name: str) -> Any:
        return self.task or _TASKS[name][0]

    def _adapted(self, name: str, num_outputs: int, shape: tuple[int, ...], dtype: Any) -> Adapter:
        source = name if self.model is None else self.model
        if isinstance(source, str) and source == CUSTOM:
            raise InputError("That run's model was passed in Python; pass it again, as model=.")
        source = import_factory(source) if isinstance(source, str) else source
        return adapt(source, num_outputs, jax.ShapeDtypeStruct(shape, dtype))

    def _load(self, spec: DataSpec) -> Dataset:
        task = self._kind(spec.task)
        if self.data is None:
            dataset = datasets.load_dataset(spec)
            for source in dataset.splits.values():
                _check_readable(source)
        else:
            opened = open_objects(self.data, task.read_targets, spec.num_classes)
            catalog, width, digest, encoding = opened
            if "test" not in catalog.splits and spec.test_split == "test":
                spec = dataclasses.replace(spec, test_split="")  # Or validation would be taken.
            dataset = datasets._from_catalog(catalog, spec, width)
            dataset.fingerprint["the data"] = digest
            dataset.encoding.update(encoding)
        if self.task is None and spec.task == "classification":
            return dataset
        return dataclasses.replace(dataset, scores=task.score_names, main_score=task.main_score)


def _check_model(task: Task, example: np.ndarray, config: Settings) -> None:
    """Traces both modes on a batch of two."""
    inputs = jax.ShapeDtypeStruct((2, *example.shape[1:]), example.dtype)
    channels_first = example.ndim == 4 and example.shape[1] in (1, 3) and example.shape[3] > 4
    moved = config.augment.pad or config.augment.flip
    if channels_first and (moved or config.model.name in ("vit", "resnet", "clip")):
        raise InputError(
            f"The images have shape {list(example.shape[1:])}, but the built-in models and "
            "augment.* take [height, width, channels]; move the channels last."
        )
    with explaining(f"Models take a whole batch, and calling this one on {list(inputs.shape)}"):
        variables = task._shapes(inputs)
        points = jax.eval_shape(Embed(task), variables, inputs)
        trained, _ = jax.eval_shape(task.predict_training, variables, points, jax.random.key(0))
        found = trained, jax.eval_shape(task.predict, variables, points)
    for outputs in found:
        shape = list(outputs.shape) if hasattr(outputs, "shape") else f"a {type(outputs).__name__}"
        if shape != [2, task.num_outputs]:
            raise InputError(
                f"For 2 examples the model returns {shape}, but the data needs {task.num_outputs} "
                f"outputs for each: one array [2, {task.num_outputs}]. Change the model's last "
                "layer, or set data.num_classes."
            )
    if not jax.tree.leaves(variables["params"]):
        raise InputError("The model has no parameters to train.")
    if config.mixup.alpha and config.mixup.kind == "cutmix":
        mixing._check_images(points)
    blending = (
        config.ed.weight,
        config.measure.num_paths,
        config.mixup.alpha,
        config.jacobian.weight,
    )
    floats = all(jnp.issubdtype(x.dtype, jnp.floating) for x in jax.tree.leaves(points))
    if any(blending) and not floats:
        raise InputError(
            f"Inputs of type {example.dtype} cannot be interpolated. Convert features to floats; "
            "for token ids, give the model the methods embed(ids) and classify(embeddings)."
        )


def build_data_spec(config: Settings, pretrained: Pretrained | None = None) -> DataSpec:
    """What the `data.*` keys say of reading and splitting."""
    tokenizer = fine_tuning.build_tokenizer(config, pretrained)
    task = getattr(config, "task", DataSpec.task)
    form = _synthetic_form(config) if config.data.name == "synthetic" else None
    keys = fields_of(DataSpec, config.data)
    return DataSpec(**keys, tokenizer=tokenizer, task=task, synthetic=form)


def _synthetic_form(config: Settings) -> Form:
    name, side = config.model.name, config.data.image_size
    if name in TOKEN_MODELS:
        kind, size = ("texts", config.data.max_length) if name == "bert" else ("symbols", 2)
    elif side:
        kind, size = "photos" if config.augment.inception_crop else "pixels", side
    else:
        kind, size = "pixels" if name in ("vit", "resnet") else "features", 32
    return Form(kind, size, config.train.batch_size)


def build_pipeline(config: Settings) -> ImagePipeline:
    """What the `data.*` and `augment.*` keys say of the host's work on an image."""
    keys = fields_of(ImagePipeline, config.data) | fields_of(ImagePipeline, config.augment)
    colour = config.model.pretrained and config.model.name not in TOKEN_MODELS
    return ImagePipeline(config.data.image_size, channels=3 if colour else 0, **keys)


def check_fits(
    example: np.ndarray,
    shape: tuple[int, ...],
    origin: str,
    encoding: Mapping[str, Any] | None = None,
) -> None:
    """Refuses an input unlike those of a run with this shape and `Dataset.encoding`."""
    tokens = example.ndim == len(shape) == 2 and example.dtype.kind == "i"
    text = tokens and len(example) == shape[0] == 3  # It may have any length.
    if example.shape != shape and not text:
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
