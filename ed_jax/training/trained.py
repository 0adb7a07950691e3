"""Opens a run folder's model, for a notebook or for a new run."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from ed_jax import storage
from ed_jax.config import Config
from ed_jax.config.keys import MODELS
from ed_jax.config.load import resolve
from ed_jax.core.errors import InputError
from ed_jax.core.outputs import activate
from ed_jax.data import raw
from ed_jax.data.images import ImagePipeline
from ed_jax.data.readers.conversions import as_inputs, columns_of
from ed_jax.data.targets import Scaling
from ed_jax.pretrained import Pretrained, open_pretrained
from ed_jax.runs import checkpoints
from ed_jax.runs.folder import RESULTS_FILE, changed_code, read_supervised
from ed_jax.tasks.classification import Classification
from ed_jax.tasks.problem import Problems, build_pipeline, check_input_shape
from ed_jax.tasks.start import FOLDER, build_tokenizer
from ed_jax.tasks.task import Task, Variables
from ed_jax.training.behaviour import model_behaviour
from ed_jax.training.own import identify_model
from ed_jax.training.trainable import build_trainable

_BATCH_SIZE = 64


@functools.partial(jax.jit, static_argnames="task")
def _outputs(task: Task, variables: Variables, inputs: jax.Array, temperature: float) -> jax.Array:
    outputs = task.predict(variables, task.points(variables, inputs)) / temperature
    # A user's task inherits `softmax` as its output, although it may have no classes.
    if task.output == "softmax" and not isinstance(task, Classification):
        return activate(outputs, "raw")
    return activate(outputs, task.output)


def _in_batches(inputs: Any) -> Iterator[Any]:
    for start in range(0, len(inputs), _BATCH_SIZE):
        yield inputs[start : start + _BATCH_SIZE]


@dataclasses.dataclass(frozen=True, eq=False)
class TrainedRun:
    """A model with its weights, computing in float32.

    `run.apply(run.variables, run.preprocess(inputs))` gives logits, and `run.apply` with
    `run.variables` are what `estimate_ed` takes. `predict` divides a classifier's logits by
    `temperature`, which the run fitted on its validation split.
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
    temperature: float = 1.0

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
        """Returns probabilities in the order of `class_names`, or values in the targets' units.

        It takes any number of the inputs that `preprocess` takes, and returns `[n, outputs]`.
        `check_pixels` refuses floats that lie far outside [0, 1].
        """
        if isinstance(inputs, str | os.PathLike) or not len(inputs):
            raise InputError("Give a batch of inputs, such as a list, even for one.")
        is_table = "columns" in self.encoding or columns_of(inputs)
        takes_pixels = self.task.pixels is not None and len(self.input_shape) > 1
        expects_unit_range = takes_pixels and "input_range" not in self.encoding
        outputs = []
        pieces = [inputs] if is_table else _in_batches(inputs)
        for piece in pieces:
            batch = as_inputs(self._inputs(piece), "the batch")
            if check_pixels and expects_unit_range:
                self.check(batch, "the input")
                raw.check_pixels(batch)
            outputs.append(self.outputs(batch))
        return np.concatenate(outputs)

    def outputs(self, rows: np.ndarray) -> np.ndarray:
        """Returns what `predict` does, for inputs that are already as the loader gives them."""
        self.check(rows, "the input")
        pieces = []
        for batch in _in_batches(rows):
            # Padding to a power of two keeps the number of compiled programs small.
            padded_size = 1 << (len(batch) - 1).bit_length()
            padded = np.resize(batch, (padded_size, *batch.shape[1:]))
            predicted = _outputs(self.task, self.variables, padded, self.temperature)
            pieces.append(np.asarray(predicted)[: len(batch)])
        outputs = np.concatenate(pieces)
        scaling = Scaling.stored(self.encoding, "targets")
        return scaling.undo(outputs) if scaling else outputs

    def check(self, batch: np.ndarray, origin: str) -> None:
        """Refuses a batch of the loader's that is unlike the run's own. `origin` names it."""
        check_input_shape(batch[0], self.input_shape, origin, self.encoding)
        raw.check_texts(batch, self.encoding, origin)

    def _inputs(self, given: Any) -> Any:
        """Brings a user's texts, images or rows into the form in which the loader gives them."""
        # Anything but an array of numbers may hold texts: objects, or NumPy's two string types.
        if self._tokenizer and getattr(given, "dtype", np.dtype(object)).kind in "OUT":
            return self._tokenizer(raw.prepare_texts(given, self.encoding))
        if len(self.input_shape) == 3:
            return raw.prepare_images(given, self.pipeline)
        return raw.prepare_rows(given, self.encoding)

    @functools.cached_property
    def output_names(self) -> list[str]:
        """The name of each output. An output beyond the data's classes goes by its number."""
        return [*self.class_names, *map(str, range(len(self.class_names), self.task.num_outputs))]

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return build_tokenizer(resolve(self.config), self.pretrained)

    @functools.cached_property
    def pipeline(self) -> ImagePipeline:
        """How evaluation prepares images. A run on square arrays resizes images to their size."""
        pipeline = build_pipeline(resolve(self.config))
        if len(self.input_shape) != 3:
            return pipeline
        height, width, channels = self.input_shape
        size = pipeline.size
        if not size and height == width and channels in (1, 3):
            size = height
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
      task: for a run of your own task: the same subclass of `Task`.
      sharding: where to put the variables; by default on the first local device.
    """
    folder = storage.as_path(workdir)
    config, record = read_supervised(folder)
    dataset = record["dataset"]
    step = checkpoints.choose_step(folder, step)
    fingerprint = dataset["fingerprint"]
    is_custom_model = config.model.name not in MODELS
    if is_custom_model and model is None:
        raise InputError(
            f"{folder} holds a user's own model ({config.model.name!r}), and opening a run "
            "imports no code. Pass that model: model= in Python, or --model=package.module:factory."
        )
    stored_task = fingerprint.get("the task")
    if stored_task != getattr(task, "__name__", None):
        raise InputError(f"{folder} was trained with task={stored_task}; pass the same.")

    pretrained = open_pretrained(folder / FOLDER) if config.model.pretrained else None
    example = jax.ShapeDtypeStruct((1, *dataset["input_shape"]), dataset["input_dtype"])
    encoding = dataset.get("encoding", {})
    problems = Problems(model, task=task)
    built = problems.build_task(
        resolve(config), dataset["num_classes"], example, pretrained, encoding
    )
    built = built.in_float32()
    if is_custom_model:
        other_shapes = identify_model(built)["the model"] != fingerprint["the model"]
        if other_shapes or changed_code(record, model_behaviour(built, example)):
            raise InputError(f"{folder} holds another model than the one passed; pass its own.")

    trainable = build_trainable(resolve(config), built)
    shapes = jax.eval_shape(trainable.start, built.shapes(example), jax.random.key(0))
    stored = checkpoints.read_variables(folder, step, checkpoints.placed(shapes, sharding))
    return TrainedRun(
        config=config,
        step=step,
        task=built,
        variables=trainable.for_evaluation(stored),
        class_names=tuple(dataset["class_names"]),
        input_shape=example.shape[1:],
        pretrained=pretrained,
        encoding=encoding,
        fingerprint=fingerprint,
        temperature=_stored_temperature(folder, step) if record["calibrated"] else 1.0,
    )


def _stored_temperature(folder: epath.Path, step: int) -> float:
    """Reads the temperature that a run fitted at this step. It is 1 if the run fitted none."""
    for path in (folder / RESULTS_FILE, folder / f"results_at_step_{step}.json"):
        results = storage.read_json(path) if path.exists() else {}
        if results.get("step") == step:
            return results.get("temperature") or 1.0
    return 1.0
