"""From a name or a location to training, validation and test splits."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from ed_jax import storage
from ed_jax.calibration import SCALED_SCORES
from ed_jax.core.errors import InputError
from ed_jax.data import classes, sources, targets
from ed_jax.data.encoding import encode_splits
from ed_jax.data.readers import texts
from ed_jax.data.readers.folders import is_image
from ed_jax.data.sources import Catalog, Source, few
from ed_jax.data.spec import DataSpec, Form
from ed_jax.data.splits import USUAL_TEST_SPLITS, make_splits, open_split
from ed_jax.data.tables.files import table_suffix
from ed_jax.data.targets import Scaling

# A value of `num_classes` that any label fits, for data that is matched to a model's classes later.
ANY_CLASSES = 10**6

_DEFAULT_PRIME = 97  # The modulus of `modular_division`.
_PLAIN_TEXT_SUFFIXES = (".txt", ".tab", ".dat", ".data")
_UNREAD_SPREADSHEET_SUFFIXES = (".xls", ".ods", ".numbers")


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Labelled splits that are ready for a model, and what is known about them.

    Attributes:
      splits: `train`, `test`, usually `validation`, and any further test sets.
      class_names: the classes' names, in the order of their labels.
      num_classes: the number of outputs of a model for this data.
      fingerprint: a hash of each split's content.
      notes: choices made on the user's behalf, to be shown.
      scores: the names of the scores that are reported for each split.
      main_score: the score by which settings are chosen.
      encoding: what was learnt from the training split, under those of these keys that apply.
        `columns` says how a table is encoded. `inputs` and `targets` hold the mean and scale by
        which they are standardised. `pairs` says whether texts come in pairs. `f1_class` is the
        rarer of two classes. Data that was passed in Python has a frame's `input_names`, or an
        array's `input_range`.
      groups: each example's group, for the held-out splits whose examples are linked.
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
    num_classes = len(catalog.class_names)
    if spec.task != "classification":
        return from_catalog(catalog, spec, num_classes)
    if 0 < spec.num_classes < num_classes:
        raise InputError(
            f"Labels are out of range: {catalog.origin} has {num_classes} classes, but "
            f"data.num_classes is {spec.num_classes}. Set it to {num_classes}, or to 0 to follow "
            "the data."
        )
    if num_classes < 2:
        raise InputError(
            f"{catalog.origin} has only the class {catalog.class_names[0]!r}; a classifier needs "
            "two. For images, data.path is the folder that holds the class folders. "
            f"{' '.join(catalog.notes)}".strip()
        )
    return from_catalog(catalog, spec, spec.num_classes or num_classes)


def from_catalog(catalog: Catalog, spec: DataSpec, num_outputs: int) -> Dataset:
    """Splits and encodes what a catalog holds, for a model with `num_outputs` outputs."""
    unencoded = make_splits(catalog, spec)
    splits, encoding, encoding_notes = encode_splits(catalog, unencoded.sources, spec)
    if spec.label_noise:
        for name in splits.keys() - {"test"}:
            splits[name] = targets.redrawn(splits[name], spec.label_noise, len(catalog.class_names))
    class_notes = []
    if catalog.class_names and spec.task != "regression":
        class_notes = targets.describe_classes(splits, catalog.class_names)
    if spec.shortcut:
        from ed_jax.data.readers.builtin import add_shortcut

        splits = add_shortcut(splits)

    fingerprint = _fingerprints(splits, encoding)
    if spec.tokenizer:
        first_tokens = np.asarray(splits["train"][0][0])
        segment_ids = first_tokens[1]  # They are 1 in the second text of a pair.
        encoding["pairs"] = bool(segment_ids.any())
    f1_class = _f1_class(catalog, spec, splits["train"], num_outputs)
    if f1_class is not None:
        encoding["f1_class"] = f1_class
    return Dataset(
        splits=splits,
        class_names=catalog.class_names,
        num_classes=num_outputs,
        fingerprint=fingerprint,
        notes=(*catalog.notes, *encoding_notes, *class_notes, *unencoded.notes),
        scores=_score_names(catalog, spec),
        main_score=catalog.main_score,
        encoding=encoding,
        groups=unencoded.groups,
        foldable=unencoded.foldable,
    )


def _fingerprints(splits: dict[str, Source], encoding: dict[str, Any]) -> dict[str, str]:
    fingerprints = {name: sources.fingerprint(source) for name, source in splits.items()}
    scaling = Scaling.stored(encoding, "targets")
    if scaling:  # Once they are standardised, targets in any units hash alike.
        numbers = (*scaling.mean, *scaling.scale)
        fingerprints["the targets' units"] = " ".join(f"{number:.6g}" for number in numbers)
    return fingerprints


def _score_names(catalog: Catalog, spec: DataSpec) -> tuple[str, ...]:
    is_text_or_table = spec.tokenizer or catalog.encode
    further_scores = ("f1", "matthews") if is_text_or_table else ()
    return (*Dataset.scores, *further_scores, "calibration_error", "confidence", *SCALED_SCORES)


def _f1_class(catalog: Catalog, spec: DataSpec, train: Source, num_outputs: int) -> int | None:
    """Returns the rarer of two classes, whose F1 is reported, or None if there is no choice."""
    is_binary = spec.task == "classification" and num_outputs == len(catalog.class_names) == 2
    # GLUE's makers have named the class of its F1. Only a user's own table has an `encode` step.
    is_published_text_set = spec.tokenizer and not catalog.encode
    labels = targets.known_labels(train)
    if not is_binary or is_published_text_set or labels is None:
        return None
    return 1 if 2 * np.count_nonzero(labels) <= len(train) else 0


def open_catalog(spec: DataSpec) -> Catalog:
    """Opens a built-in data set, or the texts, tables, arrays, TFDS or images at `spec.path`."""
    catalog = _read_catalog(spec)
    if spec.task != "classification":
        _, first_target = catalog.open(catalog.splits[0])[0]
        if np.ndim(first_target) != 1:
            raise InputError(
                f"{catalog.origin} has one class an example; task={spec.task} takes tables and "
                "arrays."
            )
    return catalog


def _read_catalog(spec: DataSpec) -> Catalog:
    if spec.path and not storage.as_path(spec.path).exists():
        raise InputError(
            f"data.path {storage.as_path(spec.path)} does not exist; check its spelling."
        )
    if spec.name == "synthetic" and not spec.path:
        from ed_jax.data.readers.builtin import open_synthetic

        held_out = "validation" if spec.test_split.startswith("val") else "test"
        return open_synthetic(spec.synthetic or Form(), spec.num_classes, spec.task, held_out)
    if spec.tokenizer:
        return texts.open_texts(spec)
    if spec.path:
        return _open_path(storage.as_path(spec.path), spec)
    return _open_by_name(spec)


def _open_by_name(spec: DataSpec) -> Catalog:
    """Opens a built-in data set, or one that is prepared in TFDS's default directory."""
    from ed_jax.data.readers import builtin, tfds

    if spec.name == "modular_division":
        return builtin.open_division(spec.num_classes or _DEFAULT_PRIME)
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


