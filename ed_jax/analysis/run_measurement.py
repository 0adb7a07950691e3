"""Finds runs' checkpoints and pretrained models, and measures each on its data."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from ed_jax import storage
from ed_jax.config import checks, default_config, flatten, override
from ed_jax.config.keys import Settings
from ed_jax.config.parts import CLASS_RULES, method_entries, named_code
from ed_jax.core.errors import InputError
from ed_jax.data import classes, sources
from ed_jax.data.datasets import ANY_CLASSES, Dataset, load_dataset, open_catalog
from ed_jax.data.loader import Unaugmented, example_input
from ed_jax.data.readers import folders
from ed_jax.data.spec import DataSpec
from ed_jax.data.tables.schema import Column
from ed_jax.data.targets import known_labels
from ed_jax.pretrained import Pretrained, open_pretrained
from ed_jax.reporting.reading import Reading, explain
from ed_jax.reporting.subject import Subject
from ed_jax.runs import checkpoints
from ed_jax.runs.folder import CONFIG_FILE, RESULTS_FILE, read_supervised
from ed_jax.runs.log import read_metrics
from ed_jax.tasks import start
from ed_jax.tasks.problem import build_data_spec, build_pipeline, check_input_shape, is_own_data
from ed_jax.training import trained
from ed_jax.training.measurer import MEASURE_SEED, Measurer, ed_figures
from ed_jax.training.scores import source_metrics, summarize
from ed_jax.training.trained import TrainedRun


class MeasuredData(NamedTuple):
    """What a model is measured on. Without `class_names`, the labels mean nothing."""

    train: sources.Source
    test: sources.Source | None = None
    class_names: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # What its reader chose or left out.
    dataset: Dataset | None = None  # If the splits were held out as for training.


class Measurement(NamedTuple):
    """What was found of one model or checkpoint."""

    reading: Reading
    step: int
    figures: dict[str, float]  # Named as in a run's `results.json`.
    settings: dict[str, Any]  # Likewise, the entries that say how ED was measured.
    data: str  # The fingerprint of what it was measured on.


def run_data(spec: DataSpec) -> MeasuredData:
    """A run's own splits."""
    found = load_dataset(spec)
    train, test = found.splits["train"], found.splits["test"]
    return MeasuredData(train, test, found.class_names, found.notes, found)


def whole_data(spec: DataSpec) -> MeasuredData:
    """A data set as it lies, with nothing held out. It may be a plain folder of images."""
    path = storage.as_path(spec.path)
    if spec.path and path.is_dir() and (images := folders.loose_images(path)):
        return MeasuredData(images)
    catalog = open_catalog(spec)
    first = spec.train_split if spec.train_split in catalog.splits else catalog.splits[0]
    tests = [name for name in ("test", "validation") if name in catalog.splits and name != first]
    names = catalog.class_names if len(catalog.class_names) > 1 else ()
    test = catalog.open(tests[0]) if tests else None
    return MeasuredData(catalog.open(first), test, names, catalog.notes)


def open_data(
    config: Settings,
    pretrained: Pretrained | None,
    read: Callable[[DataSpec], MeasuredData],
    *,
    encoding: Any = None,
) -> MeasuredData:
    """Checks a config, and reads its data with `run_data` or `whole_data`, encoded as a run's."""
    checks.check_config(config)
    # The model's classes are checked later, against all that the data has.
    spec = dataclasses.replace(
        build_data_spec(config, pretrained), encoding=json.dumps(encoding or {})
    )
    return read(dataclasses.replace(spec, num_classes=ANY_CLASSES) if spec.path else spec)


def matched(run: TrainedRun, data: MeasuredData, config: Settings) -> tuple[MeasuredData, str]:
    """The data with the model's own labels; or without labels, and why."""
    if not data.class_names or data.class_names == run.class_names:
        return data, ""
    if not run.class_names and not run.step:  # An encoder without a head.
        return data._replace(class_names=()), ""
    names, task = start.named_classes(config, data.class_names), run.config.task
    found = [
        classes.relabelled(source, names, run.class_names, task, run.task.num_outputs)
        for source in (data.train, data.test)
        if source is not None
    ]
    if why := next((why for _, why in found if why), ""):
        return data._replace(class_names=()), why
    train, test = [*(source for source, _ in found), None][:2]
    return MeasuredData(train or data.train, test, run.class_names), ""


