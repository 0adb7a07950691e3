"""The command behind the results' tables on distribution shift."""

import csv
import shutil

import numpy as np
import pytest
from helpers import ROOT
from PIL import Image

from ed_jax import InputError
from ed_jax.analysis import tables
from experiments import shift


def write_domains(folder, classes=("dark", "light")):
    """In the drawn domains the classes' brightness is swapped, so to learn is to fail there."""
    rng = np.random.default_rng(0)
    for domain in (*shift.REAL, *shift.DRAWN):
        for label, name in enumerate(classes):
            (folder / domain / name).mkdir(parents=True)
            level = 180 * (label if domain in shift.REAL else 1 - label)
            for i in range(16):
                pixels = level + rng.integers(60, size=(8, 8, 3))
                Image.fromarray(pixels.astype(np.uint8)).save(folder / domain / name / f"{i}.png")


def test_domains_with_other_classes_are_refused_before_any_run(tmp_path):
    write_domains(tmp_path)
    (tmp_path / "sketch/dark").rename(tmp_path / "sketch/dim")
    for pacs in (tmp_path, tmp_path / "absent"):
        with pytest.raises(InputError, match="same class folders"):
            shift.main([f"--pacs={pacs}", f"--workdir={tmp_path}/out"])
    assert not (tmp_path / "out").exists()


def test_equal_runs_have_the_binomial_interval():
    correct = np.random.default_rng(0).random(5000) < 0.8
    sample = shift.accuracy([{"seen": correct}] * 3, "seen")
    assert sample.mean == pytest.approx(correct.mean())
    assert sample.margin == pytest.approx(1.96 * (0.8 * 0.2 / 5000) ** 0.5, rel=0.25)


def test_the_tables_in_the_docs_are_those_of_the_committed_runs():
    def cells(text):
        return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]

    shown = cells((ROOT / "docs/results.md").read_text())
    files = list((ROOT / "docs/results/shift").glob("*.csv"))
    assert files
    for file in files:
        lines = list(csv.DictReader(file.read_text().splitlines()))
        assert all(row in shown for row in cells(tables.markdown(shift.table(lines)))[2:])


@pytest.mark.slow
def test_it_learns_the_seen_domains_and_is_tested_on_the_unseen(tmp_path, monkeypatch):
    write_domains(tmp_path)
    keys = {"model.pretrained": "", "model.name": "mlp", "model.width": 8, "model.depth": 1}
    keys |= {"data.image_size": 8, "train.steps": 4, "train.batch_size": 8}
    keys |= {"optimizer.warmup_steps": 1, "optimizer.layer_decay": 1.0}
    scenario = shift.Scenario(keys, shift.REAL, shift.DRAWN, rates=(1e-4, 1e-3), seeds=2)
    monkeypatch.setattr(shift, "SCENARIOS", {"tiny": scenario})
    monkeypatch.setattr(shift, "STRENGTHS", {"ED": ("ed.weight", (0.1,))})
    monkeypatch.setattr(shift, "IMAGE_SIZE", 8)
    monkeypatch.setattr(shift, "HELD_OUT", 16)
    shift.main([f"--pacs={tmp_path}", f"--workdir={tmp_path}/out"])

    lines = list(csv.DictReader((tmp_path / "out/tiny.csv").read_text().splitlines()))
    assert [line["method"] for line in lines] == [
        "linear probe", "fine-tuning", "ED", "fine-tuning, blended", "ED, blended"
    ]  # fmt: skip
    assert lines[2]["choice"] == lines[1]["choice"] + " ed.weight=0.1"
    assert all(float(line["seen"]) > 90 and float(line["unseen"]) < 10 for line in lines)

    # The unseen images now follow the seen domains' rule, and the same runs are scored on them.
    for domain in shift.DRAWN:
        shutil.rmtree(tmp_path / domain)
        shutil.copytree(tmp_path / "photo", tmp_path / domain)
    shift.main([f"--pacs={tmp_path}", f"--workdir={tmp_path}/out"])
    lines = list(csv.DictReader((tmp_path / "out/tiny.csv").read_text().splitlines()))
    assert all(float(line["unseen"]) > 90 for line in lines)
