"""A comparison reports `data.extra_tests`, and follows the direction that a task declares."""

import json

import numpy as np
import pytest
import scipy.stats
from sklearn.datasets import load_digits

from ed_jax import InputError, studies, training
from ed_jax.studies import extra_tests, statistics, verdict
from ed_jax.tasks import Task
from ed_jax.tasks.classification import Classification


def run_on(sets, seed):
    """Makes a run from each set's losses. Each example is a group of the jackknife."""
    results = {}
    jackknife = {}
    for name, values in sets.items():
        results |= {f"test_{name}_loss": values.mean(), f"test_{name}_examples": len(values)}
        jackknife[f"test_{name}_loss"] = ((values.sum() - values) / (len(values) - 1)).tolist()
    return statistics.Result({}, seed, "", results, "loss", jackknife)


@pytest.mark.parametrize("folds", [1, 4])
def test_an_interval_covers_the_sets_examples_once_however_many_folds_score_them(folds):
    values = np.random.default_rng(0).normal(size=30)
    arms = {"baseline": verdict.Arm([run_on({"a": values}, seed) for seed in range(2 * folds)])}
    entry = extra_tests.judge(arms, "loss", True, name="baseline", sets=["a"], folds=folds)
    expected = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    np.testing.assert_allclose(entry["interval"], expected, rtol=1e-6)


def test_the_mean_over_sets_of_two_sizes_has_the_variance_of_independent_means():
    rng = np.random.default_rng(0)
    margins = []
    for _ in range(200):
        sets = {"a": rng.normal(size=50), "b": rng.normal(size=10)}
        arms = {"baseline": verdict.Arm([run_on(sets, seed) for seed in range(2)])}
        entry = extra_tests.judge(arms, "loss", True, name="baseline", sets=["a", "b"], folds=1)
        margins.append(entry["interval"][1] - entry["mean"])
    expected = scipy.stats.t.ppf(0.975, 49) * (1 / 50 + 1 / 10) ** 0.5 / 2
    assert np.mean(np.square(margins)) ** 0.5 == pytest.approx(expected, rel=0.06)


@pytest.mark.thorough
def test_each_set_and_their_mean_get_a_difference_and_a_verdict(tmp_path):
    digits = load_digits()
    x = (digits.images * 15).astype("uint8")[..., None]
    y = digits.target
    for name, axis in (("right", 2), ("down", 1)):
        np.savez(tmp_path / name, images=np.roll(x[1000:], 1, axis), labels=y[1000:])
    data = {"train": (x[:700], y[:700]), "test": (x[700:1000], y[700:1000])}
    keys = {"model.name": "mlp", "model.width": 16, "model.depth": 1, "train.steps": 50}
    keys["data.extra_tests"] = f"right={tmp_path}/right.npz,down={tmp_path}/down.npz"
    config = training.override(training.default_config(), keys | {"train.batch_size": 32})
    result = studies.compare(
        None, data, tmp_path / "c", config=config, rivals=[], trials=1, seeds=2
    )

    def mean_of(row, name):
        files = [tmp_path / "c" / folder / "results.json" for folder in row["folders"]]
        return np.mean([json.loads(file.read_text())[f"test_{name}_accuracy"] for file in files])

    baseline, ed = result["rows"]
    for title, name in (("right", "right"), ("down", "down"), ("their mean", "extra_mean")):
        entry = ed["extra_tests"][title]
        low, high = entry["difference"]["interval"]
        assert entry["mean"] == pytest.approx(mean_of(ed, name))
        assert (low + high) / 2 == pytest.approx(mean_of(ed, name) - mean_of(baseline, name))
        assert entry["verdict"] == result["extra_tests"][title]["verdict"]
        assert f"| {title} " in (tmp_path / "c/comparison.md").read_text()


def test_a_scores_direction_is_declared_and_never_guessed():
    class Mine(Task):
        score_names, maximized = ("loss", "deviance", "gain_over_loss"), ("gain_over_loss",)

        def loss(self, outputs, targets):
            return outputs

    class ByLoss(Classification):
        main_score, minimized = "loss", ("perplexity",)

    assert Mine(None, 1).is_minimized("loss") and not Mine(None, 1).is_minimized("gain_over_loss")
    with pytest.raises(InputError, match=r'minimized = \("deviance",\)'):
        Mine(None, 1).is_minimized("deviance")
    task = ByLoss(None, 2)
    assert all(map(task.is_minimized, ("loss", "perplexity", "calibration_error")))
    assert not task.is_minimized("f1")
