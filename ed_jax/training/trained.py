"""Opens a run folder's model, for a notebook or for a new run."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from ml_collections import ConfigDict

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.training import checkpoints, run_folder
from ed_jax.training.config import default_config, flatten, override
from ed_jax.training.image_task import ImageTask, build_image_task
from ed_jax.training.task import Variables


@dataclasses.dataclass(frozen=True, eq=False)
class TrainedRun:
    """A run's model at one checkpoint, computing in float32.

    `run.apply(run.variables, run.preprocess(images))` gives logits, and `run.apply` with
    `run.variables` are what `estimate_ed` takes.
    """

    config: ConfigDict = dataclasses.field(repr=False)
    step: int
    task: ImageTask
    variables: Variables = dataclasses.field(repr=False)
    class_names: tuple[str, ...] = dataclasses.field(repr=False)

    @property
    def model(self) -> nn.Module:
        return self.task.model

    @property
    def params(self) -> Any:
        return self.variables["params"]

    def preprocess(self, images: ArrayLike) -> jax.Array:
        """Normalises images `[n, height, width, channels]`: uint8, or floats in [0, 1]."""
        return self.task.prepare(jnp.asarray(images))

    def apply(self, variables: Variables, inputs: jax.Array) -> jax.Array:
        """Logits for preprocessed inputs, without dropout."""
        return self.task.predict(variables, inputs)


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
    record = run_folder.read_record(folder)
    steps = checkpoints.saved_steps(folder)
    if not steps:
        raise InputError(f"{folder} has no checkpoint yet; let its run reach checkpoint.every.")
    step = steps[-1] if step is None else step
    if step not in steps:
        raise InputError(f"{folder} has no checkpoint at step {step}; it has {steps}.")
    config = override(default_config(), flatten(record["config"]))
    dataset = record["dataset"]
    task = build_image_task(config, dataset["num_classes"]).in_float32()
    example = jax.ShapeDtypeStruct((1, *dataset["input_shape"]), dataset["input_dtype"])
    sharding = sharding or jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    like = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        jax.eval_shape(task.init, jax.random.key(0), example),
    )
    variables = checkpoints.read_variables(folder, step, like)
    return TrainedRun(config, step, task, variables, tuple(dataset["class_names"]))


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