def _open_path(path: epath.Path, spec: DataSpec) -> Catalog:
    """Tells from what lies at `path` whether it is tables, arrays, TFDS or image folders."""
    from ed_jax.data.readers import folders, tfds
    from ed_jax.data.tables.catalog import open_features

    if _holds_tables(path):
        return open_features(path, spec)
    if not path.is_dir():
        return _open_arrays([path], path, spec)
    if prepared := tfds.find_prepared(path, spec.name):
        return tfds.open_tfds(prepared)

    npz_files, other_names = _list_npz_files(path)
    if not npz_files:
        return folders.open_folders(path, reading=spec.folders)
    catalog = _open_arrays(npz_files, path, spec)
    if not other_names:
        return catalog
    note = f"Beside the .npz files, these are not read: {few(other_names)}."
    return dataclasses.replace(catalog, notes=(*catalog.notes, note))


def _holds_tables(path: epath.Path) -> bool:
    """Tells whether `path` is a table, or a folder of tables that holds no other kind of data."""
    if not path.is_dir():
        suffix = path.suffix.lower()
        if suffix in _UNREAD_SPREADSHEET_SUFFIXES:
            raise InputError(f"{path} is in a format that is not read; save it as .xlsx or CSV.")
        return bool(table_suffix(path)) or suffix in _PLAIN_TEXT_SUFFIXES
    children = storage.visible_children(path)
    has_other_data = any(
        child.is_dir() or _is_npz(child) or is_image(child.name) for child in children
    )
    if has_other_data or not any(map(table_suffix, children)):
        return False
    is_tfds = (path / "features.json").exists()
    return not is_tfds


def _is_npz(path: epath.Path) -> bool:
    return path.suffix.lower() == ".npz"


def _list_npz_files(folder: epath.Path) -> tuple[list[epath.Path], list[str]]:
    """Lists the .npz files in a folder and in its splits' subfolders, and names all else there."""
    entries = storage.visible_children(folder)
    split_folders = [
        entry for entry in entries if sources.standard_split_name(entry.name) and entry.is_dir()
    ]
    for split_folder in split_folders:
        entries += storage.visible_children(split_folder)
    npz_files = [entry for entry in entries if _is_npz(entry)]
    others = [entry for entry in entries if not _is_npz(entry) and entry not in split_folders]
    return npz_files, [entry.name for entry in others]


def _open_arrays(files: list[epath.Path], origin: epath.Path, spec: DataSpec) -> Catalog:
    from ed_jax.data.readers import arrays

    return arrays.open_npz(
        files,
        str(origin),
        num_classes=spec.num_classes,
        layout=spec.layout,
        pixel_range=spec.pixel_range,
        task=spec.task,
    )


def open_held_out(
    spec: DataSpec, class_names: Sequence[str], split: str = ""
) -> tuple[Source, list[str]]:
    """Opens one split of other data for a trained model, labelled and encoded as its run's was.

    Args:
      spec: where the data lies, with the run's `encoding`.
      class_names: the model's classes, to which the data's are matched.
      split: a split or a slice. The default is the test split, else validation, else the first.

    Returns:
      The split, and notes on how it was read.
    """
    if spec.path:
        catalog = open_catalog(dataclasses.replace(spec, num_classes=ANY_CLASSES))
    else:
        catalog = open_catalog(spec)
    if not split:
        usual = [name for name in USUAL_TEST_SPLITS if name in catalog.splits]
        split = usual[0] if usual else catalog.splits[0]
    source = open_split(catalog, split, "test_split")
    notes = list(catalog.notes)
    if len(catalog.splits) > 1:
        notes.append(f"Its {split} split is scored.")
    source, mismatch = classes.relabelled(source, catalog.class_names, class_names, spec.task)
    if mismatch:
        raise InputError(f"{catalog.origin} has {mismatch}; rename or remove it.")
    encoded, _, encoding_notes = encode_splits(catalog, {split: source}, spec)
    return encoded[split], notes + encoding_notes
