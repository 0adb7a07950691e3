"""Labelled texts or pairs of texts, from GLUE, TFDS or a user's tables, as arrays of tokens."""

import re
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
from etils import epath

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.data.readers import glue, tables, tfds
from ed_jax.data.sources import ArraySource, Catalog, standard_split_name

Splits = Mapping[str, tuple[str, list[tables.Row]]]  # Each split's origin and rows.
_MISSING = {"nan", "na", "n/a", "null", "none"}
_SPREADSHEET_ERROR = re.compile(r"#(n/a|div/0!|value!|ref!|name\?|num!|null!)")


class Tokenizer(Protocol):
    """What turns texts into a model's inputs."""

    def encode(self, texts: Sequence[Sequence[str]], /) -> tuple[np.ndarray, int]:
        """The tokens of each example, and the number of examples that were cut."""


def open_texts(path: str, name: str, columns: tables.Columns, tokenizer: Tokenizer) -> Catalog:
    """A GLUE task, or a user's tables of texts."""
    if len(columns.texts) > 2:
        raise InputError("data.text_columns takes one name, or two with a comma between them.")
    if not path and not name:
        raise InputError("No data: set --config.data.path to a CSV, TSV or JSONL file.")
    root = storage.as_path(path) if path else tfds.require_prepared(name)
    splits: Splits
    class_names: tuple[str, ...] = ()
    if not root.is_dir():
        splits = {"train": (str(root), tables.read_table(root, columns))}
    elif prepared := tfds.find_prepared(root, name):
        rows, class_names = tfds.read_texts(prepared)
        splits = {split: (f"the {split} split of {prepared}", rows[split]) for split in rows}
    elif task := glue.recognise(root := glue.find_folder(root, name)):
        files = {"train": root / "train.tsv", "validation": root / "dev.tsv"}
        splits = {split: (str(file), glue.read_rows(file, task)) for split, file in files.items()}
        class_names = task.class_names
    else:
        files = _find_tables(root)
        splits = {split: (str(f), tables.read_table(f, columns)) for split, f in files.items()}
    return _catalog(str(root), splits, class_names or _class_names(splits), tokenizer)


def _find_tables(folder: epath.Path) -> dict[str, epath.Path]:
    files = [f for f in storage.visible_children(folder) if f.suffix.lower() in tables.SUFFIXES]
    if not files:
        raise InputError(
            f"{folder} holds no texts. Expected train.csv (or .tsv, .jsonl), GLUE's folders with "
            "a data.name such as glue/rte, or a prepared TFDS data set."
        )
    if len(files) == 1:
        return {"train": files[0]}
    found: dict[str, epath.Path] = {}
    for file in files:
        names = set(filter(None, map(standard_split_name, re.split(r"[\W_]", file.stem))))
        if len(names) != 1 or names <= set(found):
            raise InputError(
                f"Cannot tell which split {file} is. Keep one file each with train, val (or dev) "
                "and test in its name, or set data.path to a single file."
            )
        found[names.pop()] = file
    return found


def label_key(label: str) -> str:
    """One key for the spellings of a label: `Yes` and `yes`, or `1`, `1.0`, `1,0` and `1e+00`."""
    whole = re.fullmatch(r"([+-]?\d+)([.,]0*)?([eE]\+?0+)?", label)
    return str(int(whole[1])) if whole else " ".join(label.casefold().split())


def _class_names(splits: Splits) -> tuple[str, ...]:
    """The training labels: numbers in their order, or else words in the alphabet's."""
    origin, rows = splits.get("train") or next(iter(splits.values()))
    keys = {label_key(row.label) for row in rows}
    if len(keys) > max(len(rows) / 2, 20):
        raise InputError(
            f"{origin} has {len(keys):,} different labels in {len(rows):,} rows, so they are not "
            "classes; name the right column in data.label_column."
        )
    # Among words, `none` or `na` can be a class.
    numbers = all(re.fullmatch(r"-?\d+", key) for key in keys - _MISSING)
    for row in rows:
        key = label_key(row.label)
        if _SPREADSHEET_ERROR.fullmatch(key) or (numbers and key in _MISSING):
            raise InputError(
                f"{origin}, line {row.line}: the label is {row.label}, which marks a missing "
                "value; fill it in, or remove the row."
            )
    return tuple(sorted(keys, key=int) if numbers else sorted(keys))


def _catalog(
    origin: str, splits: Splits, class_names: tuple[str, ...], tokenizer: Tokenizer
) -> Catalog:
    numbers = {label_key(name): number for number, name in enumerate(class_names)}
    if len({len(row.texts) for _, rows in splits.values() for row in rows}) > 1:
        raise InputError(
            f"{origin} mixes single texts with pairs; give all files the same columns."
        )
    sources, notes = {}, []
    for split, (where, rows) in splits.items():
        if not rows:
            raise InputError(f"{where} holds no examples; restore it.")
        for row in rows:
            if label_key(row.label) not in numbers:
                raise InputError(
                    f"{where}, line {row.line}: the training split has no label {row.label!r}; "
                    "mend or remove the row."
                )
        tokens, cut = tokenizer.encode([row.texts for row in rows])
        labels = np.array([numbers[label_key(row.label)] for row in rows], np.int32)
        sources[split] = ArraySource(tokens, labels, where)
        if cut:
            notes.append(f"{cut:,} of {len(rows):,} {split} examples are cut to data.max_length.")
    scores = {task.class_names: task.main_score for task in glue.TASKS.values()}
    main_score = scores.get(class_names, "accuracy")
    return Catalog(
        origin, tuple(sources), sources.__getitem__, class_names, main_score, tuple(notes)
    )
