"""From a name or a location to training, validation and test splits."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.data import classes, sources, targets
from ed_jax.data.readers import texts
from ed_jax.data.readers.folders import is_image
from ed_jax.data.sources import Catalog, Source, few
from ed_jax.data.spec import DataSpec, Form
from ed_jax.data.splits import encode_splits, make_splits, open_split
from ed_jax.data.tables.files import table_suffix
from ed_jax.data.targets import Scaling

ANY_CLASSES = 10**6  # As `num_classes`, for data that is matched to a model's classes later.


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
        the mean and scale of standardised `inputs` and `targets`. Whether texts are `pairs`. For
        data that was passed in Python, a frame's `input_names`, or an array's `input_range`.
        With two classes, the rarer one is the `f1_class`.
      groups: each example's, in a held-out split whose examples are linked.
      foldable: whether it has no test set of its own, so that `data.folds` applies.
    """

    splits: dict[str, Source]
    class_names: tuple[str, ...]
    num_classes: int
    fingerprint: dict[str, str]
    notes: tuple[str, ...]
    scores: tuple[str, ...] = ("accuracy", "loss")
    main_score: str = "accuracy"
    encoding: dict[str, Any] = dataclasses.field(default_factory=dict)
    groups: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    foldable: bool = False


def load_dataset(spec: DataSpec) -> Dataset:
    """Reads, checks and splits the data at a location."""
    catalog = open_catalog(spec)
    found = len(catalog.class_names)
    if spec.task != "classification":
        return from_catalog(catalog, spec, found)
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
    return from_catalog(catalog, spec, spec.num_classes or found)


def from_catalog(catalog: Catalog, spec: DataSpec, num_outputs: int) -> Dataset:
    """Splits and encodes what a location holds, for a model with so many outputs."""
    splits, groups, notes, foldable = make_splits(catalog, spec)
    splits, encoding, said = encode_splits(catalog, splits, spec)
    for name in {*splits} - {"test"} if spec.label_noise else ():
        splits[name] = targets.redrawn(splits[name], spec.label_noise, len(catalog.class_names))
    if catalog.class_names and spec.task != "regression":
        said += targets.describe_classes(splits, catalog.class_names)
    if spec.shortcut:
        from ed_jax.data.readers.builtin import add_shortcut

        splits = add_shortcut(splits)
    fingerprint = {name: sources.fingerprint(source) for name, source in splits.items()}
    if units := Scaling.stored(encoding, "targets"):  # Standardised, all units look alike.
        fingerprint["the targets' units"] = " ".join(f"{x:.6g}" for x in units.mean + units.scale)
    if spec.tokenizer:
        encoding["pairs"] = bool(np.asarray(splits["train"][0][0])[1].any())
    scores = Dataset.scores + (("f1", "matthews") if spec.tokenizer or catalog.encode else ())
    scores += ("calibration_error", "confidence")
    names, labels = catalog.class_names, targets.known_labels(splits["train"])
    # GLUE's makers have named the class of its F1.
    two = spec.task == "classification" and num_outputs == len(names) == 2
    if two and labels is not None and (catalog.encode or not spec.tokenizer):
        encoding["f1_class"] = int(2 * np.count_nonzero(labels) <= len(splits["train"]))
    every = (*catalog.notes, *said, *notes)
    scoring = scores, catalog.main_score
    return Dataset(
        splits, names, num_outputs, fingerprint, every, *scoring, encoding, groups, foldable
    )


def open_catalog(spec: DataSpec) -> Catalog:
    """Tells from what lies at `spec.path` whether it is a table, arrays, TFDS or image folders."""
    catalog = _read_catalog(spec)
    if spec.task != "classification" and np.ndim(catalog.open(catalog.splits[0])[0][1]) != 1:
        raise InputError(
            f"{catalog.origin} has one class an example; task={spec.task} takes tables and arrays."
        )
    return catalog


def _read_catalog(spec: DataSpec) -> Catalog:
    from ed_jax.data.readers import arrays, builtin, folders, tfds
    from ed_jax.data.tables.catalog import open_features

    if spec.path and not storage.as_path(spec.path).exists():
        raise InputError(
            f"data.path {storage.as_path(spec.path)} does not exist; check its spelling."
        )
    if spec.name == "synthetic" and not spec.path:
        form, validates = spec.synthetic or Form(), spec.test_split.startswith("val")
        held_out = "validation" if validates else "test"
        return builtin.open_synthetic(form, spec.num_classes, spec.task, held_out)
    if spec.tokenizer:
        return texts.open_texts(spec)
    if not spec.path:
        if spec.name == "modular_division":
            return builtin.open_division(spec.num_classes or 97)
        if spec.name == "digits":
            return builtin.open_digits()
        if spec.name == "mnist1d":
            return builtin.open_mnist1d(spec.train_examples, spec.test_examples)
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
        return open_features(path, spec)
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
    found = arrays.open_npz(
        files, str(path), num_classes=spec.num_classes, task=spec.task, **pixels
    )
    unread = [f"Beside the .npz files, these are not read: {few(others)}."] if others else []
    return dataclasses.replace(found, notes=(*found.notes, *unread))


def open_held_out(
    spec: DataSpec, class_names: Sequence[str], split: str = ""
) -> tuple[Source, list[str]]:
    """A split of other data, by default the one to test on, as a run's own. And notes on it."""
    catalog = open_catalog(
        dataclasses.replace(spec, num_classes=ANY_CLASSES) if spec.path else spec
    )
    split = split or next(
        (s for s in ("test", "validation") if s in catalog.splits), catalog.splits[0]
    )
    source = open_split(catalog, split, "test_split")
    notes = [*catalog.notes, *[f"Its {split} split is scored."] * (len(catalog.splits) > 1)]
    source, why = classes.relabelled(source, catalog.class_names, class_names, spec.task)
    if why:
        raise InputError(f"{catalog.origin} has {why}; rename or remove it.")
    encoded, _, said = encode_splits(catalog, {split: source}, spec)
    return encoded[split], notes + said


def _holds_tables(path: epath.Path) -> bool:
    if not path.is_dir():
        if path.suffix.lower() in (".xls", ".ods", ".numbers"):
            raise InputError(f"{path} is in a format that is not read; save it as .xlsx or CSV.")
        return bool(table_suffix(path)) or path.suffix.lower() in (".txt", ".tab", ".dat", ".data")
    children = storage.visible_children(path)
    other = any(c.is_dir() or c.suffix.lower() == ".npz" or is_image(c.name) for c in children)
    return any(map(table_suffix, children)) and not other and not (path / "features.json").exists()
