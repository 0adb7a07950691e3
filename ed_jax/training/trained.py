"""Opens a run folder's model or a pretrained one, for a notebook or for a new run."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax import storage
from ed_jax.config import Config, default_config, flatten, override
from ed_jax.config.keys import MODELS
from ed_jax.config.load import resolve
from ed_jax.core.errors import InputError
from ed_jax.core.outputs import activate
from ed_jax.data import raw
from ed_jax.data.classes import outputs_for
from ed_jax.data.images import ImagePipeline
from ed_jax.data.readers.objects import as_inputs, columns_of
from ed_jax.data.targets import Scaling
from ed_jax.pretrained import Pretrained, open_pretrained
from ed_jax.runs import checkpoints
from ed_jax.runs.folder import changed_code, read_supervised
from ed_jax.tasks.build import build_task
from ed_jax.tasks.classification import Classification
from ed_jax.tasks.problem import Problems, build_pipeline, check_input_shape
from ed_jax.tasks.start import (
    FOLDER,
    StartingPoint,
    adapt_config,
    build_tokenizer,
    carry_over,
    describe,
    matching_rows,
)
from ed_jax.tasks.task import Task, Variables
from ed_jax.training.behaviour import model_behaviour
from ed_jax.training.own import identify_model

_BATCH_SIZE = 64


@functools.partial(jax.jit, static_argnames="task")
def _outputs(task: Task, variables: Variables, inputs: jax.Array) -> jax.Array:
    outputs = task.predict(variables, task.points(variables, inputs))
    classes = isinstance(task, Classification)
    return activate(outputs, task.output if classes or task.output != "softmax" else "raw")


@dataclasses.dataclass(frozen=True, eq=False)
class TrainedRun:
    """A model with its weights, computing in float32.

    `run.apply(run.variables, run.preprocess(inputs))` gives logits, and `run.apply` with
    `run.variables` are what `estimate_ed` takes.
    """

    config: Config = dataclasses.field(repr=False)
    step: int
    task: Task
    variables: Variables = dataclasses.field(repr=False)
    class_names: tuple[str, ...] = dataclasses.field(repr=False)
    input_shape: tuple[int, ...] = ()
    pretrained: Pretrained | None = dataclasses.field(default=None, repr=False)
    encoding: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    fingerprint: dict[str, str] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def model(self) -> Any:
        """The Linen module, or an NNX or Equinox model that holds the trained weights."""
        return self.task.adapter.module(self.variables)

    @property
    def params(self) -> Any:
        """The trained weights, as a nested dict."""
        return self.variables["params"]

    def preprocess(self, images: Any) -> Any:
        """Maps inputs into the space where paths are drawn, as the run's evaluation did.

        It takes images `[n, height, width, channels]`, which are uint8 or floats in [0, 1], or a
        list of images or of their files. They are resized and cropped, unless they are an array of
        the model's own shape. It takes token ids, or for a BERT a list of texts or of pairs. And it
        takes a table as a data frame, a dict of columns, or rows in the columns' order.
        """
        return self.task.embed(self.variables, self.task.prepare(jnp.asarray(self._inputs(images))))

    def predict(self, inputs: Any, *, check_pixels: bool = True) -> np.ndarray:
        """Probabilities in the order of `class_names`, or values in their units: `[n, outputs]`.

        It takes what `preprocess` takes, and any number of them. `check_pixels` refuses floats that
        lie far outside [0, 1].
        """
        if isinstance(inputs, str | os.PathLike) or not len(inputs):
            raise InputError("Give a batch of inputs, such as a list, even for one.")
        whole = "columns" in self.encoding or columns_of(inputs)
        pixels = self.task.pixels is not None and len(self.input_shape) > 1
        pieces = (inputs[i : i + _BATCH_SIZE] for i in range(0, len(inputs), _BATCH_SIZE))
        parts = []
        for part in [inputs] if whole else pieces:
            batch = as_inputs(self._inputs(part), "the batch")
            if check_pixels and pixels and "input_range" not in self.encoding:
                self.check(batch, "the input")
                raw.check_pixels(batch)
            parts.append(self.outputs(batch))
        return np.concatenate(parts)

    def outputs(self, rows: np.ndarray) -> np.ndarray:
        """`predict`, for inputs that are already as the loader gives them."""
        self.check(rows, "the input")
        parts = []
        for batch in np.split(rows, range(_BATCH_SIZE, len(rows), _BATCH_SIZE)):
            padded = np.resize(batch, (1 << (len(batch) - 1).bit_length(), *batch.shape[1:]))
            parts.append(np.asarray(_outputs(self.task, self.variables, padded))[: len(batch)])
        scaling, outputs = Scaling.stored(self.encoding, "targets"), np.concatenate(parts)
        return scaling.undo(outputs) if scaling else outputs

    def check(self, batch: np.ndarray, origin: str) -> None:
        """Refuses a batch of the loader's that is unlike the run's own. `origin` names it."""
        check_input_shape(batch[0], self.input_shape, origin, self.encoding)
        raw.check_texts(batch, self.encoding, origin)

    def _inputs(self, given: Any) -> Any:
        if self._tokenizer and getattr(given, "dtype", np.dtype(object)).kind in "OUT":
            return self._tokenizer(raw.prepare_texts(given, self.encoding))
        if len(self.input_shape) == 3:
            return raw.prepare_images(given, self.pipeline)
        return raw.prepare_rows(given, self.encoding)

    @functools.cached_property
    def output_names(self) -> list[str]:
        """An output beyond the data's classes goes by its number."""
        return [*self.class_names, *map(str, range(len(self.class_names), self.task.num_outputs))]

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return build_tokenizer(resolve(self.config), self.pretrained)

    @functools.cached_property
    def pipeline(self) -> ImagePipeline:
        """That of evaluation. A run on square arrays resizes other images to their size."""
        pipeline = build_pipeline(resolve(self.config))
        if len(self.input_shape) != 3:
            return pipeline
        height, width, channels = self.input_shape
        size = pipeline.size or height * (height == width and channels in (1, 3))
        return dataclasses.replace(pipeline, size=size, channels=channels)

    @property
    def apply(self) -> Callable[[Variables, Any], jax.Array]:
        """`apply(variables, inputs)`: logits for preprocessed inputs, without dropout."""
        return self.task.predict


