"""Labelled texts or pairs of texts, from GLUE, TFDS or a user's tables, as arrays of tokens."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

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

# A column with one of these names is taken without asking, whatever other columns there are.
_DECISIVE_LABEL_NAMES = ("label", "labels", "goldlabel")
_DECISIVE_TEXT_NAMES = ("text",)


class _TextSplit(NamedTuple):
    """One split's examples, before they are tokenised."""

    origin: str
    texts: Sequence[tuple[str, ...]]  # One text or two for each example.
    labels: np.ndarray


def open_texts(spec: DataSpec) -> Catalog:
    """Reads and tokenises a TFDS text set, a GLUE task's files, or a user's tables of texts."""
    assert spec.tokenizer
    columns = Columns(tuple(listed(spec.text_columns)), spec.label_column)
    if len(columns.texts) > 2:
        raise InputError("data.text_columns takes one name, or two with a comma between them.")
    if not spec.path and not spec.name:
        raise InputError("No data: set --config.data.path to a CSV, TSV or JSONL file.")
    root = storage.as_path(spec.path) if spec.path else tfds.require_prepared(spec.name)
    if root.is_dir():
        if prepared := tfds.find_prepared(root, spec.name):
            return _open_tfds(root, prepared, spec.tokenizer)
        root = glue.find_folder(root, spec.name)
        if task := glue.recognise(root):
            return _open_glue(root, task, spec.tokenizer)
    return _open_tables(root, columns, spec.tokenizer, spec)


def _open_tfds(root: epath.Path, prepared: epath.Path, tokenizer: Tokenizer) -> Catalog:
    rows_by_split, class_names = tfds.read_texts(prepared)
    splits = {
        name: _from_rows(f"the {name} split of {prepared}", rows, class_names)
        for name, rows in rows_by_split.items()
    }
    return _tokenize(str(root), splits, class_names, tokenizer)


def _open_glue(folder: epath.Path, task: glue.GlueTask, tokenizer: Tokenizer) -> Catalog:
    files = {"train": folder / "train.tsv", "validation": folder / "dev.tsv"}
    splits = {
        name: _from_rows(str(file), glue.read_rows(file, task), task.class_names)
        for name, file in files.items()
    }
    return _tokenize(str(folder), splits, task.class_names, tokenizer)


def _from_rows(origin: str, rows: list[Row], class_names: tuple[str, ...]) -> _TextSplit:
    labels = np.array([class_names.index(row.label) for row in rows])
    return _TextSplit(origin, [row.texts for row in rows], labels)


def _open_tables(
    root: epath.Path, columns: Columns, tokenizer: Tokenizer, spec: DataSpec
) -> Catalog:
    if not find_splits(root):
        raise InputError(
            f"{root} holds no texts. Expected train.csv (or .tsv, .jsonl), GLUE's folders with "
            "a data.name such as glue/rte, or a prepared TFDS data set."
        )
    # Other tasks than classification may have several label columns. The first finds the header.
    header_columns = columns
    further_labels: Sequence[str] = []
    if spec.task != "classification" and len(listed(columns.label)) > 1:
        first_label, *further_labels = listed(columns.label)
        header_columns = columns._replace(label=first_label)
    text_indices: dict[str, list[int]] = {}  # By the origin of each table.

    def read(file: epath.Path) -> tuple[Table, list[int]]:
        storage.check_file(file, storage.MAX_TEXT_BYTES)
        table = open_table(file, text_header(header_columns), **spec.marks)
        *texts, label = locate_columns(table, header_columns)
        text_indices[table.origin] = texts
        _check_guesses(table, texts, label, columns)
        return table, [label, *(table.find(name, "data.label_column") for name in further_labels)]

    tables, file_notes = open_labelled(root, read)
    labels = read_labels(tables, spec)
    splits = {}
    for name, (table, _) in tables.items():
        texts = read_columns(table, text_indices[table.origin])
        splits[name] = _TextSplit(table.origin, texts, labels.targets[name])
    catalog = _tokenize(str(root), splits, labels.names, tokenizer)

    first_table, label_indices = next(iter(tables.values()))
    text_names = [first_table.names[i] for i in text_indices[first_table.origin]]
    label_names = [first_table.names[i] for i in label_indices]
    column_notes = _notes_on_columns(first_table, text_names, label_names)
    encoding = {"texts": text_names, **remembered(first_table, label_indices, labels)}

    def links(split: str) -> Links:
        table, split_label_indices = tables[split]
        return Features(table, [*split_label_indices, *text_indices[table.origin]], spec).links

    return dataclasses.replace(
        catalog,
        notes=(*file_notes, *column_notes, *labels.notes, *catalog.notes),
        # The tokens are final, so only the way in which the table was read is left to record.
        encode=lambda sources: (sources, dict(encoding), []),
        links=links,
    )


