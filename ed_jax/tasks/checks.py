"""Refuses settings that do not suit the task, the model or the data that a run is given."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax import storage
from ed_jax.config.checks import check_config
from ed_jax.config.keys import MODELS, Settings
from ed_jax.core.checks.arguments import refuse_unreachable
from ed_jax.core.errors import InputError, explaining
from ed_jax.data.datasets import Dataset
from ed_jax.data.sources import sample
from ed_jax.data.tables.files import table_suffix
from ed_jax.data.targets import labels_of
from ed_jax.regularizers import check_images
from ed_jax.tasks.classification import Classification
from ed_jax.tasks.task import Task


def check_arguments(config: Settings, *, has_groups: bool, has_task_class: bool) -> None:
    """Refuses keys that contradict a run's groups or times, or a task that is passed in Python."""
    data = config.data
    if data.split == "random" and (data.group_column or data.time_column or has_groups):
        raise InputError("data.split=random ignores groups and time; set it to auto.")
    if has_task_class and config.task != "classification":
        raise InputError(f"Your own task takes the place of task={config.task}; unset that.")


def check_settings(config: Settings, task_class: type[Task]) -> None:
    """Checks all that can be checked of a task's settings without reading the data."""
    check_config(config, labels=issubclass(task_class, Classification))
    can_smooth = task_class.training_targets is not Task.training_targets
    if config.train.label_smoothing and not can_smooth:
        raise InputError("train.label_smoothing needs classes; unset it.")
    takes_images = config.model.name in ("vit", "resnet") and not config.model.pretrained
    if takes_images and table_suffix(storage.as_path(config.data.path)):
        raise InputError(
            f"{config.data.path} is a table, and a {config.model.name} takes images. Use "
            "--config=tabular, or for texts, which need a BERT, --config=glue_bert."
        )
    if config.model.pretrained and config.model.name not in MODELS:
        raise InputError("Your model loads its own weights; leave model.pretrained empty.")


def check_anchors(config: Settings, dataset: Dataset, task: Task) -> None:
    """Refuses targets that cannot anchor ED's paths. In the step they would make the loss NaN."""
    train = dataset.splits["train"]
    anchors_to_targets = config.ed.weight and config.ed.anchored and config.ed.anchors == "targets"
    if anchors_to_targets and np.ndim(train[0][1]) > 0:  # A class number is always reachable.
        targets = labels_of(sample(train, 1000))
        refuse_unreachable(targets, None, (task.num_outputs,), config.ed.output)


def check_model(task: Task, example: np.ndarray, config: Settings) -> None:
    """Checks that a model and its data fit, by tracing both modes on a batch of two."""
    channels_first = example.ndim == 4 and example.shape[1] in (1, 3) and example.shape[3] > 4
    augments = config.augment.pad or config.augment.flip
    needs_channels_last = augments or config.model.name in ("cnn", "vit", "resnet", "clip")
    if channels_first and needs_channels_last:
        raise InputError(
            f"The images have shape {list(example.shape[1:])}, but the built-in models and "
            "augment.* take [height, width, channels]; move the channels last."
        )
    points = _checked_points(task, jax.ShapeDtypeStruct((2, *example.shape[1:]), example.dtype))
    if config.mixup.alpha and config.mixup.kind == "cutmix":
        check_images(points)
    needs_floats = (
        config.ed.weight
        or config.measure.num_paths
        or config.mixup.alpha
        or config.jacobian.weight
        or config.train.input_noise
    )
    are_floats = all(jnp.issubdtype(x.dtype, jnp.floating) for x in jax.tree.leaves(points))
    if needs_floats and not are_floats:
        raise InputError(
            f"Inputs of type {example.dtype} cannot be interpolated. Convert features to floats; "
            "for token ids, give the model the methods embed(ids) and classify(embeddings)."
        )


@functools.lru_cache(maxsize=8)  # A study asks for each of its runs.
def _checked_points(task: Task, inputs: jax.ShapeDtypeStruct) -> Any:
    """Checks the shapes of a model's outputs, and returns the shapes of its embedded inputs."""
    with explaining(f"Models take a whole batch, and calling this one on {list(inputs.shape)}"):
        variables = task.shapes(inputs)
        points = jax.eval_shape(task.points, variables, inputs)
        in_training, _ = jax.eval_shape(task.predict_training, variables, points, jax.random.key(0))
        hidden = jax.eval_shape(task.below_paths, variables, points)
        in_inference = jax.eval_shape(task.predict, variables, points)
        on_paths = jax.eval_shape(task.above_paths, variables, hidden)
    for outputs in (in_training, in_inference, on_paths):
        shape = list(outputs.shape) if hasattr(outputs, "shape") else f"a {type(outputs).__name__}"
        if shape != [2, task.num_outputs]:
            raise InputError(
                f"For 2 examples the model returns {shape}, but the data needs {task.num_outputs} "
                f"outputs for each: one array [2, {task.num_outputs}]. Change the model's last "
                "layer, or set data.num_classes."
            )
    if not jax.tree.leaves(variables["params"]):
        raise InputError("The model has no parameters to train.")
    return points
