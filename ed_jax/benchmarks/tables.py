"""The time and the memory that it takes to load a large table."""

import pathlib
import time

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet

from ed_jax import storage
from ed_jax.benchmarks.timing import Figures, with_peak
from ed_jax.data.datasets import load_dataset
from ed_jax.data.readers.rows import Columns, text_header
from ed_jax.data.readers.texts import read_columns
from ed_jax.data.spec import DataSpec
from ed_jax.data.tables.files import open_table

COLUMNS = 50
FILES = ("table.csv", "table.parquet", "texts.tsv")


def write(path: pathlib.Path, rows: int) -> pathlib.Path:
    """Numbers with all of float32's digits, a few of them missing; a category; and a label."""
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
    """From the file to standardised, stratified splits; or to rows of texts."""
    before, start = with_peak(dict)["peak_mib"], time.perf_counter()
    if path.suffix == ".tsv":
        table = open_table(storage.as_path(path), text_header(Columns()))
        read_columns(table, [table.find("text", "")])
    else:
        load_dataset(DataSpec(path=str(path), stratify=True))
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "before_mib": before, "file_mib": path.stat().st_size / 2**20}


def train(path: pathlib.Path, workdir: pathlib.Path) -> Figures:
    """A run of one step, for `predict`."""
    from ed_jax import training

    keys = {"data.path": path, "train.steps": 1, "ed.weight": 0, "measure.num_paths": 0}
    config = training.override(training.load_config("tabular"), keys)
    training.train_and_evaluate(config, workdir, progress=False)
    return {}


def predict(path: pathlib.Path, workdir: pathlib.Path) -> Figures:
    """From the file to a file of predictions."""
    from ed_jax import training
    from ed_jax.analysis.predict import write_predictions

    run, start = training.load_run(workdir), time.perf_counter()
    data, out = storage.as_path(path), storage.as_path(path.with_name("predictions.csv"))
    count = write_predictions(run, data, out, lambda rows: None)
    return {"predictions": count, "seconds": time.perf_counter() - start}
