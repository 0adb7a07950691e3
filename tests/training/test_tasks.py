"""Regression and multi-label tasks, and all scores, against scikit-learn."""

import checkpoints
import numpy as np
import pytest
import scipy.special
from helpers import tiny_config
from sklearn import datasets, metrics

from ed_jax import InputError, training
from ed_jax.calibration import calibration_error
from ed_jax.tasks import Classification
from ed_jax.tasks.multilabel import Multilabel
from experiments import measure

RNG = np.random.default_rng(0)
X = RNG.normal(size=(240, 4)).astype(np.float32)
VALUES = np.c_[1000 + 50 * X[:, 0], 0.01 * (X[:, 1] - X[:, 2])]
TAGS = X[:, :3] > 0.3
QUICK = {"train.steps": 150, "eval.every": 0, "checkpoint.every": 0, "ed.weight": 0.03}
QUICK |= {"log.every": 50, "optimizer.weight_decay": 0}


def test_scores_are_those_of_scikit_learn():
    logits = RNG.normal(size=TAGS.shape).round(1).astype(np.float32) + TAGS  # With ties.
    task = Multilabel(None, 3)
    scores = task.scores({k: np.asarray(x) for k, x in task.metrics(logits, TAGS * 1.0).items()})
    expected = {
        "mean_average_precision": metrics.average_precision_score(TAGS, logits),
        "f1": metrics.f1_score(TAGS, logits > 0, average="micro"),
        "loss": metrics.log_loss(TAGS.ravel(), scipy.special.expit(logits).ravel()),
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_a_multilabel_jackknife_is_scikit_learns_scores_without_each_group(seed):
    rng = np.random.default_rng(seed)
    tags = rng.random((60, 5)) < [0.5, 0.2, 0.1, 0, 0]
    tags[0, 3] = True  # This label is absent from one subset, and the last from all.
    logits = (rng.normal(size=tags.shape).round(1) + tags).astype(np.float32)
    groups = np.arange(60) % 7
    task = Multilabel(None, 5)
    by_example = {k: np.asarray(x) for k, x in task.metrics(logits, tags * 1.0).items()}

    replicates = task.jackknife_scores(by_example, groups)
    assert len(replicates) == 7
    for group, scores in enumerate(replicates):
        y, z = tags[groups != group], logits[groups != group]
        occurs = y.any(axis=0)
        confidence, right = scipy.special.expit(abs(z)).ravel(), ((z > 0) == y).ravel()
        expected = {
            "mean_average_precision": metrics.average_precision_score(y[:, occurs], z[:, occurs]),
            "f1": metrics.f1_score(y, z > 0, average="micro"),
            "loss": metrics.log_loss(y.ravel(), scipy.special.expit(z).ravel()),
            "calibration_error": calibration_error(confidence, right),
        }
        assert scores == pytest.approx(expected, rel=1e-5)


def test_calibration_error_is_the_gap_between_confidence_and_accuracy():
    # Ten at 90% of which 6 are right, and thirty at 70% of which 24 are.
    logits = np.log([[0.9, 0.1]] * 10 + [[0.7, 0.3]] * 30)
    labels = np.repeat([0, 1, 0, 1], [6, 4, 24, 6])
    task = Classification(None, 2)
    scores = task.scores({k: np.asarray(x) for k, x in task.metrics(logits, labels).items()})
    assert scores["calibration_error"] == pytest.approx((10 * 0.3 + 30 * 0.1) / 40, rel=1e-5)
    assert (scores["confidence"], scores["accuracy"]) == pytest.approx((0.75, 0.75), rel=1e-5)


@pytest.mark.thorough
def test_regression_reports_in_the_targets_own_units_and_is_measured(tmp_path, capsys):
    np.savez(
        tmp_path / "a.npz",
        x_train=9 * X[:180],
        y_train=VALUES[:180],
        x_test=9 * X[180:],
        y_test=VALUES[180:],
    )
    keys = {"data.path": tmp_path / "a.npz", "task": "regression", "data.standardize": True}
    rivals = {"mixup.alpha": 0.2, "sam.rho": 0.01, "jacobian.weight": 1e-3}
    results = training.train_and_evaluate(tiny_config(QUICK | keys | rivals), tmp_path / "run")
    predicted = training.load_run(tmp_path / "run").predict(9 * X[180:])
    for name, score in (
        ("rmse", "root_mean_squared_error"),
        ("mae", "mean_absolute_error"),
        ("r2", "r2_score"),
    ):
        expected = getattr(metrics, score)(VALUES[180:], predicted)
        assert results[f"test_{name}"] == pytest.approx(expected, rel=1e-4)
    assert results["test_r2"] > 0.9 and results["ed_settings"]["output"] == "raw"

    small = ["--config.measure.examples=16", "--config.measure.sharpness_radii=0.001"]
    measure.main(
        [f"--workdir={tmp_path / 'run'}", f"--out={tmp_path / 'm'}", "--predictors", *small]
    )
    printed = capsys.readouterr().out
    assert f"{results['test_rmse']:.4g}" in printed and f"{results['ed']:.4g}" in printed


@pytest.mark.thorough
def test_several_labels_are_learnt_from_a_source(tmp_path):
    data = {"train": list(zip(X[:180], TAGS[:180], strict=True)), "test": (X[180:], TAGS[180:])}
    config = tiny_config(QUICK | {"train.label_smoothing": 0.05, "data.stratify": True})
    results = training.train_and_evaluate(config, tmp_path, data=data, task="multilabel")
    predicted = training.load_run(tmp_path).predict(X[180:])
    expected = metrics.average_precision_score(TAGS[180:], predicted)
    assert results["test_mean_average_precision"] == pytest.approx(expected) and expected > 0.95


@pytest.mark.thorough
@pytest.mark.parametrize(("task", "score"), [("regression", "r2"), ("multilabel", "f1")])
def test_texts_take_both_tasks(task, score, tmp_path, one_device):
    lines = [f"{'good' if i % 2 else 'bad'} {'abc'[i % 3]},{i % 2},{1 - i % 2}" for i in range(60)]
    (tmp_path / "a.csv").write_text("\n".join(["text,good,bad", *lines]))
    keys = {"model.pretrained": checkpoints.write(tmp_path / "bert", "bert_tiny"), "task": task}
    keys |= {"data.path": tmp_path / "a.csv", "data.label_column": "good,bad", "data.max_length": 8}
    config = tiny_config(QUICK | keys | {"train.batch_size": 16, "optimizer.learning_rate": 3e-3})
    assert training.train_and_evaluate(config, tmp_path / "run")[f"test_{score}"] > 0.9


def test_wine_is_standardised(tmp_path):
    x, y = datasets.load_wine(return_X_y=True)
    header = ",".join([*(f"x{i}" for i in range(13)), "class"])
    np.savetxt(tmp_path / "wine.csv", np.c_[x, y], delimiter=",", header=header, comments="")
    keys = {"data.path": tmp_path / "wine.csv", "train.steps": 150, "measure.num_paths": 0}
    config = training.override(training.load_config("tabular"), keys | {"ed.weight": 0})
    assert training.train_and_evaluate(config, tmp_path / "run")["test_accuracy"] > 0.93
    assert (training.load_run(tmp_path / "run").predict(x).argmax(1) == y).mean() > 0.97


@pytest.mark.parametrize(
    ("targets", "task", "message"),
    [
        (RNG.integers(25, 347, 240), None, "task=regression"),
        (VALUES[:, 0], None, "task=regression"),
        (TAGS, None, "task=multilabel"),
        (VALUES, "multilabel", "a 0 or a 1"),
        (np.array(["a", "b"] * 120), "regression", "takes numbers"),
        (VALUES, "regresion", "regression"),
    ],
)
def test_targets_of_another_task_are_refused(targets, task, message, tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=targets)
    for keys, data in (({}, (X, targets)), ({"data.path": tmp_path / "a.npz"}, None)):
        with pytest.raises(InputError, match=message):
            training.train_and_evaluate(tiny_config(keys), tmp_path / "run", data=data, task=task)
    assert not (tmp_path / "run").exists()
