"""Measures a run's checkpoint or a pretrained model on a data set."""

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax import storage
from ed_jax.config import _checks
from ed_jax.config._settings import Settings
from ed_jax.core.chunks import draw_paths
from ed_jax.core.errors import InputError
from ed_jax.core.estimate import EDEstimate
from ed_jax.core.outputs import activate
from ed_jax.core.paths import Paths, outputs_along
from ed_jax.data import _classes, sources
from ed_jax.data.datasets import _ANY_CLASSES, DataSpec, load_dataset, open_catalog
from ed_jax.data.readers import folders
from ed_jax.data.transforms.batches import Unaugmented, example_input
from ed_jax.pretrained import Pretrained
from ed_jax.tasks import fine_tuning
from ed_jax.tasks._problem import build_data_spec, build_pipeline, check_fits
from ed_jax.tasks.task import Embed, Task, Variables
from ed_jax.training import _evaluation, _predictors
from ed_jax.training.trained import TrainedRun


class MeasuredData(NamedTuple):
    """What a model is measured on. Without `class_names`, the labels mean nothing."""

    train: sources.Source
    test: sources.Source | None = None
    class_names: tuple[str, ...] = ()


class ExamplePath(NamedTuple):
    """One path's outputs, to be plotted."""

    alphas: np.ndarray
    outputs: np.ndarray
    images: np.ndarray | None  # The inputs at α = 0 and 1, if they can be shown.
    names: tuple[str, ...]


class Measurement(NamedTuple):
    """What was found of one model or checkpoint."""

    name: str
    step: int
    estimate: EDEstimate
    figures: dict[str, float]  # Named as in a run's `results.json`.


def run_data(spec: DataSpec, *, _notes: list[str] | None = None) -> MeasuredData:
    """A run's own splits. `_notes` gains what the reader chose or left out."""
    dataset = load_dataset(spec)
    if _notes is not None:
        _notes += dataset.notes
    return MeasuredData(dataset.splits["train"], dataset.splits["test"], dataset.class_names)


def whole_data(spec: DataSpec, *, _notes: list[str] | None = None) -> MeasuredData:
    """A data set as it lies, with nothing held out. It may be a plain folder of images."""
    path = storage.as_path(spec.path)
    if spec.path and path.is_dir() and (images := folders.loose_images(path)):
        return MeasuredData(images)
    catalog = open_catalog(spec)
    if _notes is not None:
        _notes += catalog.notes
    first = spec.train_split if spec.train_split in catalog.splits else catalog.splits[0]
    tests = [name for name in ("test", "validation") if name in catalog.splits and name != first]
    names = catalog.class_names if len(catalog.class_names) > 1 else ()
    return MeasuredData(catalog.open(first), catalog.open(tests[0]) if tests else None, names)


def open_data(
    config: Settings,
    pretrained: Pretrained | None,
    read: Callable[[DataSpec], MeasuredData],
    *,
    encoding: Any = None,
) -> MeasuredData:
    """Checks a config, and reads its data with `run_data` or `whole_data`, encoded as a run's."""
    _checks.check_config(config)
    # The model's classes are checked later, against all that the data has.
    spec = dataclasses.replace(
        build_data_spec(config, pretrained), encoding=json.dumps(encoding or {})
    )
    return read(dataclasses.replace(spec, num_classes=_ANY_CLASSES) if spec.path else spec)


def _matched(run: TrainedRun, data: MeasuredData, config: Settings) -> tuple[MeasuredData, str]:
    """The data with the model's own labels; or without labels, and why."""
    if not data.class_names or data.class_names == run.class_names:
        return data, ""
    names, task = fine_tuning._named_classes(config, data.class_names), run.config.task
    found = [
        _classes.relabelled(source, names, run.class_names, task, run.task.num_outputs)
        for source in (data.train, data.test)
        if source is not None
    ]
    if why := next((why for _, why in found if why), ""):
        return data._replace(class_names=()), why
    train, test = [*(source for source, _ in found), None][:2]
    return MeasuredData(train or data.train, test, run.class_names), ""


def measure_model(
    name: str, run: TrainedRun, data: MeasuredData, config: Settings, **options: Any
) -> Measurement:
    """ED; and with labels that match the model's, its scores and any `measure.predictors`.

    `config` gives the `measure.*` keys, and `options` go to `measure_ed`.
    """
    data, _ = _matched(run, data, config)
    inputs = _inputs(run, data, config)
    _check(run, data, inputs, config)
    options = {"chunk_size": config.measure.chunk_size, **options}
    method = _checks.method_config(config, "measure")
    estimate = _predictors.task_ed(run.task, run.variables, inputs, method, **options)
    figures = _predictors.ed_figures(estimate)
    if data.class_names:
        rows = min(config.measure.chunk_size, config.measure.batch_size)
        train = sources.sample(data.train, config.eval.train_examples)
        for split, source in (("train", train), ("test", data.test)):
            if source is not None:
                found = _evaluation.source_metrics(
                    run.task, run.variables, source, inputs.pipeline, rows
                )
                scores = _evaluation.summarize(run.task, found, run.task.score_names)
                figures |= {f"{split}_{score}": value for score, value in scores.items()}
    if config.measure.predictors != "off":
        rivals = _predictors.PredictorSettings.of(config)
        figures |= _predictors.all_predictors(
            run.task, run.variables, inputs, estimate, rivals, **options
        )
    return Measurement(name, run.step, estimate, figures)


def _inputs(run: TrainedRun, data: MeasuredData, config: Settings) -> Unaugmented:
    channels = run._pipeline.channels
    return Unaugmented(data.train, dataclasses.replace(build_pipeline(config), channels=channels))


def _check(run: TrainedRun, data: MeasuredData, inputs: Unaugmented, config: Settings) -> None:
    example = example_input([data.train], inputs.pipeline)
    check_fits(example, run.input_shape, data.train.describe(0), run.encoding)
    if not data.class_names and config.measure.predictors != "off":
        raise InputError(
            "The rival predictors need labels; give labelled data, or measure ED alone."
        )


def example_path(
    run: TrainedRun, data: MeasuredData, config: Settings, chunk_size: int = 8
) -> ExamplePath:
    """The first of the paths that `measure_model` measures."""
    inputs = _inputs(run, data, config)
    method = _checks.method_config(config, "measure")
    key = jax.random.key(_predictors.MEASURE_SEED)
    (alphas,), ((first, second),) = jax.device_get(
        draw_paths(key, jnp.arange(1), len(inputs), method)
    )
    ends = np.stack([inputs[int(second)], inputs[int(first)]])
    pieces = np.pad(alphas, (0, -len(alphas) % chunk_size)).reshape(-1, chunk_size)
    outputs = [_outputs(run.task, method.output, run.variables, ends, piece) for piece in pieces]
    images = ends if ends.ndim == 4 and ends.shape[-1] in (1, 3) else None
    named = len(run.class_names) == run.task.num_outputs
    return ExamplePath(
        alphas, np.concatenate(outputs)[: len(alphas)], images, run.class_names if named else ()
    )


@functools.partial(jax.jit, static_argnames=("task", "output"))
def _outputs(
    task: Task, output: str, variables: Variables, ends: jax.Array, alphas: jax.Array
) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        x2, x1 = (Embed(task)(variables, end[None]) for end in ends)
        f = functools.partial(task.predict, variables)
        return activate(outputs_along(f, Paths(alphas[None], x1, x2)), output)
