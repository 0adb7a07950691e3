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
from ed_jax.config.checks import check_config
from ed_jax.config.keys import CUSTOM, MODELS, TASKS, TOKEN_MODELS, Settings
from ed_jax.config.load import fields_of, override
from ed_jax.config.parts import import_function
from ed_jax.core.checks.arguments import refuse_unreachable
from ed_jax.core.errors import InputError, check_choice
from ed_jax.data import datasets
from ed_jax.data.datasets import Dataset
from ed_jax.data.extra_tests import ExtraTest, open_extra_tests
from ed_jax.data.images import ImagePipeline, check_readable
from ed_jax.data.loader import Unaugmented, example_input
from ed_jax.data.readers.objects import open_objects
from ed_jax.data.sources import sample
from ed_jax.data.spec import DataSpec, Form
from ed_jax.data.tables.files import table_suffix
from ed_jax.data.targets import labels_of
from ed_jax.models.adapters import Adapter, adapt
from ed_jax.pretrained import Pretrained, open_pretrained
from ed_jax.runs.folder import CONFIG_FILE, read_supervised
from ed_jax.tasks.build import KINDS, build_task, check_model
from ed_jax.tasks.classification import Classification
from ed_jax.tasks.start import StartingPoint, adapt_config, build_tokenizer
from ed_jax.tasks.task import Task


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
    start: StartingPoint | None
    extra_tests: dict[str, ExtraTest | None]

    @property
    def absent_tests(self) -> list[str]:
        """The names of the further test sets that were not found."""
        return [name for name, test in self.extra_tests.items() if test is None]

    @property
    def unaugmented(self) -> Unaugmented:
        """The training inputs, as they are measured."""
        return Unaugmented(self.dataset.splits["train"], self.pipeline)

    def batch_shapes(self, size: int) -> dict[str, Any]:
        """Those of the loader's batch."""
        rows = {
            "inputs": self.example[0],
            "labels": jnp.asarray(self.dataset.splits["train"][0][1]),
        }
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype), rows)

    def describe(self) -> dict[str, Any]:
        """What it takes to open a run's model without its data."""
        dataset = self.dataset
        return {
            "examples": {name: len(source) for name, source in dataset.splits.items()},
            "input_shape": self.example.shape[1:],
            "input_dtype": str(self.example.dtype),
            "num_classes": dataset.num_classes,
            "class_names": dataset.class_names,
        } | ({"encoding": dataset.encoding} if dataset.encoding else {})


