"""Finds runs' checkpoints and pretrained models, and measures each on its data."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from etils import epath

from ed_jax import storage
from ed_jax.analysis.measured_data import DataReader, MeasuredData, open_data, run_data, whole_data
from ed_jax.config import default_config, flatten, override
from ed_jax.config.keys import Settings
from ed_jax.config.parts import CLASS_RULES, method_entries, named_code
from ed_jax.core.errors import InputError
from ed_jax.data import classes, sources
from ed_jax.data.loader import Unaugmented, example_input
from ed_jax.data.tables.schema import Column
from ed_jax.data.targets import known_labels
from ed_jax.pretrained import open_pretrained
from ed_jax.reporting.reading import Reading, explain
from ed_jax.reporting.subject import Subject
from ed_jax.runs import checkpoints
from ed_jax.runs.folder import CONFIG_FILE, RESULTS_FILE, read_supervised
from ed_jax.runs.log import read_metrics
from ed_jax.tasks import start
from ed_jax.tasks.problem import build_pipeline, check_input_shape, is_own_data
from ed_jax.training import trained
from ed_jax.training.from_pretrained import load_pretrained
from ed_jax.training.measurer import MEASURE_SEED, Measurer, ed_figures
from ed_jax.training.scores import source_metrics, summarize
from ed_jax.training.trained import TrainedRun

# Only the keys that begin with one of these may be overridden.
_SETTABLE_KEYS = ("measure.", "data.", "eval.train_examples", "model.prompts")


class ModelToMeasure(NamedTuple):
    """A model to measure. Its weights are read by `load`, so that one is in memory at a time."""

    name: str
    config: Any
    data: MeasuredData
    load: Callable[[], TrainedRun]
    log: Sequence[Any] = ()  # The rows of its run's `metrics.jsonl`.


class Measurement(NamedTuple):
    """The result of measuring one model or checkpoint."""

    reading: Reading
    step: int
    figures: dict[str, float]  # They are named as in a run's `results.json`.
    settings: dict[str, Any]  # The entries of `results.json` that say how ED was measured.
    data: str  # The fingerprint of what it was measured on.
    input_shape: tuple[int, ...]  # Of one example, as the model gets it.


def find_models(
    workdirs: Sequence[str] = (),
    pretrained: Sequence[str] = (),
    overrides: Mapping[str, Any] | None = None,
    *,
    all_checkpoints: bool = False,
    model: Any = None,
) -> list[ModelToMeasure]:
    """Lists the models to measure, and checks that each one and its data can be opened.

    Args:
      workdirs: run folders, or study folders, which stand for their runs.
      pretrained: Hugging Face names, or folders of weights.
      overrides: dotted `measure.*` and `data.*` keys. Other `measure.*` keys are the first
        run's for all models, so that their figures compare.
      all_checkpoints: every kept checkpoint of each run, and not only its last.
      model: for runs of your own model, as for `load_run`.
    """
    overrides = dict(overrides or {})
    if other_keys := [key for key in overrides if not key.startswith(_SETTABLE_KEYS)]:
        raise InputError(
            f"{other_keys[0]} cannot change a measurement; set measure.* or data.* keys."
        )
    # Models that have the same data share one reading of it.
    read_run_data = functools.cache(run_data)
    read_whole_data = functools.cache(whole_data)
    run_folders = {name: folder for workdir in workdirs for name, folder in _runs_in(workdir)}

    shared_keys: dict[str, Any] = {}
    models = []
    for name, folder in run_folders.items():
        stored_config, record = read_supervised(folder)
        last_step = checkpoints.choose_step(folder)
        if not shared_keys:
            shared_keys = _measure_keys(stored_config)
        config = _config_for_run(stored_config, shared_keys, overrides)
        data = _open_run_data(name, folder, config, record, overrides, read_run_data)
        steps = checkpoints.saved_steps(folder) if all_checkpoints else [last_step]
        for step in steps:
            load = functools.partial(trained.load_run, folder, step, model=model)
            models.append(ModelToMeasure(name, config, data, load, read_metrics(folder)))
    for name in dict.fromkeys(pretrained):
        if "data.path" not in overrides and "data.name" not in overrides:
            raise InputError("--pretrained needs data to draw paths between; add --data=PATH.")
        models.append(_pretrained_to_measure(name, shared_keys | overrides, read_whole_data))
    if not models:
        raise InputError("Nothing to measure; give --workdir=DIR or --pretrained=NAME.")
    return models


def _runs_in(workdir: str) -> list[tuple[str, epath.Path]]:
    """Gives the name and the folder of a run, or of each finished run of a study."""
    folder = storage.as_path(workdir)
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}; check its spelling.")
    is_study = not (folder / CONFIG_FILE).exists() and (folder / "runs").is_dir()
    if not is_study:
        return [(workdir.rstrip("/"), folder)]
    children = storage.visible_children(folder / "runs")
    finished = [child for child in children if (child / RESULTS_FILE).exists()]
    if not finished:
        raise InputError(f"The study in {folder} has no finished run yet; wait for one.")
    return [(os.path.join(workdir, "runs", child.name), child) for child in finished]


def _measure_keys(stored_config: Any) -> dict[str, Any]:
    """Returns a run's `measure.*` keys, or the defaults if it measured nothing, without rivals."""
    config = stored_config if stored_config.measure.num_paths else default_config()
    return flatten(config.measure, "measure.") | {"measure.predictors": "off"}


