"""From a name or a location to training, validation and test splits."""

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.data import _classes, _targets, sources
from ed_jax.data._targets import Scaling
from ed_jax.data.readers import tables, texts
from ed_jax.data.readers._table_files import table_suffix
from ed_jax.data.readers._tree import few, is_image
from ed_jax.data.sources import ArraySource, Catalog, Source

_ANY_CLASSES = 10**6  # As `num_classes`, for data that is matched to a model's classes later.


@dataclasses.dataclass(frozen=True)
class DataSpec:
    """Which data to read and how to split it. The fields are the config's `data.*` keys.

    With a `tokenizer` the data is text. `encoding` is a run's `Dataset.encoding` as JSON, to be
    used in place of one from this data's training split.
    """

    name: str = ""
    path: str = ""
    train_split: str = "train"
    validation_split: str = ""
    test_split: str = "test"
    validation_fraction: float = 0.1
    test_fraction: float = 0.2
    train_examples: int = 0
    num_classes: int = 0
    layout: str = "auto"
    pixel_range: tuple[float, ...] = ()
    shortcut: bool = False
    text_columns: str = ""
    label_column: str = ""
    tokenizer: texts.Tokenizer | None = None
    task: str = "classification"
    stratify: bool = False
    standardize: bool = False
    feature_columns: str = ""
    ignore_columns: str = ""
    categorical_columns: str = ""
    decimal: str = "auto"
    folders: str = "auto"
    encoding: str = ""


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Labelled splits.

    Attributes:
      splits: `train`, `test`, usually `validation`, and any further test sets.
      class_names: in the order of the labels.
      num_classes: the width of a classifier for it.
      fingerprint: a hash of each split's content.
      notes: choices made on the user's behalf, to be shown.
      scores: what is reported of each split.
      main_score: the one by which settings are chosen.
      encoding: what was taken from the training split: how a table's `columns` are encoded, and
        the mean and scale of standardised `inputs` and `targets`.
    """

    splits: dict[str, Source]
    class_names: tuple[str, ...]
    num_classes: int
    fingerprint: dict[str, str]
    notes: tuple[str, ...]
    scores: tuple[str, ...] = ("accuracy", "loss")
    main_score: str = "accuracy"
    encoding: dict[str, Any] = dataclasses.field(default_factory=dict)


def load_dataset(spec: DataSpec) -> Dataset:
    """Reads, checks and splits the data at a location."""
    catalog = open_catalog(spec)
    found = len(catalog.class_names)
    if spec.task != "classification":
        return _from_catalog(catalog, spec, found)
    if 0 < spec.num_classes < found:
        raise InputError(
            f"Labels are out of range: {catalog.origin} has {found} classes, but data.num_classes "
            f"is {spec.num_classes}. Set it to {found}, or to 0 to follow the data."
        )
    if found < 2:
        raise InputError(
            f"{catalog.origin} has only the class {catalog.class_names[0]!r}; a classifier needs "
            "two. For images, data.path is the folder that holds the class folders. "
            f"{' '.join(catalog.notes)}".strip()
        )
    return _from_catalog(catalog, spec, spec.num_classes or found)


def _from_catalog(catalog: Catalog, spec: DataSpec, num_outputs: int) -> Dataset:
    splits, notes = _split(catalog, spec)
    splits, encoding, said = _encode(catalog, splits, spec)
    if catalog.class_names and spec.task != "regression":
        said += _targets.describe_classes(splits, catalog.class_names)
    if spec.shortcut:
        from ed_jax.data.transforms.shortcut import add_shortcut

        splits = add_shortcut(splits)
    fingerprint = {name: sources.fingerprint(source) for name, source in splits.items()}
    if units := Scaling.stored(encoding, "targets"):  # Standardised, all units look alike.
        fingerprint["the targets' units"] = " ".join(f"{x:.6g}" for x in units.mean + units.scale)
    scores = Dataset.scores + (("f1", "matthews") if spec.tokenizer or catalog.encode else ())
    scores += ("calibration_error", "confidence")
    names, notes = catalog.class_names, (*catalog.notes, *said, *notes)
    return Dataset(
        splits, names, num_outputs, fingerprint, notes, scores, catalog.main_score, encoding
    )


def _encode(
    catalog: Catalog, splits: dict[str, Source], spec: DataSpec
) -> tuple[dict[str, Source], dict[str, Any], list[str]]:
    """Applies whatever must be learnt from the training split alone."""
    stored = json.loads(spec.encoding or "{}")
    splits, encoding, notes = catalog.encode(splits, stored) if catalog.encode else (splits, {}, [])
    train: Any = next(iter(splits.values()))
    whole = isinstance(train, ArraySource)
    train = train if whole else sources.sample(train, _targets.MAX_READ)
    inputs, targets = (Scaling.stored(stored, name) for name in ("inputs", "targets"))
    if spec.task == "regression":
        targets = targets or Scaling.of(_targets.labels_of(train))
    if spec.standardize and not (catalog.encode or spec.encoding) and _are_features(train[0][0]):
        rows = train.inputs if whole else np.stack([train[i][0] for i in range(len(train))])
        inputs, notes = Scaling.of(rows), ["The features are standardised."]
    scalings = {"inputs": inputs, "targets": targets}
    encoding |= {name: scaling._asdict() for name, scaling in scalings.items() if scaling}
    return {k: _targets.scaled(x, inputs, targets) for k, x in splits.items()}, encoding, notes


def _are_features(example: Any) -> bool:
    return isinstance(example, np.ndarray) and example.ndim == 1


def open_catalog(spec: DataSpec) -> Catalog:
    """Tells from what lies at `spec.path` whether it is a table, arrays, TFDS or image folders."""
    catalog = _read_catalog(spec)
    if spec.task != "classification" and np.ndim(catalog.open(catalog.splits[0])[0][1]) != 1:
        raise InputError(
            f"{catalog.origin} has one class an example; task={spec.task} takes tables and arrays."
        )
    return catalog


def _read_catalog(spec: DataSpec) -> Catalog:
    from ed_jax.data.readers import _tabular, digits, folders, modular, npz, tfds

    if spec.path and not storage.as_path(spec.path).exists():
        raise InputError(
            f"data.path {storage.as_path(spec.path)} does not exist; check its spelling."
        )
    if spec.tokenizer:
        names = tuple(name.strip() for name in spec.text_columns.split(",") if name.strip())
        columns = tables.Columns(names, spec.label_column)
        return texts.open_texts(spec.path, spec.name, columns, spec.tokenizer, spec=spec)
    if not spec.path:
        if spec.name == "modular_division":
            return modular.open_division(spec.num_classes or 97)
        if spec.name == "digits":
            return digits.open_digits()
        if spec.name == "custom":
            raise InputError("That run's data was passed in Python; pass it again, or give --data.")
        if not spec.name:
            raise InputError(
                "No data: set --config.data.path to a table, to a folder of images by class, to "
                ".npz arrays or to a TFDS directory."
            )
        return tfds.open_tfds(tfds.require_prepared(spec.name))

    path = storage.as_path(spec.path)
    if _holds_tables(path):
        return _tabular.open_features(path, spec)
    if path.is_dir():
        if prepared := tfds.find_prepared(path, spec.name):
            return tfds.open_tfds(prepared)
        children = storage.visible_children(path)
        parts = [c for c in children if sources.standard_split_name(c.name) and c.is_dir()]
        children += [file for part in parts for file in storage.visible_children(part)]
        files = [child for child in children if child.suffix.lower() == ".npz"]
        others = [c.name for c in children if c not in (*files, *parts)]
        if not files:
            return folders.open_folders(path, reading=spec.folders)
    else:
        files, others = [path], []
    pixels: dict[str, Any] = {"layout": spec.layout, "pixel_range": spec.pixel_range}
    found = npz.open_npz(files, str(path), num_classes=spec.num_classes, task=spec.task, **pixels)
    unread = [f"Beside the .npz files, these are not read: {few(others)}."] if others else []
    return dataclasses.replace(found, notes=(*found.notes, *unread))


def _open_held_out(
    spec: DataSpec, class_names: Sequence[str], split: str = ""
) -> tuple[Source, list[str]]:
    """A split of other data, by default the one to test on, as a run's own. And notes on it."""
    catalog = open_catalog(
        dataclasses.replace(spec, num_classes=_ANY_CLASSES) if spec.path else spec
    )
    split = split or next(
        (s for s in ("test", "validation") if s in catalog.splits), catalog.splits[0]
    )
    source = _open_split(catalog, split, "test_split")
    notes = [*catalog.notes, *[f"Its {split} split is scored."] * (len(catalog.splits) > 1)]
    source, why = _classes.relabelled(source, catalog.class_names, class_names, spec.task)
    if why:
        raise InputError(f"{catalog.origin} has {why}; rename or remove it.")
    return _encode(catalog, {split: source}, spec)[0][split], notes


