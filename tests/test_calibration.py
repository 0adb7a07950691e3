"""Temperature scaling: the function, and what a run does with it."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from helpers import assert_same, tiny_config
from scipy import optimize, special

from ed_jax import InputError, training
from ed_jax.calibration import calibration_error, fit_temperature


def calibrated(seed, count, classes=5):
    """Returns logits, and labels that are drawn from their softmax."""
    rng = np.random.default_rng(seed)
    logits = 2 * rng.normal(size=(count, classes))
    return np.float32(logits), np.argmax(logits + rng.gumbel(size=logits.shape), axis=1)


def log_loss(logits, labels):
    return -special.log_softmax(np.float64(logits), axis=1)[np.arange(len(labels)), labels].mean()


@pytest.mark.parametrize("scale", [0.02, 1, 30])
def test_it_finds_scipys_minimum_and_undoes_a_known_scale(scale):
    logits, labels = calibrated(0, 5000)
    temperature = jax.jit(fit_temperature)(scale * logits, labels)
    best = optimize.minimize_scalar(lambda t: log_loss(scale * logits / np.exp(t), labels), (-1, 1))
    assert temperature == pytest.approx(np.exp(best.x), rel=0.005)
    assert temperature == pytest.approx(scale, rel=0.06)


@pytest.mark.parametrize("count", [1, 3, 1000])
def test_a_split_that_is_tiny_or_perfect_gives_a_sane_temperature(count):
    logits = np.tile(np.float32([3, 0]), (count, 1))
    assert 0.2 < fit_temperature(logits, np.zeros(count, int)) < 1


def test_masked_classes_change_nothing():
    logits, labels = calibrated(1, 200)
    masked = np.pad(logits, ((0, 0), (0, 2)), constant_values=-np.inf)
    assert_same(fit_temperature(masked, labels), fit_temperature(logits, labels), 1e-5)


@pytest.mark.parametrize(
    ("labels", "message"), [(np.eye(2), "argmax"), ([0.0, 1.0], "integer"), ([0, 2], "from 0 to 1")]
)
def test_bad_labels(labels, message):
    with pytest.raises(InputError, match=message):
        fit_temperature(np.eye(2), np.array(labels))


def test_a_run_fits_on_validation_data_and_predict_applies_it(tmp_path):
    inputs, labels = calibrated(2, 900)
    splits = {"train": slice(0, 300), "val": slice(300, 600), "test": slice(600, 900)}
    data = {name: (inputs[rows], labels[rows]) for name, rows in splits.items()}
    keys = {"measure.num_paths": 0, "optimizer.learning_rate": 0.1, "train.label_smoothing": 0.6}
    config = tiny_config(keys | {"train.steps": 60, "ed.weight": 0, "eval.every": 0})
    model = nn.Dense(5)
    results = training.train_and_evaluate(config, tmp_path, model=model, data=data, progress=False)

    run = training.load_run(tmp_path, model=model)
    logits = np.asarray(run.apply(run.variables, inputs))
    temperature = float(fit_temperature(logits[300:600], labels[300:600]))
    assert run.temperature == results["temperature"] == pytest.approx(temperature, 1e-4)
    assert results["test_loss"] == pytest.approx(log_loss(logits[600:], labels[600:]), 1e-4)

    probabilities = run.predict(inputs[600:])
    assert_same(probabilities, special.softmax(logits[600:] / temperature, axis=1), 1e-4)
    scaled_loss = log_loss(np.log(probabilities), labels[600:])
    assert results["test_scaled_loss"] == pytest.approx(scaled_loss, 1e-4)
    error = calibration_error(probabilities.max(1), probabilities.argmax(1) == labels[600:])
    assert results["test_scaled_calibration_error"] == pytest.approx(error, abs=1e-4)
    assert error < results["test_calibration_error"] / 2
