"""The time and the memory that it takes to load a large table."""

import pathlib
import time

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet

from ed_jax import storage
from ed_jax.data.datasets import load_dataset
from ed_jax.data.readers.rows import Columns, text_header
from ed_jax.data.readers.texts import read_columns
from ed_jax.data.spec import DataSpec
from ed_jax.data.tables.files import open_table

from .timing import Figures, peak_mib

COLUMNS = 50
FILES = ("table.csv", "table.parquet", "texts.tsv")


def write(path: pathlib.Path, rows: int) -> pathlib.Path:
    """Writes a random table in the format that the path's suffix names.

    A `.tsv` file has a label and a text. The others have a label, a category, and numbers with all
    of float32's digits, a few of which are missing.
    """
    rng = np.random.default_rng(0)
    columns = {"label": pa.array(rng.integers(3, size=rows))}
    if path.suffix == ".tsv":
        columns["text"] = pa.array([f"{'a few words ' * 9}{row}" for row in range(rows)])
    else:
        columns["kind"] = pa.array(rng.choice(["red", "green"], rows))
        for i in range(COLUMNS - 2):
            missing = rng.random(rows) < 0.01 if i < 3 else None
            columns[f"x{i}"] = pa.array(rng.standard_normal(rows, np.float32), mask=missing)
    if path.suffix == ".parquet":
        parquet.write_table(pa.table(columns), path)
    else:
        delimiter = "\t" if path.suffix == ".tsv" else ","
        options = csv.WriteOptions(delimiter=delimiter, quoting_style="none")
        csv.write_csv(pa.table(columns), path, options)
    return path


def load(path: pathlib.Path) -> Figures:
    """Times the way from a file to standardised, stratified splits, or to rows of texts."""
    before_mib = peak_mib()
    start = time.perf_counter()
    if path.suffix == ".tsv":
        table = open_table(storage.as_path(path), text_header(Columns()))
        read_columns(table, [table.find("text", "")])
    else:
        load_dataset(DataSpec(path=str(path), stratify=True))
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "before_mib": before_mib, "file_mib": path.stat().st_size / 2**20}


def train(path: pathlib.Path, workdir: pathlib.Path) -> None:
    """Trains a run of one step, for `predict` to load."""
    from ed_jax import training

    keys = {"data.path": path, "train.steps": 1, "ed.weight": 0, "measure.num_paths": 0}
    config = training.override(training.load_config("tabular"), keys)
    training.train_and_evaluate(config, workdir, progress=False)


def predict(path: pathlib.Path, workdir: pathlib.Path) -> Figures:
    """Times the way from a table to a file of predictions."""
    from ed_jax import training
    from ed_jax.analysis.predict import write_predictions

    run = training.load_run(workdir)
    data = storage.as_path(path)
    out = storage.as_path(path.with_name("predictions.csv"))
    start = time.perf_counter()
    count = write_predictions(run, data, out, lambda rows: None)
    return {"predictions": count, "seconds": time.perf_counter() - start}