def _holds_tables(path: epath.Path) -> bool:
    if not path.is_dir():
        if path.suffix.lower() in (".xls", ".ods", ".numbers"):
            raise InputError(f"{path} is in a format that is not read; save it as .xlsx or CSV.")
        return bool(table_suffix(path)) or path.suffix.lower() in (".txt", ".tab", ".dat", ".data")
    children = storage.visible_children(path)
    other = any(c.is_dir() or c.suffix.lower() == ".npz" or is_image(c.name) for c in children)
    return any(map(table_suffix, children)) and not other and not (path / "features.json").exists()


def _split(catalog: Catalog, spec: DataSpec) -> tuple[dict[str, Source], tuple[str, ...]]:
    """Opens the named splits, and holds out of training those that the data lacks."""
    notes = []
    train = _open_split(catalog, spec.train_split, "train_split")
    test_name = spec.test_split
    held_out_names = ("test", "validation")
    if test_name in held_out_names and test_name not in catalog.splits:
        test_name = next((name for name in held_out_names if name in catalog.splits), "")
        notes.append(f"The data has no {spec.test_split} split.")
        if test_name:
            notes.append(f"Its {test_name} split is the test set.")
    if test_name:
        test = _open_split(catalog, test_name, "test_split")
    else:
        train, test = _hold_out(train, spec, "test_fraction")
        notes.append(f"{len(test):,} examples are held out of training to test on.")

    held_out = {"test": test}
    taken = any(name.startswith("val") for name in (test_name, spec.train_split))
    if spec.validation_split or ("validation" in catalog.splits and not taken):
        name = spec.validation_split or "validation"
        held_out = {"validation": _open_split(catalog, name, "validation_split"), **held_out}
    elif spec.validation_fraction:
        train, validation = _hold_out(train, spec, "validation_fraction")
        held_out = {"validation": validation, **held_out}
    own = spec.validation_split or ("" if taken else "validation")
    names = [name.partition("[")[0].strip() for name in (spec.train_split, test_name, own)]
    used = {*names, *map(sources.standard_split_name, names)}
    if unused := [name for name in catalog.splits if name not in used]:
        notes.append(f"Splits that are not used: {few(unused)}. data.test_split can name one.")
    if len(train) < 2:
        raise InputError(f"The training split of {catalog.origin} has 1 example; it needs two.")
    return {"train": sources.sample(train, spec.train_examples), **held_out}, tuple(notes)