def _config_for_run(
    stored_config: Any, shared_keys: Mapping[str, Any], overrides: Mapping[str, Any]
) -> Any:
    """Sets the keys that all models share in a run's config, and then the user's overrides."""
    values = dict(shared_keys)
    if stored_config.task != "classification":
        values["measure.output"] = stored_config.measure.output
    values.update(overrides)
    config = _override_for_measuring(stored_config, values)
    for part, code in named_code(config, "measure").items():
        if f"measure.{part}" not in overrides:
            raise InputError(
                f"measure.{part} is {code} in a run's folder, and opening a run imports no "
                f"code. Set --config.measure.{part} yourself, to that or to a shipped name."
            )
    return config


def _override_for_measuring(config: Any, values: Mapping[str, Any]) -> Any:
    config = override(config, values)
    if not config.measure.num_paths:
        raise InputError("measure.num_paths=0 measures nothing; set it to at least 2.")
    return config


def _open_run_data(
    name: str,
    folder: epath.Path,
    config: Any,
    record: Mapping[str, Any],
    overrides: Mapping[str, Any],
    read: DataReader,
) -> MeasuredData:
    """Opens the data to measure a run on, with a note if it is not what the run was trained on."""
    pretrained = open_pretrained(folder / start.FOLDER) if config.model.pretrained else None
    data = open_data(config, pretrained, read, encoding=record["dataset"].get("encoding"))
    assert data.dataset
    if is_own_data(data.dataset, record["dataset"]["fingerprint"], overrides):
        return data
    return data._replace(notes=(*data.notes, f"These are not the splits of {name}."))


def _pretrained_to_measure(name: str, keys: Mapping[str, Any], read: DataReader) -> ModelToMeasure:
    pretrained = open_pretrained(name)
    values = {"model.pretrained": name, "train.steps": 1, **keys}
    config = start.adapt_config(_override_for_measuring(default_config(), values), pretrained)
    data = open_data(config, pretrained, read)
    load = functools.partial(load_pretrained, name, classes=data.class_names, config=config)
    return ModelToMeasure(name, config, data, load)


def matched(run: TrainedRun, data: MeasuredData, config: Settings) -> tuple[MeasuredData, str]:
    """Renumbers the data's labels as the model numbers its classes.

    Returns:
      The data and an empty string; or, if its classes do not match the model's, the data without
      class names and the reason.
    """
    if not data.class_names or data.class_names == run.class_names:
        return data, ""
    unlabelled = data._replace(class_names=())
    if _is_encoder_without_head(run):
        return unlabelled, ""
    names = start.named_classes(config, data.class_names)

    def relabel(source: sources.Source) -> tuple[sources.Source, str]:
        task = run.config.task
        return classes.relabelled(source, names, run.class_names, task, run.task.num_outputs)

    train, train_mismatch = relabel(data.train)
    test, test_mismatch = (None, "") if data.test is None else relabel(data.test)
    if train_mismatch or test_mismatch:
        return unlabelled, train_mismatch or test_mismatch
    return MeasuredData(train or data.train, test, run.class_names), ""