class Problems:
    """Builds problems, reading the same data and adapting the same model only once.

    `model`, `data`, `task` and `groups` are those of `training.train_and_evaluate`.
    """

    def __init__(
        self, model: Any = None, data: Any = None, task: Any = None, groups: Any = None
    ) -> None:
        if groups is not None and data is None:
            raise InputError("groups= goes with data=; for a table, set data.group_column.")
        self.name = task if isinstance(task, str) else ""
        task = None if self.name else task
        if task is not None and not (isinstance(task, type) and issubclass(task, Task)):
            raise InputError(
                f"task= takes a subclass of ed_jax.tasks.Task, or one of {', '.join(TASKS)}; "
                f"not {task!r}."
            )
        self.model, self.data, self.task, self.groups = model, data, task, groups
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
        data = config.data
        if data.split == "random" and (
            data.group_column or data.time_column or self.groups is not None
        ):
            raise InputError("data.split=random ignores groups and time; set it to auto.")
        if self.task and config.task != "classification":
            raise InputError(f"Your own task takes the place of task={config.task}; unset that.")
        kind = self._kind(config.task)
        outputs = [name for name in ("ed", "measure") if getattr(config, name).output == "auto"]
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
        config = adapt_config(config, pretrained)
        check_config(config, labels=labels)
        return config, pretrained

    def build(self, config: Settings, pretrained: Pretrained | None) -> tuple[Settings, Problem]:
        """Reads the data of resolved settings, and sets those that depend on it."""
        spec = dataclasses.replace(build_data_spec(config, pretrained), encoding=_inherited(config))
        dataset, pipeline = self.load(spec), build_pipeline(config)
        if config.train.steps is None:
            examples = (config.train.epochs or 0) * len(dataset.splits["train"])
            steps = max(round(examples / config.train.batch_size), 1)
            config = override(config, {"train.steps": steps})
        example = example_input(list(dataset.splits.values()), pipeline)[None]
        if self.data is not None and example.dtype != np.uint8:  # They are no raw pixels.
            config = override(config, {"data.mean": 0.0, "data.std": 1.0})
        task = self.build_task(config, dataset.num_classes, example, pretrained, dataset.encoding)
        if score := config.eval.score:
            check_choice("eval.score", score, sorted({*dataset.scores, *task.further_scores}))
            scores = tuple(dict.fromkeys([*dataset.scores, score]))
            dataset = dataclasses.replace(dataset, scores=scores, main_score=score)
        listing, root = config.data.extra_tests, config.data.extra_path
        encoded = dataclasses.replace(spec, encoding=json.dumps(dataset.encoding))
        tests, notes = open_extra_tests(listing, root, dataset.class_names, encoded)
        dataset = dataclasses.replace(dataset, notes=(*dataset.notes, *notes))
        for source in (test.source for test in tests.values() if test):
            other = example_input([source], pipeline)
            check_input_shape(other, example.shape[1:], source.describe(0), dataset.encoding)
        start = None
        if pretrained:
            start = StartingPoint.of(config, pretrained, dataset.class_names)
        if self.task or self.data is not None or isinstance(task.model, Adapter):
            check_model(task, example, config)
        train, ed = dataset.splits["train"], config.ed
        if ed.weight and ed.anchored and ed.anchors == "targets" and np.ndim(train[0][1]):
            # In the compiled step, such targets would only make the loss NaN.
            refuse_unreachable(labels_of(sample(train, 1000)), None, (task.num_outputs,), ed.output)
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
        return self.task or KINDS[name]

    def _adapted(self, name: str, num_outputs: int, shape: tuple[int, ...], dtype: Any) -> Adapter:
        source = name if self.model is None else self.model
        if isinstance(source, str) and source == CUSTOM:
            raise InputError("That run's model was passed in Python; pass it again, as model=.")
        source = import_function(source) if isinstance(source, str) else source
        return adapt(source, num_outputs, jax.ShapeDtypeStruct(shape, dtype))

    def _load(self, spec: DataSpec) -> Dataset:
        task = self._kind(spec.task)
        if self.data is None:
            dataset = datasets.load_dataset(spec)
            for source in dataset.splits.values():
                check_readable(source)
        else:
            opened = open_objects(self.data, task.read_targets, spec, self.groups)
            catalog, width, digest, encoding = opened
            if "test" not in catalog.splits and spec.test_split == "test":
                spec = dataclasses.replace(spec, test_split="")  # Or validation would be taken.
            dataset = datasets.from_catalog(catalog, spec, width)
            dataset.fingerprint["the data"] = digest
            dataset.encoding.update(encoding)
        if self.task is None and spec.task == "classification":
            return dataset
        return dataclasses.replace(dataset, scores=task.score_names, main_score=task.main_score)


def is_own_data(dataset: Dataset, stored: Mapping[str, str], overrides: Mapping[str, Any]) -> bool:
    """Whether a run's splits were rebuilt. Others are refused, unless other data was asked for."""
    changed = [name for name in dataset.splits if dataset.fingerprint[name] != stored.get(name)]
    other = {"data.path", "data.name", "data.max_length"} & set(overrides)
    resplit = "train" not in changed and any(key.endswith("_split") for key in overrides)
    if changed and not (other or resplit):
        raise InputError(
            f"The run's data has changed, or is split otherwise: its {changed[0]} split is not the "
            "one that it had, so training examples could be scored as held out. Restore the data, "
            "or name other data with --data."
        )
    return not changed


def _inherited(config: Settings) -> str:
    """The encoding of the run in `init_from`, whose weights expect their inputs in that form."""
    folder = storage.as_path(config.init_from)
    if not config.init_from or not (folder / CONFIG_FILE).exists():
        return ""
    source, record = read_supervised(folder)
    encoding = dict(record["dataset"].get("encoding", {}))
    if (source.task, source.data.label_column) != (config.task, config.data.label_column):
        encoding.pop("targets", None)
        encoding["spaced_tags"] = True
    return json.dumps(encoding)


def build_data_spec(config: Settings, pretrained: Pretrained | None = None) -> DataSpec:
    """What the `data.*` keys say of reading and splitting."""
    tokenizer = build_tokenizer(config, pretrained)
    form = _synthetic_form(config) if config.data.name == "synthetic" else None
    keys = fields_of(DataSpec, config.data)
    return DataSpec(**keys, tokenizer=tokenizer, task=config.task, synthetic=form)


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


def check_input_shape(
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
