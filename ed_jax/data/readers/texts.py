"""Labelled texts or pairs of texts, from GLUE, TFDS or a user's tables, as arrays of tokens."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.data.links import Links
from ed_jax.data.readers import glue, tfds
from ed_jax.data.readers.rows import TEXT_COLUMNS, Cells, Columns, Row, locate_columns, text_header
from ed_jax.data.sources import ArraySource, Catalog, few
from ed_jax.data.spec import DataSpec, Tokenizer
from ed_jax.data.tables.catalog import open_labelled, remembered
from ed_jax.data.tables.features import Features
from ed_jax.data.tables.files import find_splits, open_table
from ed_jax.data.tables.labels import USUAL_NAMES, listed, read_labels
from ed_jax.data.tables.table import Table, plain

Splits = Mapping[str, tuple[str, list[Row]]]  # Each split's origin and rows.


def open_texts(spec: DataSpec) -> Catalog:
    """A GLUE task, or a user's tables of texts."""
    path, name, tokenizer = spec.path, spec.name, spec.tokenizer
    columns = Columns(tuple(listed(spec.text_columns)), spec.label_column)
    assert tokenizer
    if len(columns.texts) > 2:
        raise InputError("data.text_columns takes one name, or two with a comma between them.")
    if not path and not name:
        raise InputError("No data: set --config.data.path to a CSV, TSV or JSONL file.")
    root = storage.as_path(path) if path else tfds.require_prepared(name)
    if root.is_dir() and (prepared := tfds.find_prepared(root, name)):
        rows, class_names = tfds.read_texts(prepared)
        splits = {split: (f"the {split} split of {prepared}", rows[split]) for split in rows}
    elif root.is_dir() and (task := glue.recognise(root := glue.find_folder(root, name))):
        files = {"train": root / "train.tsv", "validation": root / "dev.tsv"}
        splits = {split: (str(file), glue.read_rows(file, task)) for split, file in files.items()}
        class_names = task.class_names
    else:
        return _open_tables(root, columns, tokenizer, spec)
    examples = {
        split: (where, [r.texts for r in own], np.array([class_names.index(r.label) for r in own]))
        for split, (where, own) in splits.items()
    }
    return _catalog(str(root), examples, class_names, tokenizer)


def _open_tables(
    root: epath.Path, columns: Columns, tokenizer: Tokenizer, spec: DataSpec
) -> Catalog:
    if not find_splits(root):
        raise InputError(
            f"{root} holds no texts. Expected train.csv (or .tsv, .jsonl), GLUE's folders with "
            "a data.name such as glue/rte, or a prepared TFDS data set."
        )
    several = [] if spec.task == "classification" else listed(columns.label)[1:]
    first = columns._replace(label=listed(columns.label)[0]) if several else columns
    text_columns = {}

    def read(file: epath.Path) -> tuple[Table, list[int]]:
        storage.check_file(file, storage.MAX_TEXT_BYTES)
        table = open_table(file, text_header(first), **spec.marks)
        *own, label = locate_columns(table, first)
        text_columns[table.origin] = own
        _check_guesses(table, own, label, columns)
        return table, [label, *(table.find(name, "data.label_column") for name in several)]

    splits, notes = open_labelled(root, read)
    labels = read_labels(splits, spec)
    examples = {
        split: (
            table.origin,
            read_columns(table, text_columns[table.origin]),
            labels.targets[split],
        )
        for split, (table, _) in splits.items()
    }
    table, indices = next(iter(splits.values()))
    text, label = ([table.names[i] for i in own] for own in (text_columns[table.origin], indices))
    notes += (f"Text: {', '.join(text)}. Label: {', '.join(label)}.",)
    if rest := [n for n in table.names if n and n not in (*text, *label)]:
        notes += (f"Columns that are not used: {few(rest)}.",)
    catalog = _catalog(str(root), examples, labels.names, tokenizer)
    encoding = {"texts": text, **remembered(table, indices, labels)}

    def links(split: str) -> Links:
        own, taken = splits[split]
        return Features(own, [*taken, *text_columns[own.origin]], spec).links

    notes += (*labels.notes, *catalog.notes)
    return dataclasses.replace(
        catalog, notes=notes, encode=lambda own: (own, dict(encoding), []), links=links
    )


def _check_guesses(table: Table, texts: Sequence[int], label: int, given: Columns) -> None:
    """Asks where two columns have as good a claim. One named `label` or `text` settles it."""
    for key, named, chosen, usual, plainest in (
        (
            "label_column",
            given.label,
            [label],
            [(n,) for n in USUAL_NAMES],
            ("label", "labels", "goldlabel"),
        ),
        ("text_columns", given.texts, texts, TEXT_COLUMNS, ("text",)),
    ):
        names, own = set(map(plain, table.names)), {plain(table.names[i]) for i in chosen}
        rivals = [",".join(x) for x in usual if set(x) <= names and not set(x) & own]
        if rivals and not named and not own & set(plainest) and len(own) == 1:
            raise InputError(
                f"In {table.origin}, data.{key} could be {table.names[chosen[0]]} or "
                f"{' or '.join(rivals)}; set it."
            )


def read_columns(table: Table, indices: Sequence[int]) -> Sequence[tuple[str, ...]]:
    """The text, or the pair of texts, in each row."""
    rows = Cells(table, indices)
    for row, texts in enumerate(rows):
        if not all(texts):
            raise InputError(f"{table.at(row)}: a text is empty; fill it in, or remove the row.")
    return rows


def _catalog(
    origin: str, examples: Mapping[str, Any], class_names: tuple[str, ...], tokenizer: Tokenizer
) -> Catalog:
    """`examples` has the origin, the texts and the labels of each split."""
    if len({len(row) for _, texts, _ in examples.values() for row in texts[:1]}) > 1:
        raise InputError(
            f"{origin} mixes single texts with pairs; give all files the same columns."
        )
    sources, notes = {}, []
    for split, (where, texts, labels) in examples.items():
        if not texts:
            raise InputError(f"{where} holds no examples; restore it.")
        tokens, cut = tokenizer.encode(texts)
        labels = labels.astype(np.int32) if labels.ndim == 1 else labels
        sources[split] = ArraySource(tokens, labels, where)
        if cut:
            notes.append(f"{cut:,} of {len(texts):,} {split} examples are cut to data.max_length.")
    scores = {task.class_names: task.main_score for task in glue.TASKS.values()}
    main_score = scores.get(class_names, "accuracy")
    return Catalog(
        origin, tuple(sources), sources.__getitem__, class_names, main_score, tuple(notes)
    )