def _hold_out(source: Source, spec: DataSpec, key: str) -> tuple[Source, Source]:
    fraction = getattr(spec, key)
    count = max(round(fraction * len(source)), 1)
    if len(source) - count < 2:
        raise InputError(
            f"{len(source)} examples are too few to hold out data.{key}={fraction:g} and train "
            "on the rest; add data, or lower it."
        )
    held = sources.fixed_order(len(source))[-count:]
    if spec.stratify and (len(source) <= _targets.MAX_READ or isinstance(source, ArraySource)):
        held = _targets.stratified(_targets.labels_of(source), count)
    kept, held = np.delete(np.arange(len(source)), held), np.sort(held)
    return sources.select(source, kept), sources.select(source, held)


def _open_split(catalog: Catalog, text: str, key: str) -> Source:
    """Opens `name`, or a slice of it in TFDS's notation: `name[:500]`, `name[90%:]`."""
    match = re.fullmatch(r"([^\[]+)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?", text.strip())
    name = match and match[1]
    if name and name not in catalog.splits:
        name = sources.standard_split_name(name)
    if not match or name not in catalog.splits:
        raise InputError(
            f"data.{key} is {text!r}, but {catalog.origin} has the splits "
            f"{', '.join(catalog.splits)}. Name one, or a slice such as train[:80%]."
        )
    source = catalog.open(str(name))
    if match[2] or match[3]:
        size = len(source)
        start, stop = (
            None if end is None else round(int(end[:-1]) * size / 100) if "%" in end else int(end)
            for end in (match[2], match[3])
        )
        source = sources.select(source, np.arange(size)[start:stop])
    if not len(source):
        raise InputError(f"data.{key}={text!r} holds no examples; choose another split or slice.")
    return source