def measure_model(
    name: str,
    run: TrainedRun,
    data: MeasuredData,
    config: Settings,
    detailed: bool = False,
    **options: Any,
) -> Measurement:
    """ED; and with labels that match the model's, its scores and any `measure.predictors`.

    `config` gives the `measure.*` keys, and `options` go to `measure_ed`. A `detailed` one has
    all that a report shows.
    """
    data, _ = matched(run, data, config)
    if config.measure.output == "auto" or not (run.class_names or run.step):
        config = override(config, {"measure.output": run.task.output})
    inputs = _inputs(run, data, config)
    _check(run, data, inputs, config)
    measurer = Measurer(config, run.task, inputs)
    forms = measurer.forms(ranking=True, rivals=config.measure.predictors != "off")
    estimates = measurer.estimate(run.variables, forms, **options)
    figures = ed_figures(estimates)
    reading = Reading(name, estimates["ed"], estimates["ed_ranking"])
    if detailed:
        subject = Subject(run.task.above_paths, run.variables, inputs, measurer.options)
        labels: Any = known_labels(data.train) if data.class_names else None
        shown: Any = {"labels": labels if np.ndim(labels) == 1 else None}
        shown |= {"class_names": run.output_names, "column_names": _input_names(run.encoding)}
        reading = explain(reading, subject, jax.random.key(MEASURE_SEED), **shown)
    if data.class_names:
        rows = min(config.measure.chunk_size, config.measure.batch_size)
        train = sources.sample(data.train, config.eval.train_examples)
        for split, source in (("train", train), ("test", data.test)):
            if source is not None:
                found = source_metrics(run.task, run.variables, source, inputs.pipeline, rows)
                scores = summarize(run.task, found, run.task.score_names)
                figures |= {f"{split}_{score}": value for score, value in scores.items()}
    if config.measure.predictors != "off":
        figures |= measurer.rivals(run.variables)
    entries, fingerprint = method_entries(config), sources.fingerprint(data.train)
    return Measurement(reading, run.step, figures, entries, fingerprint)


def _input_names(encoding: Mapping[str, Any]) -> list[str]:
    """Those of a table's encoded columns, or of a data frame's."""
    names = list(encoding.get("input_names", ()))
    for column in (Column(**own) for own in encoding.get("columns", ())):
        names += [f"{column.name} (standardised)"] * (column.use == "standardised")
        names += [f"{column.name} = {x}" for x in [*column.categories, *["?"] * column.flagged]]
    return names


def _inputs(run: TrainedRun, data: MeasuredData, config: Settings) -> Unaugmented:
    channels = run.pipeline.channels
    return Unaugmented(data.train, dataclasses.replace(build_pipeline(config), channels=channels))


def _check(run: TrainedRun, data: MeasuredData, inputs: Unaugmented, config: Settings) -> None:
    example = example_input([data.train], inputs.pipeline)
    check_input_shape(example, run.input_shape, data.train.describe(0), run.encoding)
    if not data.class_names and config.measure.pairs in CLASS_RULES:
        raise InputError(f"measure.pairs={config.measure.pairs} needs labels; set it to random.")
    if not data.class_names and config.measure.predictors != "off":
        raise InputError(
            "The rival predictors need labels; give labelled data, or measure ED alone."
        )


_SETTABLE = ("measure.", "data.", "eval.train_examples", "model.prompts")


class ModelToMeasure(NamedTuple):
    """A model to measure. Its weights are read by `load`, so that one is in memory at a time."""

    name: str
    config: Any
    data: MeasuredData
    load: Callable[[], trained.TrainedRun]
    log: Sequence[Any] = ()  # The rows of its run's `metrics.jsonl`.