def load_run(
    workdir: storage.PathLike,
    step: int | None = None,
    *,
    model: Any = None,
    task: type[Task] | None = None,
    sharding: jax.sharding.Sharding | None = None,
) -> TrainedRun:
    """Loads a run's model and variables. It needs no data, and changes nothing in the folder.

    Args:
      workdir: a run folder, local or `gs://`. The run may still be going.
      step: which kept checkpoint; by default the last.
      model: for a run of your own model: the same model or factory, or `package.module:factory`.
        Code that the folder names is never imported.
      task: likewise, for a run of your own task.
      sharding: where to put the variables; by default on the first local device.
    """
    folder = storage.as_path(workdir)
    config, record = read_supervised(folder)
    dataset, step = record["dataset"], checkpoints.choose_step(folder, step)
    stored, own = dataset["fingerprint"], config.model.name not in MODELS
    if own and model is None:
        raise InputError(
            f"{folder} holds a user's own model ({config.model.name!r}), and opening a run "
            "imports no code. Pass that model: model= in Python, or --model=package.module:factory."
        )
    if stored.get("the task") != getattr(task, "__name__", None):
        raise InputError(f"{folder} was trained with task={stored.get('the task')}; pass the same.")
    pretrained = open_pretrained(folder / FOLDER) if config.model.pretrained else None
    example = jax.ShapeDtypeStruct((1, *dataset["input_shape"]), dataset["input_dtype"])
    problems, width = Problems(model, task=task), dataset["num_classes"]
    encoding = dataset.get("encoding", {})
    built = problems.build_task(resolve(config), width, example, pretrained, encoding).in_float32()
    if own:
        other_shapes = identify_model(built)["the model"] != stored["the model"]
        if other_shapes or changed_code(record, model_behaviour(built, example)):
            raise InputError(f"{folder} holds another model than the one passed; pass its own.")
    variables = checkpoints.read_variables(
        folder, step, checkpoints.placed(built.shapes(example), sharding)
    )
    class_names = tuple(dataset["class_names"])
    return TrainedRun(
        config, step, built, variables, class_names, example.shape[1:], pretrained, encoding, stored
    )


