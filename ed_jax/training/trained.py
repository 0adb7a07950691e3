"""Opens a run folder's model or a pretrained one, for a notebook or for a new run."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.pretrained import Pretrained, open_pretrained
from ed_jax.training import checkpoints, fine_tuning, run_folder
from ed_jax.training.config import default_config, flatten, override
from ed_jax.training.image_task import ImageTask
from ed_jax.training.task import Predict, Variables
from ed_jax.training.tasks import build_task
from ed_jax.training.token_task import TokenTask


@dataclasses.dataclass(frozen=True, eq=False)
class TrainedRun:
    """A model with its weights, computing in float32.

    `run.apply(run.variables, run.preprocess(inputs))` gives logits, and `run.apply` with
    `run.variables` are what `estimate_ed` takes.
    """

    config: ConfigDict = dataclasses.field(repr=False)
    step: int
    task: ImageTask | TokenTask
    variables: Variables = dataclasses.field(repr=False)
    class_names: tuple[str, ...] = dataclasses.field(repr=False)
    input_shape: tuple[int, ...] = ()
    pretrained: Pretrained | None = dataclasses.field(default=None, repr=False)

    @property
    def model(self) -> nn.Module:
        return self.task.model

    @property
    def params(self) -> Any:
        return self.variables["params"]

    def preprocess(self, images: Any) -> Any:
        """Maps inputs into the space where paths are drawn.

        It normalises images `[n, height, width, channels]`, which are uint8 or floats in
        [0, 1]. It embeds token ids, and for a BERT a list of texts or of pairs.
        """
        tokenizer = fine_tuning.build_tokenizer(self.config, self.pretrained)
        inputs = tokenizer(images) if tokenizer and isinstance(images, Sequence) else images
        return self.task.embed(self.variables, self.task.prepare(jnp.asarray(inputs)))

    @property
    def apply(self) -> Predict:
        """`apply(variables, inputs)`: logits for preprocessed inputs, without dropout."""
        return Predict(self.task)


def load_run(
    workdir: storage.PathLike,
    step: int | None = None,
    *,
    sharding: jax.sharding.Sharding | None = None,
) -> TrainedRun:
    """Loads a run's model and variables. It needs no data, and changes nothing in the folder.

    Args:
      workdir: a run folder, local or `gs://`. The run may still be going.
      step: which kept checkpoint; by default the last.
      sharding: where to put the variables; by default on the first local device.
    """
    folder = storage.as_path(workdir)
    config, dataset = (
        run_folder.classifier_config(folder),
        run_folder.read_record(folder)["dataset"],
    )
    step = checkpoints.choose_step(folder, step)
    pretrained = open_pretrained(folder / fine_tuning.FOLDER) if config.model.pretrained else None
    task = build_task(config, dataset["num_classes"], pretrained).in_float32()
    example = jax.ShapeDtypeStruct((1, *dataset["input_shape"]), dataset["input_dtype"])
    like = checkpoints.placed(jax.eval_shape(task.init, jax.random.key(0), example), sharding)
    variables = checkpoints.read_variables(folder, step, like)
    class_names = tuple(dataset["class_names"])
    return TrainedRun(config, step, task, variables, class_names, example.shape[1:], pretrained)


def load_pretrained(
    name: storage.PathLike, *, classes: Sequence[str] = (), config: ConfigDict | None = None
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
    variables = fine_tuning.StartingPoint.of(config, pretrained, classes).variables()
    if "head" not in variables["params"]:
        raise InputError(
            f"{name} has no classification head; fine-tune it with model.pretrained, and use "
            "that run."
        )
    count, side = len(variables["params"]["head"]["bias"]), config.data.image_size
    labels = pretrained.files.json("config.json").get("id2label") or {}
    names = classes if pretrained.kind == "clip" else [labels.get(str(i), i) for i in range(count)]
    shape = (side, side, 3) if side else (3, config.data.max_length)
    return TrainedRun(
        config, 0, build_task(config, count, pretrained).in_float32(), jax.device_put(variables),
        tuple(map(str, names)), shape, pretrained,
    )  # fmt: skip


def inherit_variables(workdir: storage.PathLike, fresh: Variables) -> Variables:
    """Another run's variables in place of `fresh`. A head of another width stays fresh."""
    variables = load_run(workdir, sharding=jax.tree.leaves(fresh)[0].sharding).variables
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
