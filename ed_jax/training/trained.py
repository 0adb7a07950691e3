"""Opens a run folder's model or a pretrained one, for a notebook or for a new run."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax import storage
from ed_jax.config import Config, default_config, flatten, override
from ed_jax.config._overrides import resolve
from ed_jax.config._settings import MODELS
from ed_jax.core._outputs import activate
from ed_jax.core.errors import InputError
from ed_jax.data._targets import Scaling
from ed_jax.pretrained import Pretrained, open_pretrained
from ed_jax.runs import _programs, checkpoints, run_folder
from ed_jax.tasks import fine_tuning
from ed_jax.tasks._problem import Problems
from ed_jax.tasks.building import build_task
from ed_jax.tasks.task import Predict, Task, Variables
from ed_jax.training._user import identify_model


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

    @property
    def model(self) -> Any:
        """The Linen module, or an NNX or Equinox model that holds the trained weights."""
        return self.task._adapter.module(self.variables)

    @property
    def params(self) -> Any:
        """The trained weights, as a nested dict."""
        return self.variables["params"]

    def preprocess(self, images: Any) -> Any:
        """Maps inputs into the space where paths are drawn.

        It normalises images `[n, height, width, channels]`, which are uint8 or floats in
        [0, 1]. It embeds token ids, and for a BERT a list of texts or of pairs.
        """
        tokenizer = fine_tuning.build_tokenizer(resolve(self.config), self.pretrained)
        inputs = tokenizer(images) if tokenizer and isinstance(images, Sequence) else images
        if scaling := Scaling.stored(self.encoding, "inputs"):
            inputs = scaling.apply(inputs)
        return self.task.embed(self.variables, self.task.prepare(jnp.asarray(inputs)))

    def predict(self, inputs: Any) -> np.ndarray:
        """Probabilities, or values in the targets' own units, for what `preprocess` takes."""
        outputs = self.apply(self.variables, self.preprocess(inputs))
        scaling = Scaling.stored(self.encoding, "targets")
        return scaling.undo(outputs) if scaling else np.asarray(activate(outputs, self.task.output))

    @property
    def apply(self) -> Predict:
        """`apply(variables, inputs)`: logits for preprocessed inputs, without dropout."""
        return Predict(self.task)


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
    config, record = run_folder.classifier_config(folder), run_folder.read_record(folder)
    dataset, step = record["dataset"], checkpoints.choose_step(folder, step)
    stored, own = dataset["fingerprint"], config.model.name not in MODELS
    if own and model is None:
        raise InputError(
            f"{folder} holds a user's own model ({config.model.name!r}), and opening a run "
            "imports no code. Pass that model: model= in Python, or --model=package.module:factory."
        )
    if stored.get("the task") != getattr(task, "__name__", None):
        raise InputError(f"{folder} was trained with task={stored.get('the task')}; pass the same.")
    pretrained = open_pretrained(folder / fine_tuning.FOLDER) if config.model.pretrained else None
    example = jax.ShapeDtypeStruct((1, *dataset["input_shape"]), dataset["input_dtype"])
    problems, width = Problems(model, task=task), dataset["num_classes"]
    encoding = dataset.get("encoding", {})
    built = problems.build_task(resolve(config), width, example, pretrained, encoding).in_float32()
    if own:
        shapes, programs = identify_model(built, example)
        changed = _programs.changed(record["programs"], _programs.in_this_environment(programs))
        if changed or shapes["the model"] != stored["the model"]:
            raise InputError(f"{folder} holds another model than the one passed; pass its own.")
    variables = checkpoints.read_variables(
        folder, step, checkpoints.placed(built._shapes(example), sharding)
    )
    class_names = tuple(dataset["class_names"])
    return TrainedRun(
        config, step, built, variables, class_names, example.shape[1:], pretrained, encoding
    )


def load_pretrained(
    name: storage.PathLike, *, classes: Sequence[str] = (), config: Config | None = None
) -> TrainedRun:
    """Loads a pretrained classifier by Hugging Face name or folder, in the form of a run.

    Args:
      name: a timm ResNet, or a transformers ViT, CLIP, or BERT with a classification head.
      classes: the names for CLIP's zero-shot head.
      config: for keys such as `model.prompts`.
    """
    pretrained = open_pretrained(name)
    if pretrained.kind == "clip" and not classes:
        raise InputError("CLIP classifies by its classes' names; give data with named classes.")
    config = override(config or default_config(), {"model.pretrained": name})
    config = fine_tuning.adapt_config(config, pretrained)
    variables = fine_tuning.StartingPoint.of(resolve(config), pretrained, classes).variables()
    if "head" not in variables["params"]:
        raise InputError(
            f"{name} has no classification head; fine-tune it with model.pretrained, and use "
            "that run."
        )
    count, side = len(variables["params"]["head"]["bias"]), config.data.image_size
    labels = pretrained.files.json("config.json").get("id2label") or {}
    names = classes if pretrained.kind == "clip" else [labels.get(str(i), i) for i in range(count)]
    shape = (side, side, 3) if side else (3, config.data.max_length)
    task, weights = build_task(resolve(config), count, pretrained), jax.device_put(variables)
    return TrainedRun(
        config, 0, task.in_float32(), weights, tuple(map(str, names)), shape, pretrained
    )


def inherit_variables(workdir: storage.PathLike, fresh: Variables, **own: Any) -> Variables:
    """Another run's variables in place of `fresh`. A head of another width stays fresh.

    `own` goes to `load_run`.
    """
    variables = load_run(workdir, sharding=jax.tree.leaves(fresh)[0].sharding, **own).variables
    old, new = (flatten(jax.tree.map(jnp.shape, tree)) for tree in (variables, fresh))
    for key in sorted({*old, *new}):
        if old.get(key) != new.get(key):
            if not key.startswith("params.head."):
                raise InputError(
                    f"init_from={workdir} is another model: {key} has shape {old.get(key)} there "
                    f"and {new.get(key)} here. Use the same model.* keys and image size."
                )
            variables["params"]["head"] = fresh["params"]["head"]
    return variables
