"""A penalty, a model and a task, from one file each, with no edit inside the package."""

import sys

import numpy as np
import pytest
from helpers import finish, start, tiny_config, tiny_flags
from my_model import factory
from my_penalty import Smoothness
from my_task import Regression

from ed_jax import InputError, studies, training
from ed_jax.runs.log import read_metrics

X = np.random.default_rng(0).normal(size=(300, 4)).astype(np.float32)
Y = np.stack([X[:, 0] - X[:, 1], X[:, 2] * X[:, 3] / 2], axis=1)
DATA = {"train": (X[:200], Y[:200]), "test": list(zip(X[200:], Y[200:], strict=True))}
OWN = {"model": factory, "data": DATA, "task": Regression, "progress": False}
RAW = {"ed.output": "raw", "measure.output": "raw", "ed.weight": 0.01, "eval.every": 0}


@pytest.mark.thorough
def test_they_train_together(tmp_path, one_device):
    config = tiny_config(RAW | {"train.steps": 300, "log.every": 100, "checkpoint.every": 0})
    results, logged = {}, {}
    for strength in (0.0, 5.0):
        folder, penalties = tmp_path / str(strength), {"smooth": Smoothness(strength)}
        results[strength] = training.train_and_evaluate(config, folder, penalties=penalties, **OWN)
        logged[strength] = read_metrics(folder)[-1]
    assert results[0.0]["test_mae"] < 0.5 * np.abs(Y).mean() and results[0.0]["ed"] > 0
    assert logged[5.0]["smooth"] < 0.7 * logged[0.0]["smooth"]

    run = training.load_run(tmp_path / "0.0", model=factory, task=Regression)
    errors = np.asarray(run.apply(run.variables, run.preprocess(X[200:]))) - Y[200:]
    assert results[0.0]["test_mae"] == pytest.approx(np.abs(errors).mean(), rel=1e-4)
    with pytest.raises(InputError, match="task=Regression"):
        training.load_run(tmp_path / "0.0", model=factory)


@pytest.mark.thorough
def test_a_study_chooses_the_lower_error(tmp_path):
    base = tiny_config(RAW | {"train.steps": 60, "ed.weight": 0, "measure.num_paths": 0})
    tuned = studies.Variant("tuned", choose={"optimizer.learning_rate": [1e-5, 0.03, 1e-4]})
    config = studies.study_config(base, variants=[tuned], seeds=[0], metrics=["test_mae"])
    (row,) = studies.run_study(config, tmp_path, **OWN)["rows"]
    assert row["chosen"] == "optimizer.learning_rate=0.03" and 0 < row["test_mae_mean"] < 0.5


@pytest.mark.thorough
def test_a_named_model_is_imported_to_train_and_never_to_open(tmp_path, monkeypatch):
    source = "import pathlib\npathlib.Path('imported').touch()\nfrom my_model import factory\n"
    (tmp_path / "named_model.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    config = tiny_config({"model.name": "named_model:factory", "ed.weight": 0})
    training.train_and_evaluate(config, "run", progress=False)
    del sys.modules["named_model"]
    (tmp_path / "imported").unlink()

    with pytest.raises(InputError, match="imports no code"):
        training.load_run("run")
    with pytest.raises(InputError, match="imports no code"):
        training.train_and_evaluate(tiny_config({"init_from": "run"}), "next")
    assert not (tmp_path / "imported").exists()
    assert training.load_run("run", model="named_model:factory").step == 12
    assert training.train_and_evaluate(tiny_config({"ed.weight": 0}), "run", model=factory)
    del sys.modules["named_model"]


@pytest.mark.slow
def test_the_commands_take_a_named_model_and_resume_it_in_another_process(tmp_path):
    name, folder = "tests.extension.my_model:factory", f"--workdir={tmp_path / 'run'}"
    assert "Accuracy after 12" in finish(start([*tiny_flags({"model.name": name}), folder]))
    longer = tiny_flags({"model.name": name, "train.steps": 14})
    assert "Resuming from step 12" in finish(start([*longer, folder]))
    measure = [folder, f"--out={tmp_path / 'out'}"]
    assert "--model=" in finish(start(measure, module="experiments.measure"), status=2)
    assert "ED ±" in finish(start([*measure, f"--model={name}"], module="experiments.measure"))
