"""Opens the data that a model is measured on: a run's own splits, or a data set as it lies."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from ed_jax import storage
from ed_jax.config import checks
from ed_jax.config.keys import Settings
from ed_jax.data import sources
from ed_jax.data.datasets import ANY_CLASSES, Dataset, load_dataset, open_catalog
from ed_jax.data.readers import folders
from ed_jax.data.spec import DataSpec
from ed_jax.pretrained import Pretrained
from ed_jax.tasks.problem import build_data_spec


class MeasuredData(NamedTuple):
    """What a model is measured on. Without `class_names`, the labels mean nothing."""

    train: sources.Source
    test: sources.Source | None = None
    class_names: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # They say what its reader chose or left out.
    dataset: Dataset | None = None  # It is set if the splits were held out as for training.


DataReader = Callable[[DataSpec], MeasuredData]


def run_data(spec: DataSpec) -> MeasuredData:
    """Reads a data set, and splits it as a training run does."""
    dataset = load_dataset(spec)
    return MeasuredData(
        train=dataset.splits["train"],
        test=dataset.splits["test"],
        class_names=dataset.class_names,
        notes=dataset.notes,
        dataset=dataset,
    )


def whole_data(spec: DataSpec) -> MeasuredData:
    """Reads a data set as it lies, with nothing held out. It may be a plain folder of images."""
    path = storage.as_path(spec.path)
    if spec.path and path.is_dir():
        images = folders.loose_images(path)
        if images:
            return MeasuredData(images)
    catalog = open_catalog(spec)
    train_split = spec.train_split if spec.train_split in catalog.splits else catalog.splits[0]
    test_splits = [
        name for name in ("test", "validation") if name in catalog.splits and name != train_split
    ]
    class_names = catalog.class_names if len(catalog.class_names) > 1 else ()
    test = catalog.open(test_splits[0]) if test_splits else None
    return MeasuredData(catalog.open(train_split), test, class_names, catalog.notes)


def open_data(
    config: Settings, pretrained: Pretrained | None, read: DataReader, *, encoding: Any = None
) -> MeasuredData:
    """Checks a config, and reads its data with `run_data` or `whole_data`.

    With the `encoding` that a run stored, the data is encoded as that run's was.
    """
    checks.check_config(config)
    spec = build_data_spec(config, pretrained)
    spec = dataclasses.replace(spec, encoding=json.dumps(encoding or {}))
    if spec.path:
        # The model's classes are checked later, against all that the data has.
        spec = dataclasses.replace(spec, num_classes=ANY_CLASSES)
    return read(spec)
