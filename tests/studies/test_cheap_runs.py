"""A study's small runs are the trainer's own, and folds and MNIST-1D are as described."""

import json
import random
import signal

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same, finish, log_without_timings, start, tiny_config
from sklearn.metrics import balanced_accuracy_score

from ed_jax import InputError, models, storage, training
from ed_jax.data.datasets import load_dataset
from ed_jax.data.readers import builtin
from ed_jax.data.spec import DataSpec
from ed_jax.models.cnn import windows
from ed_jax.studies.runner import Job, Runner
from ed_jax.tasks.classification import class_scores
from ed_jax.training.own import Parts

REGMIXUP = {"mixup.kind": "regmixup", "mixup.alpha": 1, "mixup.weight": 3, "mixup.ramp_fraction": 1}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "keys",
    [
        {"model.dropout": 0.1, "augment.pad": 1, "train.input_noise": 0.3},
        {"ed.weight": 0, "model.name": "cnn", "sam.rho": 0.1, **REGMIXUP},
        {"model.name": "resnet", "model.width": 4, "model.stages": (1,), "ed.weight": 0},
    ],
)
def test_a_studys_run_is_the_trainers(keys, tmp_path, one_device):
    config = tiny_config({"train.steps": 25, "log.every": 20, "eval.every": 0} | keys)
    plain = training.train_and_evaluate(config, tmp_path / "plain", progress=False)
    job = Job(config, storage.as_path(tmp_path), asked=["log.every"])
    runner = Runner(Parts())
    assert runner.prepare(job).scans == (keys.get("model.name") != "resnet")
    (run,) = runner.finish([job])
    folders = tmp_path / "plain", tmp_path.parent / run.folder
    assert_same(*(training.load_run(folder).variables for folder in folders), atol=2e-4)
    assert_same(*map(log_without_timings, folders), atol=2e-3)
    assert run.results["test_loss"] == pytest.approx(plain["test_loss"], rel=1e-4)


def test_runs_side_by_side_on_their_own_devices_are_as_they_are_alone(tmp_path, monkeypatch):
    config = tiny_config({"ed.weight": 0, "measure.num_paths": 0})
    results = {}
    for name, devices in (("alone", jax.devices()[:1]), ("beside", jax.devices()[:2])):
        monkeypatch.setattr(Runner, "_devices", lambda self, devices=devices: devices)
        configs = (training.override(config, {"seed": seed}) for seed in (0, 1, 2, 2))
        runs = Runner(Parts()).finish([Job(x, storage.as_path(tmp_path / name)) for x in configs])
        results[name] = [run.results for run in runs]
    assert results["alone"] == results["beside"]
    seed_0, seed_1, seed_2, seed_2_again = results["alone"]
    assert seed_0 != seed_1 and seed_2 == seed_2_again


@pytest.mark.thorough
def test_a_setting_of_jax_that_the_caller_has_made_holds_in_every_run(tmp_path, monkeypatch):
    seen = []

    def spy(context):
        seen.append(jax.default_matmul_precision.value)
        return 0.0

    monkeypatch.setattr(Runner, "_devices", lambda self: jax.devices()[:1] * 2)
    keys = {"ed.weight": 0, "measure.num_paths": 0}
    jobs = [Job(tiny_config(keys | {"seed": seed}), storage.as_path(tmp_path)) for seed in (0, 1)]
    with jax.default_matmul_precision("highest"):
        Runner(Parts(penalties={"spy": spy})).finish(jobs)
    assert len(seen) > 1 and set(seen) == {"highest"}


