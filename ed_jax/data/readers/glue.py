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
    """The layout of one task's TSV files.

    Attributes:
      header: the cells of the first row, or none if the files have no header.
      width: the number of cells in a row.
      columns: the positions of the texts, and last that of the label.
      labels: the labels as the files spell them.
      class_names: the labels as TFDS spells them.
      main_score: the score by which GLUE judges the task.
    """

    header: tuple[str, ...]
    width: int
    columns: tuple[int, ...]
    labels: tuple[str, ...]
    class_names: tuple[str, ...]
    main_score: str = "accuracy"


_ENTAILMENT = ("entailment", "not_entailment")
TASKS = {
    "rte": GlueTask(
        header=("index", "sentence1", "sentence2", "label"),
        width=4,
        columns=(1, 2, 3),
        labels=_ENTAILMENT,
        class_names=_ENTAILMENT,
    ),
    "mrpc": GlueTask(
        header=("Quality", "#1 ID", "#2 ID", "#1 String", "#2 String"),
        width=5,
        columns=(3, 4, 0),
        labels=("0", "1"),
        class_names=("not_equivalent", "equivalent"),
    ),
    "cola": GlueTask(
        header=(),
        width=4,
        columns=(3, 1),
        labels=("0", "1"),
        class_names=("unacceptable", "acceptable"),
        main_score="matthews",
    ),
}


def find_folder(root: epath.Path, name: str) -> epath.Path:
    """Returns the folder of the task `glue/NAME` in a folder of tasks, or else `root` itself."""
    wanted = name.lower().removeprefix("glue/")
    children = storage.visible_children(root) if wanted in TASKS else []
    return next((child for child in children if child.name.lower() == wanted), root)


def recognise(folder: epath.Path) -> GlueTask | None:
    """Tells which task's files a folder holds, if any, by the first two rows of `train.tsv`."""
    if not (folder / "train.tsv").exists():
        return None
    for _, cells in itertools.islice(_records(folder / "train.tsv"), 2):
        if tuple(cells) == TASKS["mrpc"].header:
            return TASKS["mrpc"]
        # CoLA's third cell is the mark by which the sentence's author judged it.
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
    """Reads a file's rows, with class names for labels. A quote is an ordinary character here."""
    header = [cell.lower() for cell in task.header]
    label_column = task.columns[-1]
    rows = []
    for number, (line, cells) in enumerate(_records(path)):
        if number == 0 and [cell.lower() for cell in cells] == header:
            continue
        if len(cells) != task.width or cells[label_column].strip() not in task.labels:
            raise InputError(
                f"{path}, line {line}: expected {task.width} cells, with a label of "
                f"{' or '.join(task.labels)}. Restore the original file."
            )
        row = make_row(path, line, [cells[i] for i in task.columns])
        class_name = task.class_names[task.labels.index(row.label)]
        rows.append(row._replace(label=class_name))
    return rows
