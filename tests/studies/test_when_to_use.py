"""The command behind the results' main table."""

import csv
import types

import numpy as np
import pytest
import scipy.special
import scipy.stats
from helpers import ROOT

from ed_jax import InputError
from ed_jax.studies.statistics import Result
from ed_jax.tasks.classification import Classification
from experiments import when_to_use


def test_the_robust_loss_is_generalised_cross_entropy():
    logits = np.random.default_rng(0).normal(size=(5, 3))
    labels = np.array([0, 2, 1, 1, 0])
    context = types.SimpleNamespace(task=Classification(None, 3), outputs=logits, targets=labels)
    right = scipy.special.softmax(logits, axis=1)[np.arange(5), labels]
    assert when_to_use.robust_loss(context) == pytest.approx(np.mean(1 - right**0.7) / 0.7, 1e-5)


@pytest.mark.parametrize(
    "flag, cause",
    [
        ("--cifar10=x", "cifar10n needs"),
        ("--seeds=1", "no interval"),
        ("--config.seed=1", "own seed"),
    ],
)
def test_bad_flags_are_named_before_any_run(tmp_path, flag, cause):
    with pytest.raises(InputError, match=cause):
        when_to_use.main(["--only", "mlp", "cifar10n", flag, f"--workdir={tmp_path}/w"])
    assert not list(tmp_path.iterdir())


def test_the_table_in_the_docs_is_that_of_the_committed_runs(capsys):
    def cells(text):
        rows = (line.split("|")[1:-1] for line in text.splitlines() if line.startswith("|"))
        return [[cell.strip(" *") for cell in row] for row in rows]

    when_to_use.main(["--only", f"--workdir={ROOT}/docs/results/when_to_use"])
    printed = [row for row in cells(capsys.readouterr().out) if not row[0].startswith(("-", ":"))]
    shown = cells((ROOT / "docs/results.md").read_text())
    assert len(printed) > 10 and all(row in shown for row in printed)


def test_each_search_counts_as_one_observation():
    def row(accuracy):
        results = {"test_accuracy": accuracy, "test_examples": 10**9}
        jackknife = {"test_accuracy": [accuracy] * 50}
        return {"runs": [Result({}, seed, "", results, jackknife=jackknife) for seed in range(3)]}

    gains = np.array([0.0, 0.06, 0.04, 0.05])
    found = when_to_use.gain([row(0.8 + gain) for gain in gains], [row(0.8)] * 4)
    interval = scipy.stats.ttest_1samp(gains, 0).confidence_interval()
    assert (found.mean - found.margin, found.mean + found.margin) == pytest.approx(interval)


@pytest.mark.slow
def test_peoples_labels_train_and_ed_goes_on_top_of_the_best_cheap_rival(tmp_path, monkeypatch):
    """The given labels are the true ones turned round, so to learn them is to fail the test."""
    rng = np.random.default_rng(0)
    for split in ("train", "test"):
        y = np.arange(200) % 2
        x = rng.integers(60, size=(200, 6, 6, 3)) + 150 * y[:, None, None, None]
        np.savez(tmp_path / f"{split}_0.npz", images=x.astype(np.uint8), labels=y)
    np.savez(tmp_path / "worst.npz", worst=1 - y)
    keys = {"model.name": "mlp", "model.width": 8, "train.steps": 40, "train.batch_size": 32}
    keys["data.standardize"] = False
    scenario = when_to_use.Scenario("tabular", keys, ("mixup",), searches=1, trials=1, noisy=True)
    monkeypatch.setitem(when_to_use.PROBLEMS, "cifar10n", scenario)
    data = [f"--cifar10={tmp_path}", f"--worst={tmp_path}/worst.npz"]
    when_to_use.main(["--only", "cifar10n", *data, "--seeds=3", f"--workdir={tmp_path}/out"])

    baseline, *rows, both = csv.DictReader((tmp_path / "out/cifar10n.csv").open())
    assert float(baseline["validation"]) > 90 and float(baseline["test"]) < 10
    assert {len(row["seeds"].split()) for row in (baseline, *rows, both)} == {3}
    cheap = [row for row in rows if not row["method"].startswith("ED")]
    rival = next(row for row in cheap if row["method"] == both["rival"])
    assert len(cheap) == 3
    assert float(rival["validation"]) == max(float(row["validation"]) for row in cheap)
    gain = float(both["test"]) - float(rival["test"])
    assert float(both["less_rival"]) == pytest.approx(gain, abs=0.02)


@pytest.mark.thorough
def test_a_method_that_always_diverges_is_named(tmp_path, one_device):
    keys = {"model.name": "mlp", "model.width": 4, "model.depth": 1, "train.steps": 8}
    keys |= {"optimizer.warmup_steps": 1}
    methods = {"broken": lambda context: context.outputs.sum() * np.nan}
    scenario = when_to_use.PROBLEMS["digits"]._replace(trials=1, seeds=2)
    with pytest.raises(FloatingPointError, match="broken diverged"):
        when_to_use.tuned(scenario, tmp_path, keys, methods=methods, rivals=[])


def test_relabelling_takes_shards_in_their_order_and_spares_a_users_file(tmp_path):
    for name, value in (("train_2", 2), ("train_10", 10), ("test_0", 0)):
        np.savez(tmp_path / name, images=np.full((2, 6, 6, 3), value, np.uint8), labels=[0, 1])
    worst = tmp_path / "cifar10n.npz"
    np.savez(worst, worst=[1, 1, 0, 0])
    with pytest.raises(InputError, match="would be lost"):
        when_to_use.data_keys("cifar10n", str(tmp_path), str(worst), tmp_path)
    for labels in ([1, 1, 0, 0], [0, 1, 1, 0]):
        np.savez(worst, worst=labels)
        keys = when_to_use.data_keys("cifar10n", str(tmp_path), str(worst), tmp_path / "out")
        written = np.load(keys["data.path"])
        assert written["x_train"][:, 0, 0, 0].tolist() == [2, 2, 10, 10]
        assert written["y_train"].tolist() == labels
