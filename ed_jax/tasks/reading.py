"""Reads the data of a supervised run, from a location or from objects that are passed in Python."""

import dataclasses
import json
from typing import Any

from ed_jax import storage
from ed_jax.config.keys import Settings
from ed_jax.core.errors import check_choice
from ed_jax.data import datasets
from ed_jax.data.datasets import Dataset
from ed_jax.data.images import check_readable
from ed_jax.data.readers.objects import open_objects
from ed_jax.data.spec import DataSpec
from ed_jax.runs.folder import CONFIG_FILE, read_supervised
from ed_jax.tasks.task import Task


def read_location(spec: DataSpec) -> Dataset:
    """Reads and splits the data that `data.name` and `data.path` name."""
    dataset = datasets.load_dataset(spec)
    for source in dataset.splits.values():
        check_readable(source)
    return dataset


def read_objects(data: Any, groups: Any, task_class: type[Task], spec: DataSpec) -> Dataset:
    """Reads and splits the `data=` and `groups=` that are passed in Python."""
    catalog, num_outputs, digest, encoding = open_objects(
        data, task_class.read_targets, spec, groups
    )
    if "test" not in catalog.splits and spec.test_split == "test":
        spec = dataclasses.replace(spec, test_split="")  # Or the validation split would be taken.
    dataset = datasets.from_catalog(catalog, spec, num_outputs)
    dataset.fingerprint["the data"] = digest
    dataset.encoding.update(encoding)
    return dataset


def inherited_encoding(config: Settings) -> str:
    """Returns as JSON the encoding of the run in `init_from`, whose weights expect such inputs."""
    folder = storage.as_path(config.init_from)
    if not config.init_from or not (folder / CONFIG_FILE).exists():
        return ""
    source, record = read_supervised(folder)
    encoding = dict(record["dataset"].get("encoding", {}))
    if source.task != config.task or source.data.label_column != config.data.label_column:
        encoding.pop("targets", None)
        encoding["spaced_tags"] = True
    return json.dumps(encoding)


def with_main_score(dataset: Dataset, score: str, task: Task) -> Dataset:
    """Returns the data set with the score that `eval.score` names as its main one."""
    check_choice("eval.score", score, sorted({*dataset.scores, *task.further_scores}))
    scores = tuple(dict.fromkeys([*dataset.scores, score]))
    return dataclasses.replace(dataset, scores=scores, main_score=score)