def load_pretrained(
    name: storage.PathLike, *, classes: Sequence[str] = (), config: Config | None = None
) -> TrainedRun:
    """Loads a pretrained model by Hugging Face name or folder, in the form of a run.

    An encoder without a head gives its pooled features, to be measured with `output="raw"`.

    Args:
      name: a timm ResNet, or a transformers ViT, CLIP or BERT.
      classes: the names for CLIP's zero-shot head. Without them it has no head.
      config: for keys such as `model.prompts`.
    """
    pretrained = open_pretrained(name)
    config = override(config or default_config(), {"model.pretrained": name})
    config, images = adapt_config(config, pretrained), pretrained.images
    shape = (*[config.data.image_size] * 2, 3) if images else (3, config.data.max_length)
    if classes or pretrained.kind != "clip":
        variables = StartingPoint.of(resolve(config), pretrained, classes).variables()
    else:
        variables = pretrained.variables()
    params, headless = variables["params"], "head" not in variables["params"]
    if headless:
        config = override(config, {"task": "regression"})
        example = jax.ShapeDtypeStruct((1, *shape), np.float32 if images else np.int32)
        layers = build_task(resolve(config), 1, pretrained).shapes(example)["params"]
        for layer in layers.keys() - params.keys():  # Each passes its inputs on.
            width = layers[layer]["kernel"].shape[0]
            params[layer] = {"kernel": np.eye(width, dtype="f"), "bias": np.zeros(width, "f")}
    count = len(params["head"]["bias"])
    names = classes if pretrained.kind == "clip" else pretrained.class_names(count)
    names = () if headless else tuple(map(str, names))
    task, weights = build_task(resolve(config), count, pretrained), jax.device_put(variables)
    return TrainedRun(config, 0, task.in_float32(), weights, names, shape, pretrained)


def inherit_variables(
    workdir: storage.PathLike,
    fresh: Variables,
    kind: str,
    classes: Sequence[str],
    say: Callable[[str], None],
    **own: Any,
) -> Variables:
    """Another run's variables in place of `fresh`. In the head, classes carry over by name.

    `kind` and `classes` are the new run's `task` and class names. `own` goes to `load_run`.
    """
    run = load_run(workdir, sharding=jax.tree.leaves(fresh)[0].sharding, **own)
    variables = run.variables
    old, new = (flatten(jax.tree.map(jnp.shape, tree)) for tree in (variables, fresh))
    different = [key for key in sorted({*old, *new}) if old.get(key) != new.get(key)]
    for key in different:
        if not key.startswith("params.head."):
            raise InputError(
                f"init_from={workdir} is another model: {key} has shape {old.get(key)} there "
                f"and {new.get(key)} here. Use the same model.* keys and image size."
            )
    if "params.head.bias" in old and "params.head.bias" in new and classes:
        heads = variables["params"]["head"], fresh["params"]["head"]
        widths = new["params.head.bias"][0], old["params.head.bias"][0]
        rows = matching_rows(classes, run.class_names, widths)
        rows = rows if kind == run.config.task else [None] * len(rows)
        variables["params"]["head"] = carry_over(*heads, rows)
        say(describe(rows, str(workdir)))
    elif different:
        variables["params"]["head"] = fresh["params"]["head"]
    elif classes and outputs_for(classes, run.class_names) != list(range(len(classes))):
        say(f"The outputs of {workdir} stand for other classes, and are trained anew from there.")
    return variables
