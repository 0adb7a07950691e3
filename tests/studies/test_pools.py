"""The command behind the results' table of predictors."""

import csv
import gzip

import numpy as np
from helpers import ROOT

from ed_jax import measures
from ed_jax.analysis import correlation
from experiments import pools


def test_changed_fashion_files_are_read_anew(tmp_path):
    for label in (1, 2):
        for split in ("train", "t10k"):
            images = bytes(16) + bytes([7]) * 28 * 28  # A header, and one image.
            labels = bytes(8) + bytes([label])
            (tmp_path / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
            (tmp_path / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
        written = np.load(pools._convert_fashion(str(tmp_path), tmp_path / "out"))
        assert written["y_train"].tolist() == written["y_test"].tolist() == [label]
        assert (written["x_train"] == np.full((1, 28, 28), 7)).all()


def read_csv(name):
    return list(csv.DictReader((ROOT / "docs/results" / name).read_text().splitlines()))


def test_each_pool_has_48_models():
    for name in pools.POOLS:
        study = pools.study_of(name, {"cifar10": "cifar10.npz", "fashion": "fashion.npz"}, {})
        assert len(study.variants) == 48


def test_the_committed_table_follows_from_the_committed_runs(monkeypatch):
    monkeypatch.setattr(measures, "RESAMPLES", 2)  # The table shows no intervals.
    models = {"CIFAR-10, ResNet": [], pools.EQUAL_LOSS: []}
    for run in read_csv("pools_runs.csv"):
        name = run.pop("pool")
        if name in models:
            results = {key: float(value) for key, value in run.items() if value}
            models[name].append(correlation.Model(name, (), results))

    header, *rows = pools._summary(models)
    committed = read_csv("pools.csv")
    for column in (*models, "Forward passes"):
        computed = [row[header.index(column)] for row in rows]
        assert computed == [row[column] for row in committed]


def test_the_table_in_the_docs_is_part_of_the_whole_one():
    columns = "Predictor", "Choosing", "Confirming", pools.EQUAL_LOSS, "Forward passes"
    whole = [[row[name] for name in columns] for row in read_csv("pools.csv")]
    page = (ROOT / "docs/results.md").read_text()
    _, _, *lines = page.partition("| Predictor")[2].partition("\n\n")[0].splitlines()
    shown = [[cell.strip(" *") for cell in line.split("|")[1:-1]] for line in lines]
    assert shown and all(row in whole for row in shown)
