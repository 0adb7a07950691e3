"""Finds the models that a measurement is asked for, each with its data and its settings."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from ed_jax import storage
from ed_jax.analysis import measurement
from ed_jax.config import default_config, flatten, override
from ed_jax.core.errors import InputError
from ed_jax.pretrained import open_pretrained
from ed_jax.runs import checkpoints, run_folder
from ed_jax.tasks import fine_tuning
from ed_jax.training import trained

_SETTABLE = ("measure.", "data.", "eval.train_examples", "model.prompts")


class ModelToMeasure(NamedTuple):
    """A model to measure. Its weights are read by `load`, so that one is in memory at a time."""

    name: str
    config: Any
    data: measurement.MeasuredData
    load: Callable[[], trained.TrainedRun]


def find_models(
    workdirs: Sequence[str] = (),
    pretrained: Sequence[str] = (),
    overrides: Mapping[str, Any] | None = None,
    *,
    all_checkpoints: bool = False,
    model: Any = None,
    _notes: list[str] | None = None,
) -> list[ModelToMeasure]:
    """Checks that every model and its data can be opened.

    Args:
      workdirs: run folders, or study folders, which stand for their runs.
      pretrained: Hugging Face names, or folders of weights.
      overrides: dotted `measure.*` and `data.*` keys. Other `measure.*` keys are the first
        run's for all models, so that their figures compare.
      all_checkpoints: every kept checkpoint of each run, and not only its last.
      model: for runs of your own model, as for `load_run`.
      _notes: gains what the data's readers chose or left out.
    """
    overrides = dict(overrides or {})
    if other := [key for key in overrides if not key.startswith(_SETTABLE)]:
        raise InputError(f"{other[0]} cannot change a measurement; set measure.* or data.* keys.")
    run_data = functools.cache(functools.partial(measurement.run_data, _notes=_notes))
    whole_data = functools.cache(functools.partial(measurement.whole_data, _notes=_notes))
    shared: dict[str, Any] = {}
    found = []
    for name, folder in dict(pair for given in workdirs for pair in _runs(given)).items():
        config, last = run_folder.classifier_config(folder), checkpoints.choose_step(folder)
        shared = shared or _method(config if config.measure.num_paths else default_config())
        own = {} if config.task == "classification" else {"measure.output": config.measure.output}
        config = _checked(config, shared | own | overrides)
        saved = open_pretrained(folder / fine_tuning.FOLDER) if config.model.pretrained else None
        encoding = run_folder.read_record(folder)["dataset"].get("encoding")
        data = measurement.open_data(config, saved, run_data, encoding=encoding)
        for step in checkpoints.saved_steps(folder) if all_checkpoints else [last]:
            load = functools.partial(trained.load_run, folder, step, model=model)
            found.append(ModelToMeasure(name, config, data, load))
    for name in dict.fromkeys(pretrained):
        if not {"data.path", "data.name"} & set(overrides):
            raise InputError("--pretrained needs data to draw paths between; add --data=PATH.")
        weights = open_pretrained(name)
        given = {"model.pretrained": name, "train.steps": 1, **shared, **overrides}
        config = fine_tuning.adapt_config(_checked(default_config(), given), weights)
        data = measurement.open_data(config, weights, whole_data)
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
    if (folder / run_folder.CONFIG_FILE).exists() or not (folder / "runs").is_dir():
        return [(given.rstrip("/"), folder)]
    children = storage.visible_children(folder / "runs")
    finished = [child for child in children if (child / run_folder.RESULTS_FILE).exists()]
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
