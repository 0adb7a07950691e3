"""The command behind the results' table of predictors."""

import csv
import gzip

import numpy as np
from helpers import ROOT

from experiments import pools


def test_changed_fashion_files_are_read_anew(tmp_path):
    for label in (1, 2):
        for split in ("train", "t10k"):
            images, labels = bytes(16) + bytes([7]) * 28 * 28, bytes(8) + bytes([label])
            (tmp_path / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
            (tmp_path / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
        written = np.load(pools._as_arrays(str(tmp_path), tmp_path / "out"))
        assert written["y_train"].tolist() == written["y_test"].tolist() == [label]
        assert (written["x_train"] == np.full((1, 28, 28), 7)).all()


def test_the_table_in_the_docs_is_part_of_the_whole_one():
    columns = "Predictor", "Choosing", "Confirming", pools.EQUAL_LOSS, "Forward passes"
    text = (ROOT / "docs/results/pools.csv").read_text()
    whole = [[row[name] for name in columns] for row in csv.DictReader(text.splitlines())]
    page = (ROOT / "docs/results.md").read_text()
    _, _, *lines = page.partition("| Predictor")[2].partition("\n\n")[0].splitlines()
    shown = [[cell.strip(" *") for cell in line.split("|")[1:-1]] for line in lines]
    assert shown and all(row in whole for row in shown)