def find_models(
    workdirs: Sequence[str] = (),
    pretrained: Sequence[str] = (),
    overrides: Mapping[str, Any] | None = None,
    *,
    all_checkpoints: bool = False,
    model: Any = None,
) -> list[ModelToMeasure]:
    """Checks that every model and its data can be opened.

    Args:
      workdirs: run folders, or study folders, which stand for their runs.
      pretrained: Hugging Face names, or folders of weights.
      overrides: dotted `measure.*` and `data.*` keys. Other `measure.*` keys are the first
        run's for all models, so that their figures compare.
      all_checkpoints: every kept checkpoint of each run, and not only its last.
      model: for runs of your own model, as for `load_run`.
    """
    overrides = dict(overrides or {})
    if other := [key for key in overrides if not key.startswith(_SETTABLE)]:
        raise InputError(f"{other[0]} cannot change a measurement; set measure.* or data.* keys.")
    read_run, read_whole = functools.cache(run_data), functools.cache(whole_data)
    shared: dict[str, Any] = {}
    found = []
    for name, folder in dict(pair for given in workdirs for pair in _runs(given)).items():
        (config, record), last = read_supervised(folder), checkpoints.choose_step(folder)
        shared = shared or _method(config if config.measure.num_paths else default_config())
        own = {} if config.task == "classification" else {"measure.output": config.measure.output}
        config = _checked(config, shared | own | overrides)
        for part, code in named_code(config, "measure").items():
            if f"measure.{part}" not in overrides:
                raise InputError(
                    f"measure.{part} is {code} in a run's folder, and opening a run imports no "
                    f"code. Set --config.measure.{part} yourself, to that or to a shipped name."
                )
        saved = open_pretrained(folder / start.FOLDER) if config.model.pretrained else None
        encoding = record["dataset"].get("encoding")
        data = open_data(config, saved, read_run, encoding=encoding)
        assert data.dataset
        if not is_own_data(data.dataset, record["dataset"]["fingerprint"], overrides):
            data = data._replace(notes=(*data.notes, f"These are not the splits of {name}."))
        for step in checkpoints.saved_steps(folder) if all_checkpoints else [last]:
            load = functools.partial(trained.load_run, folder, step, model=model)
            found.append(ModelToMeasure(name, config, data, load, read_metrics(folder)))
    for name in dict.fromkeys(pretrained):
        if not {"data.path", "data.name"} & set(overrides):
            raise InputError("--pretrained needs data to draw paths between; add --data=PATH.")
        weights = open_pretrained(name)
        given = {"model.pretrained": name, "train.steps": 1, **shared, **overrides}
        config = start.adapt_config(_checked(default_config(), given), weights)
        data = open_data(config, weights, read_whole)
        load = functools.partial(
            trained.load_pretrained, name, classes=data.class_names, config=config
        )
        found.append(ModelToMeasure(name, config, data, load))
    if not found:
        raise InputError("Nothing to measure; give --workdir=DIR or --pretrained=NAME.")
    return found


def _runs(given: str) -> list[tuple[str, epath.Path]]:
    folder = storage.as_path(given)
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}; check its spelling.")
    if (folder / CONFIG_FILE).exists() or not (folder / "runs").is_dir():
        return [(given.rstrip("/"), folder)]
    children = storage.visible_children(folder / "runs")
    finished = [child for child in children if (child / RESULTS_FILE).exists()]
    if not finished:
        raise InputError(f"The study in {folder} has no finished run yet; wait for one.")
    return [(os.path.join(given, "runs", child.name), child) for child in finished]


def _method(config: Any) -> dict[str, Any]:
    return flatten(config.measure, "measure.") | {"measure.predictors": "off"}


def _checked(config: Any, values: Mapping[str, Any]) -> Any:
    config = override(config, values)
    if not config.measure.num_paths:
        raise InputError("measure.num_paths=0 measures nothing; set it to at least 2.")
    return config