def test_a_signal_stops_every_thread_and_an_error_is_raised(tmp_path, monkeypatch):
    config = tiny_config({"ed.weight": 0, "measure.num_paths": 0})
    runner = Runner(Parts())
    monkeypatch.setattr(Runner, "_devices", lambda self: jax.devices()[:1] * 2)
    jobs = [
        Job(training.override(config, {"seed": s}), storage.as_path(tmp_path)) for s in range(30)
    ]
    with pytest.raises(training.Interrupted, match="resumes"):
        runner.finish(jobs, lambda i, run: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(ZeroDivisionError):
        runner.finish(jobs, lambda i, run: 1 / 0)
    assert 2 <= len(list(tmp_path.glob("*/results.json"))) < 20


def folds_of(tmp_path, frame, count=4):
    """Yields each fold's data set, and the numbers of the rows in each of its splits."""
    frame.assign(row=np.arange(len(frame)) + 0.5).to_csv(tmp_path / "t.csv", index=False)
    for fold in range(count):
        dataset = load_dataset(DataSpec(path=str(tmp_path / "t.csv"), folds=count, fold=fold))
        column = dataset.encoding["columns"][-1]
        row_numbers = {
            name: (source.inputs[:, -1] * column["scale"] + column["mean"]).astype(int)
            for name, source in dataset.splits.items()
        }
        yield dataset, row_numbers


@pytest.mark.parametrize("grouped", [False, True])
def test_folds_test_each_row_once_with_the_same_inputs(grouped, tmp_path):
    rows = np.arange(200)
    ids = rows // 5 if grouped else rows
    frame = pd.DataFrame({"patient_id": ids, "label": ids % 10 == 0, "kind": rows % 3})
    frame["kind"] = ["rare", *"abc" * 66, "a"]
    datasets, splits = zip(*folds_of(tmp_path, frame), strict=True)
    assert sorted(np.concatenate([fold["test"] for fold in splits])) == rows.tolist()
    assert len({dataset.splits["train"].inputs.shape[1] for dataset in datasets}) == 1
    for fold, dataset in zip(splits, datasets, strict=True):
        assert sum(len(set(ids[x])) for x in fold.values()) == len(set(ids))
        assert frame.label[fold["test"]].sum() == 5
        assert abs(dataset.splits["train"].inputs[:, -1].mean()) < 1e-5


def test_folds_in_time_train_on_the_past_alone(tmp_path):
    frame = pd.DataFrame({"day": pd.date_range("2020", periods=200), "label": np.arange(200) % 2})
    splits = [fold for _, fold in folds_of(tmp_path, frame)]
    assert np.concatenate([fold["test"] for fold in splits]).tolist() == list(range(100, 200))
    for fold in splits:
        assert fold["train"].max() < fold["validation"].min() <= fold["test"].min() - 1
        assert fold["validation"].max() + 1 == fold["test"].min()
    with pytest.raises(InputError, match="own test set"):
        load_dataset(DataSpec(name="digits", folds=4))


def test_balanced_accuracy_is_scikit_learns():
    actual, predicted = np.random.default_rng(0).choice(3, (2, 99), p=[0.8, 0.15, 0.05])
    counts = (np.bincount(x, minlength=4) for x in (actual, predicted, actual[actual == predicted]))
    expected = balanced_accuracy_score(actual, predicted)
    assert class_scores(*counts)["balanced_accuracy"] == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(2, 9, 3), (2, 8, 7, 3)])
def test_the_cnns_layers_are_convolutions(shape):
    rng = np.random.default_rng(0)
    axes = len(shape) - 2
    x, kernel = rng.normal(size=shape), rng.normal(size=(5,) * axes + (3, 4))
    layout = ("NWC", "WIO", "NWC") if axes == 1 else ("NHWC", "HWIO", "NHWC")
    expected = jax.lax.conv_general_dilated(
        x, kernel, (2,) * axes, [(2, 2)] * axes, dimension_numbers=layout
    )
    np.testing.assert_allclose(windows(x, 5) @ kernel.reshape(-1, 4), expected, atol=1e-4)
    outputs, _ = jax.eval_shape(models.CNN(7).init_with_output, jax.random.key(0), x)
    assert outputs.shape == (2, 7)


@pytest.mark.thorough
def test_mnist1d_is_its_authors_and_leaves_the_global_generators_alone():
    from mnist1d import data

    builtin._generate.cache_clear()
    before = random.getstate(), np.random.get_state()[1].tolist()
    clean = load_dataset(DataSpec(name="mnist1d")).splits
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    theirs = data.make_dataset()
    for name, end in (("train", ""), ("test", "_test")):
        np.testing.assert_allclose(clean[name].inputs, theirs[f"x{end}"], atol=1e-6)
        np.testing.assert_array_equal(clean[name].labels, theirs[f"y{end}"])
    noisy = load_dataset(DataSpec(name="mnist1d", label_noise=0.3)).splits
    changed = [(noisy[name].labels != clean[name].labels).mean() for name in clean]
    assert changed == pytest.approx([0.27, 0.27, 0], abs=0.015) and not changed[2]
    for sizes in ((500, 2500), (4100, 200)):
        spec = DataSpec(name="mnist1d", train_examples=sizes[0], test_examples=sizes[1])
        train, validation, test = load_dataset(spec).splits.values()
        every = np.concatenate([train.inputs, validation.inputs, test.inputs])
        assert (len(train), len(test)) == sizes and len(np.unique(every, axis=0)) == len(every)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "least", "most"), [("mlp", 0.65, 0.71), ("cnn", 0.94, 1)])
@pytest.mark.optimized
def test_mnist1d_reaches_its_published_accuracies(name, least, most, tmp_path):
    finish(start([f"--config=mnist1d_{name}", f"--workdir={tmp_path}", "--config.eval.every=0"]))
    assert least <= json.loads((tmp_path / "results.json").read_text())["test_accuracy"] <= most