def _is_encoder_without_head(run: TrainedRun) -> bool:
    return not run.class_names and not run.step


def measure_model(
    name: str,
    run: TrainedRun,
    data: MeasuredData,
    config: Settings,
    detailed: bool = False,
    **options: Any,
) -> Measurement:
    """Measures a model's ED, and with labels that match, its scores and `measure.predictors`.

    `config` gives the `measure.*` keys, and `options` go to `measure_ed`. A `detailed` measurement
    has all that a report shows.
    """
    data, _ = matched(run, data, config)
    if config.measure.output == "auto" or _is_encoder_without_head(run):
        config = override(config, {"measure.output": run.task.output})
    pipeline = dataclasses.replace(build_pipeline(config), channels=run.pipeline.channels)
    inputs = Unaugmented(data.train, pipeline)
    _check_measurable(run, data, inputs, config)

    with_rivals = config.measure.predictors != "off"
    measurer = Measurer(config, run.task, inputs)
    forms = measurer.forms(ranking=True, rivals=with_rivals)
    estimates = measurer.estimate(run.variables, forms, **options)
    figures = ed_figures(estimates)
    reading = Reading(name, estimates["ed"], estimates["ed_ranking"])
    if detailed:
        subject = Subject(run.task.above_paths, run.variables, inputs, measurer.options)
        reading = _with_details(reading, subject, run, data)
    if data.class_names:
        figures |= _task_scores(run, data, inputs, config)
    if with_rivals:
        figures |= measurer.rivals(run.variables)
    settings = method_entries(config)
    fingerprint = sources.fingerprint(data.train)
    return Measurement(reading, run.step, figures, settings, fingerprint, run.input_shape)


def _check_measurable(
    run: TrainedRun, data: MeasuredData, inputs: Unaugmented, config: Settings
) -> None:
    """Raises an error unless the inputs fit the model, and any labels that are needed are there."""
    example = example_input([data.train], inputs.pipeline)
    check_input_shape(example, run.input_shape, data.train.describe(0), run.encoding)
    if not data.class_names and config.measure.pairs in CLASS_RULES:
        raise InputError(f"measure.pairs={config.measure.pairs} needs labels; set it to random.")
    if not data.class_names and config.measure.predictors != "off":
        raise InputError(
            "The rival predictors need labels; give labelled data, or measure ED alone."
        )


def _with_details(
    reading: Reading, subject: Subject, run: TrainedRun, data: MeasuredData
) -> Reading:
    """Adds what a report shows beside the estimates, such as the ED between each two classes."""
    labels = known_labels(data.train) if data.class_names else None
    one_class_each = labels is not None and labels.ndim == 1
    return explain(
        reading,
        subject,
        jax.random.key(MEASURE_SEED),
        labels=labels if one_class_each else None,
        class_names=run.output_names,
        column_names=_input_names(run.encoding),
    )


def _input_names(encoding: Mapping[str, Any]) -> list[str]:
    """Names the model's inputs, if they are a data frame's columns or a table's encoded ones."""
    names = list(encoding.get("input_names", ()))
    for fields in encoding.get("columns", ()):
        column = Column(**fields)
        if column.use == "standardised":
            names.append(f"{column.name} (standardised)")
        names.extend(f"{column.name} = {category}" for category in column.categories)
        if column.flagged:
            names.append(f"{column.name} = ?")
    return names


def _task_scores(
    run: TrainedRun, data: MeasuredData, inputs: Unaugmented, config: Settings
) -> dict[str, float]:
    """Scores the model on a sample of the training split, and on any test split."""
    rows_per_device = min(config.measure.chunk_size, config.measure.batch_size)
    splits = {"train": sources.sample(data.train, config.eval.train_examples)}
    if data.test is not None:
        splits["test"] = data.test
    figures: dict[str, float] = {}
    for split, source in splits.items():
        metrics = source_metrics(run.task, run.variables, source, inputs.pipeline, rows_per_device)
        scores = summarize(run.task, metrics, run.task.score_names)
        figures |= {f"{split}_{score}": value for score, value in scores.items()}
    return figures
