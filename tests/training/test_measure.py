"""The measure command, and the correlation study."""

import csv
import json
import shutil

import checkpoints
import jax
import numpy as np
import pytest
import scipy.stats
from compiling import compilations
from helpers import TINY, snapshot, tiny_config, write_photos

from ed_jax import EDConfig, InputError, measure_ed, training
from ed_jax.analysis.correlation import PREDICTORS
from ed_jax.core.measuring.programs import Program
from ed_jax.runs.log import read_metrics
from ed_jax.studies import design, presets, sweep_report
from ed_jax.studies.sweep import Sweep
from ed_jax.training.train import prepare
from experiments import measure

RIVALS = {"measure.examples": 32, "measure.batch_size": 16}
SMALL = [
    "--config.measure.num_paths=4",
    "--config.measure.num_nodes=8",
    "--config.measure.degree=3",
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    schedule = {"train.steps": 10, "checkpoint.every": 1, "checkpoint.keep": 0, "eval.every": 5}
    config = tiny_config(schedule | RIVALS | {"model.width": 13})
    training.train_and_evaluate(config, folder, progress=False)
    return folder


def measured(tmp_path, *arguments):
    """Runs the measure command, and returns the rows of its `measurements.json`."""
    measure.main([f"--out={tmp_path / 'out'}", *map(str, arguments)])
    return json.loads((tmp_path / "out/measurements.json").read_text())


@pytest.mark.thorough
def test_ten_checkpoints_compile_once_and_agree_with_the_run(run, tmp_path):
    before = snapshot(run)
    jax.clear_caches()
    with compilations() as names:
        records = measured(
            tmp_path, f"--workdir={run}", "--all_checkpoints", "--config.measure.chunk_size=99",
            "--memory_limit=1",
        )  # fmt: skip
    # To draw paths, to probe and to evaluate; and four for the report on the last checkpoint.
    assert 1 <= names.count("jit(_run)") <= 7
    assert [row["step"] for row in records] == list(range(1, 11))
    assert len({row["ed"] for row in records}) == 10
    logged = {row["step"]: row["ed"] for row in read_metrics(run) if "ed" in row}
    assert [records[4]["ed"], records[9]["ed"]] == pytest.approx([logged[5], logged[10]], rel=1e-5)
    results = json.loads((run / "results.json").read_text())
    assert records[9]["test_accuracy"] == results["test_accuracy"]
    assert {p.stem for p in (tmp_path / "out").glob("*.png")} == {"path", "spectrum", "training"}
    assert snapshot(run) == before


@pytest.mark.thorough
def test_a_target_standard_error(run, tmp_path, capsys):
    (row,) = measured(tmp_path, f"--workdir={run}", "--target_relative_stderr=0.05")
    assert row["ed_stderr"] <= 0.05 * row["ed"]
    assert len(row["per_path"]) > 16
    measured(tmp_path, f"--workdir={run}", "--target_relative_stderr=1e-4", "--max_paths=20")
    assert "not met" in capsys.readouterr().out


def test_a_memory_limit_is_met_by_chunking(monkeypatch):
    rng = np.random.default_rng(0)
    params = [rng.normal(size=shape).astype(np.float32) / 9 for shape in ((5, 4096), (4096, 3))]
    data = rng.normal(size=(30, 5)).astype(np.float32)
    evaluate = Program.__call__
    bytes_needed = []

    def watched(program, *arguments):
        memory = program.lower(*arguments).compile().memory_analysis()
        bytes_needed.append(memory.temp_size_in_bytes + memory.argument_size_in_bytes)
        return evaluate(program, *arguments)

    monkeypatch.setattr(Program, "__call__", watched)

    def model(params, x):
        return jax.nn.tanh(x @ params[0]) @ params[1]

    def per_path(**options):
        bytes_needed.clear()
        config = EDConfig(num_paths=8, num_nodes=64, degree=6)
        key = jax.random.key(0)
        return measure_ed(model, params, data, key, config=config, **options).per_path

    whole = per_path()
    limit = max(bytes_needed) / 4
    np.testing.assert_allclose(per_path(memory_limit=limit), whole, rtol=1e-3)
    assert max(bytes_needed) <= limit
    with pytest.raises(InputError, match="one point at a time"):
        per_path(memory_limit=1000)


@pytest.mark.thorough
def test_pretrained_weights_on_photos(tmp_path, capsys):
    vit = f"--pretrained={checkpoints.write(tmp_path / 'vit', 'vit_tiny')}"
    photos = write_photos(tmp_path / "photos")
    (tmp_path / "names.txt").write_text("ant label_2\nbee label_1\ncat label_0")
    names = f"--config.data.class_names={tmp_path / 'names.txt'}"
    (photos / "cat/9.pdf").write_bytes(b"x")
    (labelled,) = measured(tmp_path, vit, f"--data={photos}", names, *SMALL)
    assert "not read as images" in capsys.readouterr().out
    assert labelled["train_examples"] == 18
    assert labelled["ed"] > 0
    assert len(labelled["input_shape"]) == 3 and labelled["input_shape"][2] == 3
    (loose,) = measured(tmp_path, vit, f"--data={photos / 'ant'}", *SMALL)
    assert "train_accuracy" not in loose
    assert loose["ed"] != labelled["ed"]
    shutil.rmtree(photos / "cat")
    assert "train_accuracy" not in measured(tmp_path, vit, f"--data={photos}", *SMALL)[0]
    assert measured(tmp_path, vit, f"--data={photos}", "--unlabelled", *SMALL)[0]["ed"] > 0


def test_bad_requests(run, tmp_path):
    (tmp_path / "young").mkdir()
    shutil.copy(run / "config.json", tmp_path / "young")
    np.savez(tmp_path / "wide.npz", x=np.zeros((40, 9, 9), np.uint8), y=np.arange(40) % 10)
    np.savez(tmp_path / "more.npz", x=np.zeros((40, 8, 8), np.uint8), y=np.arange(40) % 12)
    for arguments, message in [
        ([], "Nothing to measure"),
        ([f"--workdir={tmp_path / 'young'}"], "no checkpoint"),
        ([f"--workdir={tmp_path}"], "not a run folder"),
        ([f"--workdir={run}", tmp_path / "typo"], "no folder"),
        (
            [f"--workdir={run}", f"--data={tmp_path / 'wide.npz'}"],
            r"\[8, 8, 1\], but .* \[9, 9, 1\]",
        ),
        ([f"--workdir={run}", f"--data={tmp_path / 'more.npz'}", "--predictors"], "need labels"),
        ([f"--workdir={run}", "--config.model.width=3"], "cannot change a measurement"),
        ([f"--workdir={run}", "--predictors", "--unlabelled"], "need labels"),
        (["--pretrained=some/name"], "--data"),
    ]:
        with pytest.raises(InputError, match=message):
            measured(tmp_path, *arguments)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_correlation_study_and_measuring_its_folder(tmp_path, capsys):
    grid = {"optimizer.learning_rate": (0.003, 0.03), "optimizer.weight_decay": (0.0, 9.0)}
    config = presets.correlation("digits_vit", grid, {"$plain": {}}, TINY | RIVALS)
    study = design.build_study(config)
    sweep = Sweep(study, tmp_path / "study")
    sweep.run()
    text = sweep_report.write_report(study, sweep.outcomes(), sweep.workdir)
    with (tmp_path / "study/study_runs.csv").open() as file:
        rows = list(csv.DictReader(file))
    gaps = [float(row["train_accuracy"]) - float(row["test_accuracy"]) for row in rows]

    def pearson(key):
        return scipy.stats.pearsonr([float(row[key]) for row in rows], gaps).statistic

    table = [line.split("|") for line in text.split("\n")[2:-1]]
    cells = {row[1].strip(): row[2] for row in table}  # The Pearson column, by predictor.
    # Four models get no interval.
    assert cells["ED of logits"].strip() == f"{pearson('ed_raw'):.2f}"
    best = max((1e-5, 1e-4, 1e-3), key=lambda radius: pearson(f"sharpness_{radius:g}"))
    assert f"sharpness, ρ={best:g}" in cells
    assert len(cells) == 2 + len(PREDICTORS)
    assert (tmp_path / "study/study_plain.png").exists()

    records = measured(tmp_path, f"--workdir={tmp_path / 'study'}", "--predictors")
    for key in ("ed_raw_normalized", "adaptive_sharpness_0.008", "jacobian_norm", "l2_norm"):
        stored = sorted(float(row[key]) for row in rows)
        assert sorted(row[key] for row in records) == pytest.approx(stored, rel=1e-3)
    assert "Lowest ED" in capsys.readouterr().out
    assert (tmp_path / "out/predictors.png").exists()


@pytest.mark.slow
def test_grokking_tracks_its_predictors(tmp_path):
    small = {
        "data.num_classes": 7, "model.width": 8, "model.depth": 1, "train.steps": 2,
        "train.batch_size": 8, "eval.every": 1, "measure.num_paths": 4,
    }  # fmt: skip
    config = training.override(training.load_config("grokking"), small)
    training.train_and_evaluate(config, tmp_path, progress=False)
    for row in read_metrics(tmp_path):
        assert min(row[key] for key in ("ed", "sharpness_0.0001", "l2_norm")) > 0
    run = training.load_run(tmp_path)
    assert run.preprocess([[1, 2]]).shape == (1, 2, 8)


def test_the_division_data():
    splits = prepare(training.load_config("grokking")).problem.dataset.splits
    pairs = np.concatenate([split.inputs for split in splits.values()])
    labels = np.concatenate([split.labels for split in splits.values()])
    assert len({tuple(pair) for pair in pairs}) == len(pairs) == 97 * 96
    assert labels.tolist() == [a * pow(b, -1, 97) % 97 for a, b in pairs.tolist()]
    assert len(splits["train"]) == round(0.3 * 97 * 96)
