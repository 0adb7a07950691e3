"""What commands do with a run's data later on, and with the files that they find in their way."""

import json

import numpy as np
import pandas as pd
import pytest

from ed_jax import InputError, storage, training
from ed_jax.runs.migrate import keep_earlier_report
from experiments import evaluate, measure, predict

SMALL = {"train.steps": 40, "train.batch_size": 16, "model.width": 8, "model.depth": 1}
SMALL |= {"ed.weight": 0, "measure.num_paths": 0, "log.tensorboard": False, "eval.every": 0}
SMALL |= {"optimizer.learning_rate": 0.05, "optimizer.warmup_steps": 0}


def table(share):
    rng = np.random.default_rng(0)
    smoker = rng.choice(["yes", "no"], 100, p=[share, 1 - share])
    columns = {
        "code_id": [f"C{i}" for i in range(100)],
        "u": rng.normal(size=100),
        "smoker": smoker,
    }
    return pd.DataFrame(columns | {"label": np.where(smoker == "yes", "ill", "well")})


def train(path, workdir, **keys):
    config = training.override(training.load_config("tabular"), SMALL | {"data.path": path} | keys)
    return training.train_and_evaluate(config, workdir, progress=False)


@pytest.fixture
def results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table(0.3).to_csv("t.csv", index=False)
    return train(tmp_path / "t.csv", "run")


def test_init_from_reads_a_table_as_its_source_did(results):
    assert (results["test_accuracy"], results["f1_class"]) == (1, "ill")
    table(0.7).iloc[:, ::-1].to_csv("b.csv", index=False)
    tuned = train("b.csv", "b", init_from="run", **{"optimizer.learning_rate": 1e-6})
    assert (tuned["test_accuracy"], tuned["f1_class"]) == (1, "well")


def test_a_changed_file_is_not_split_as_the_runs_own(results):
    evaluate.main(["--workdir=run", "--out=ev"])
    table(0.3).sort_values("u").to_csv("t.csv", index=False)
    for command in (evaluate, measure):
        with pytest.raises(InputError, match="The run's data has changed"):
            command.main(["--workdir=run", "--out=ev"])


def test_predict_keeps_text_ids_and_a_users_file(results, tmp_path):
    line = ["--workdir=run", "--data=t.csv", "--out=p.csv"]
    out = tmp_path / "p.csv"
    for _ in range(2):
        predict.main(line)
    assert pd.read_csv(out).code_id.tolist() == table(0.3).code_id.tolist()
    edited = out.read_text() + "a note of mine\n"
    out.write_text(edited)
    with pytest.raises(InputError, match="would be lost"):
        predict.main(line)
    assert out.read_text() == edited


def test_one_file_of_the_users_stops_all_writing(tmp_path):
    folder = storage.as_path(tmp_path)
    storage.write_own(folder, {"a.md": "old"})
    (folder / "b.md").write_text("old")  # The same content under another name.
    with pytest.raises(InputError, match=r"b\.md is not as ed_jax wrote it"):
        storage.write_own(folder, {"a.md": "new", "b.md": "new"})
    assert (folder / "a.md").read_text() == "old"


def test_a_stored_studys_report_is_set_aside_and_a_users_file_is_left(tmp_path):
    folder = storage.as_path(tmp_path)
    (folder / "study.md").write_text("old")
    with pytest.raises(InputError, match="would be lost"):
        keep_earlier_report(folder, "study")
    storage.write_json(folder / "runs/tabular-0123456789/config.json", {})  # From `train`.
    with pytest.raises(InputError, match="would be lost"):
        keep_earlier_report(folder, "study")
    storage.write_json(folder / "runs/0123456789/config.json", {})
    keep_earlier_report(folder, "study")
    storage.write_own(folder, {"study.md": "new"})
    assert (folder / "study.md").read_text() == "new"
    assert (folder / "earlier_study.md").read_text() == "old"


@pytest.mark.parametrize("workdir", [None, "run"])
def test_a_run_from_before_the_key_keeps_its_random_split(workdir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.concat([table(0.3)] * 2).to_csv("t.csv", index=False)
    first = train("t.csv", workdir, **{"data.split": "random"})
    (path,) = tmp_path.rglob("config.json")
    record = json.loads(path.read_text())
    del record["config"]["data"]["split"]
    path.write_text(json.dumps(record))
    for _ in range(2):
        assert train("t.csv", workdir) == first
    assert list(tmp_path.rglob("config.json")) == [path]
    assert train("t.csv", "new")["test_loss"] != first["test_loss"]
