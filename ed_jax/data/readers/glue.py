"""GLUE's RTE, MRPC and CoLA (Wang et al. 2019), from their original TSV files."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from etils import epath

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.data.readers.rows import Record, Row, make_row, split_lines
from ed_jax.data.tables.headers import find_encoding, open_text


class GlueTask(NamedTuple):
    """The layout of one task's TSV files."""

    header: tuple[str, ...]  # Empty for none.
    width: int
    columns: tuple[int, ...]  # Of the texts, and last of the label.
    labels: tuple[str, ...]  # As the files spell them.
    class_names: tuple[str, ...]  # As TFDS does.
    main_score: str = "accuracy"


_ENTAILMENT = ("entailment", "not_entailment")
TASKS = {
    "rte": GlueTask(
        ("index", "sentence1", "sentence2", "label"), 4, (1, 2, 3), _ENTAILMENT, _ENTAILMENT
    ),
    "mrpc": GlueTask(
        ("Quality", "#1 ID", "#2 ID", "#1 String", "#2 String"),
        5,
        (3, 4, 0),
        ("0", "1"),
        ("not_equivalent", "equivalent"),
    ),
    "cola": GlueTask((), 4, (3, 1), ("0", "1"), ("unacceptable", "acceptable"), "matthews"),
}


def find_folder(root: epath.Path, name: str) -> epath.Path:
    """The folder of the task `glue/NAME` within a folder of tasks, or else `root` itself."""
    wanted = name.lower().removeprefix("glue/")
    children = storage.visible_children(root) if wanted in TASKS else []
    return next((child for child in children if child.name.lower() == wanted), root)


def recognise(folder: epath.Path) -> GlueTask | None:
    """The task whose files a folder holds, by the first row of `train.tsv`."""
    if not (folder / "train.tsv").exists():
        return None
    for _, cells in itertools.islice(_records(folder / "train.tsv"), 2):
        if tuple(cells) == TASKS["mrpc"].header:
            return TASKS["mrpc"]
        if len(cells) == 4 and cells[1] in ("0", "1") and set(cells[2]) <= set("*?"):
            return TASKS["cola"]
        # Other sets have RTE's header, and other labels.
        if len(cells) == 4 and cells[0].isdigit() and cells[3] in _ENTAILMENT:
            return TASKS["rte"]
    return None


def _records(path: epath.Path) -> Iterator[Record]:
    storage.check_file(path, storage.MAX_TEXT_BYTES)
    with open_text(path, find_encoding(path)) as text:
        for number, line in enumerate(text, 1):
            yield from split_lines(line, "\t", number)


def read_rows(path: epath.Path, task: GlueTask) -> list[Row]:
    """The rows, with class names for labels. In these files a quote is an ordinary character."""
    rows = []
    for number, (line, cells) in enumerate(_records(path)):
        if not number and [c.lower() for c in cells] == [c.lower() for c in task.header]:
            continue
        if len(cells) != task.width or cells[task.columns[-1]].strip() not in task.labels:
            raise InputError(
                f"{path}, line {line}: expected {task.width} cells, with a label of "
                f"{' or '.join(task.labels)}. Restore the original file."
            )
        row = make_row(path, line, [cells[i] for i in task.columns])
        rows.append(row._replace(label=task.class_names[task.labels.index(row.label)]))
    return rows