def _notes_on_columns(table: Table, text_names: list[str], label_names: list[str]) -> list[str]:
    notes = [f"Text: {', '.join(text_names)}. Label: {', '.join(label_names)}."]
    unused = [name for name in table.names if name and name not in (*text_names, *label_names)]
    if unused:
        notes.append(f"Columns that are not used: {few(unused)}.")
    return notes


def _check_guesses(table: Table, texts: Sequence[int], label: int, given: Columns) -> None:
    """Checks the choice of the label's and the texts' columns, unless the user named them."""
    if not given.label:
        usual_labels = [(name,) for name in USUAL_NAMES]
        _check_no_rival(table, "label_column", [label], usual_labels, _DECISIVE_LABEL_NAMES)
    if not given.texts:
        _check_no_rival(table, "text_columns", texts, TEXT_COLUMNS, _DECISIVE_TEXT_NAMES)


def _check_no_rival(
    table: Table,
    key: str,
    chosen: Sequence[int],
    usual: Sequence[tuple[str, ...]],
    decisive: Sequence[str],
) -> None:
    """Asks the user to set `data.<key>` if other columns have as good a claim as the chosen one.

    Args:
      table: the table whose columns were guessed.
      key: the key that would name them.
      chosen: the indices of the columns that were guessed. A pair is never doubted.
      usual: the sets of names that such columns usually have.
      decisive: the names that settle the matter.
    """
    chosen_names = {plain(table.names[i]) for i in chosen}
    if len(chosen_names) != 1 or not chosen_names.isdisjoint(decisive):
        return
    other_names = set(map(plain, table.names)) - chosen_names
    rivals = [",".join(names) for names in usual if set(names) <= other_names]
    if rivals:
        raise InputError(
            f"In {table.origin}, data.{key} could be {table.names[chosen[0]]} or "
            f"{' or '.join(rivals)}; set it."
        )


def read_columns(table: Table, indices: Sequence[int]) -> Sequence[tuple[str, ...]]:
    """Returns the text, or the pair of texts, in each row. An empty text is an error."""
    rows = Cells(table, indices)
    for row, texts in enumerate(rows):
        if not all(texts):
            raise InputError(f"{table.at(row)}: a text is empty; fill it in, or remove the row.")
    return rows


def _tokenize(
    origin: str,
    splits: Mapping[str, _TextSplit],
    class_names: tuple[str, ...],
    tokenizer: Tokenizer,
) -> Catalog:
    """Makes a catalog whose inputs are the tokens of these splits."""
    texts_per_example = {len(split.texts[0]) for split in splits.values() if split.texts}
    if len(texts_per_example) > 1:
        raise InputError(
            f"{origin} mixes single texts with pairs; give all files the same columns."
        )
    sources = {}
    notes = []
    for name, split in splits.items():
        if not split.texts:
            raise InputError(f"{split.origin} holds no examples; restore it.")
        tokens, num_cut = tokenizer.encode(split.texts)
        labels = split.labels.astype(np.int32) if split.labels.ndim == 1 else split.labels
        sources[name] = ArraySource(tokens, labels, split.origin)
        if num_cut:
            notes.append(
                f"{num_cut:,} of {len(split.texts):,} {name} examples are cut to data.max_length."
            )
    # A GLUE task is known by its classes, in whichever form its data came.
    glue_scores = {task.class_names: task.main_score for task in glue.TASKS.values()}
    main_score = glue_scores.get(class_names, "accuracy")
    return Catalog(
        origin, tuple(sources), sources.__getitem__, class_names, main_score, tuple(notes)
    )
