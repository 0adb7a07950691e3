"""`compare`, on real runs."""

import json
import shlex
import signal

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import finish, flags, snapshot, start, wait_for

from ed_jax import InputError, studies, training
from ed_jax.studies.budget import Budget
from ed_jax.studies.comparison_report import overview
from ed_jax.studies.methods import choose_methods, first_search
from ed_jax.training.train import prepare
from experiments import cli

SMALL = {"model.width": 32, "train.steps": 100, "train.batch_size": 32}


def config(**keys):
    return training.override(training.load_config("tabular"), SMALL | keys)


def write_table(path, rows=120):
    x = np.random.default_rng(0).normal(size=(rows, 3))
    table = np.c_[x, x[:, 0] + x[:, 1] > 0]
    np.savetxt(path, table, delimiter=",", header="a,b,c,label", comments="")
    return path


@pytest.mark.parametrize("half", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.usefixtures("one_device")
@pytest.mark.thorough
def test_the_command_gives_a_verdict_and_a_line_that_trains(half, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = SMALL | {"data.path": write_table(tmp_path / "my data.csv"), "ed.weight": 7}
    command = ["compare", "--config=tabular", "--workdir=c", "--runs=16", *flags(keys)]
    command += ["--rivals=weight_decay,mixup"]
    if half:
        command.append("--form=half_batch")
    cli.dispatch(command)
    printed = capsys.readouterr().out
    result = json.loads((tmp_path / "c/comparison.json").read_text())
    assert "It takes 16 runs" in printed and result["sentence"] in printed and "Log loss" in printed
    assert [row["method"] for row in result["rows"]] == ["baseline", "ed", "weight_decay", "mixup"]
    assert result["seeds"] == [1, 2] and result["runs"] == len(list(tmp_path.glob("c/*/*/"))) == 16
    for row in result["rows"]:
        assert row["interval"][0] < row["mean"] <= row["interval"][1] and len(row["trials"]) == 2
        assert row["overrides"]["optimizer.learning_rate"] == row["learning_rate"]
    flops = result["rows"][1]["step_flops"]
    assert flops < 1.5 if half else flops > 1.5
    assert result["constant"] < 0.7
    assert result["form"] == ("half_batch" if half else "full")
    assert ("--config.ed.task_stride=2" in result["train"]) == half
    for trial in tmp_path.glob("c/trials/*/*.json"):
        assert '"test_accuracy"' not in trial.read_text()

    before = snapshot(tmp_path / "c/runs"), snapshot(tmp_path / "c/trials")
    cli.dispatch(command)
    assert (snapshot(tmp_path / "c/runs"), snapshot(tmp_path / "c/trials")) == before
    assert json.loads((tmp_path / "c/comparison.json").read_text()) == result

    cli.dispatch([*shlex.split(result["train"])[1:], "--config.seed=1", "--workdir=again"])
    again = json.loads((tmp_path / "again/results.json").read_text())
    compared = json.loads(
        (tmp_path / "c" / result["rows"][1]["folders"][0] / "results.json").read_text()
    )
    assert again["test_loss"] == pytest.approx(compared["test_loss"], rel=1e-3)


class Wide(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(jnp.sin(8 * nn.Dense(256)(x)))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("form", "runs"), [("full", 9), pytest.param("half_batch", 12, marks=pytest.mark.slow)]
)
def test_where_ed_must_win_it_helps(form, runs, tmp_path, one_device):
    """The truth is a line, and the model can bend freely between 24 exact points."""
    x = np.random.default_rng(0).normal(size=(424, 2)).astype(np.float32)
    data = {
        name: (inputs, inputs.sum(axis=1))
        for name, inputs in zip(
            ("train", "validation", "test"), np.split(x, [24, 224]), strict=True
        )
    }
    result = studies.compare(
        Wide(),
        data,
        workdir=tmp_path,
        config=config(**{"train.steps": 400}),
        task="regression",
        optimizer=optax.adam(1e-2),
        trials=2,
        seeds=3,
        rivals=["weight_decay", "early_stopping"],
        form=form,
    )
    assert result["verdict"] == "helps" and result["difference"]["interval"][1] < 0
    assert result["runs"] == len(list(tmp_path.glob("*/*/results.json"))) == runs
    assert len(result["rows"]) == 2
    for rival in "weight_decay", "early_stopping":
        assert any(f"{rival} is left out: your own optimizer" in note for note in result["notes"])


@pytest.mark.thorough
def test_a_method_that_wins_by_its_learning_rate_alone_does_not_help(tmp_path, monkeypatch):
    """The baseline is left with a poor rate, as a noisy search can leave it."""

    def unlucky(method, *rest):
        search = first_search(method, *rest)
        if method.title != "baseline":
            search.axes[-1] = search.axes[-1]._replace(start=0.01)
        return search

    monkeypatch.setattr("ed_jax.studies.contest.first_search", unlucky)
    x = np.random.default_rng(0).normal(size=(800, 3)).astype(np.float32)
    idle = {"idle": lambda context: 0 * context.outputs.sum()}
    options = {"config": config(**{"optimizer.learning_rate": 1e-6}), "methods": idle}
    options |= {"rivals": (), "folds": 1, "trials": 1, "seeds": 3, "score": "loss"}
    result = studies.compare(None, (x, x[:, 0] > 0), tmp_path, **options)
    row = result["rows"][-1]
    assert row["difference"]["interval"][1] < 0 and row["verdict"] == "unclear"
    assert "idle: the change cannot be told" in (tmp_path / "comparison.md").read_text()
    assert all(row["verdict"] != "helps" for row in result["rows"])
    # Both methods have one rate, and share its control.
    assert result["runs"] == len(list(tmp_path.glob("*/*/results.json"))) == 3 * (1 + 3) + 3

    result = studies.compare(None, (x, x[:, 0] > 0), tmp_path, runs=12, **options)
    row = result["rows"][-1]  # Now no runs are left for the control.
    assert result["runs"] == 12 and row["difference"]["interval"][1] < 0
    assert row["verdict"] == "unclear" and "the budget left no runs" in row["reason"]


@pytest.mark.parametrize(
    ("form", "keys", "reason"),
    [
        ("full", {}, None),
        ("half_batch", {"ed.path_fraction": 0.125}, "ed.path_fraction"),
        ("half_batch", {"train.batch_size": 40}, "does not halve"),  # 10 paths on 4 devices.
    ],
)
def test_the_form_stays_the_configs_if_asked_for_or_needed(form, keys, reason, tmp_path):
    recipe = config(**{"data.path": write_table(tmp_path / "a.csv")}, **keys)
    methods, form, notes = choose_methods(prepare(recipe), ["full_ed"], form)
    assert form == "full" and list(methods) == ["baseline", "ed"] and not methods["ed"].fixed
    if reason:
        assert len(notes) == 2 and reason in notes[0]
    else:
        assert len(notes) == 1
    assert "full_ed is left out" in notes[-1]


@pytest.mark.slow
def test_both_forms_side_by_side(tmp_path):
    recipe = config(**{"data.path": write_table(tmp_path / "a.csv")})
    result = studies.compare(
        recipe, workdir=tmp_path / "c", rivals=["full_ed", "mixup"], runs=12, form="half_batch"
    )
    _, half, full, _ = result["rows"]
    assert full["step_flops"] == pytest.approx(2 * half["step_flops"], rel=0.15)
    assert "ed.task_stride" not in full["overrides"] and result["best_rival"]["method"] == "mixup"
    assert "| a (30) " in overview({"a": result}) and "| mixup " in overview({"a": result})


def test_divergence_is_a_row(tmp_path):
    recipe = config(
        **{"data.path": write_table(tmp_path / "a.csv"), "optimizer.learning_rate": 1e30}
    )
    result = studies.compare(recipe, workdir=tmp_path / "c", rivals=(), trials=1, seeds=2)
    assert (result["verdict"], result["ed_weight"], result["train"]) == ("unclear", None, None)
    assert "ED (every trial diverged)" in (tmp_path / "c/comparison.md").read_text()


@pytest.mark.thorough
def test_one_trial_is_not_called_a_search(tmp_path):
    recipe = config(**{"data.path": write_table(tmp_path / "a.csv")})
    studies.compare(recipe, workdir=tmp_path / "c", rivals=(), trials=1, seeds=2)
    report = (tmp_path / "c/comparison.md").read_text()
    assert "had 1 trial on" in report and "nothing was tuned" in report
    assert "at the edge" not in report


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rivals": ["mixp"]}, "mixup"),
        ({"form": "ful"}, "full"),
        ({"seeds": 1}, "seeds"),
        ({"runs": 3}, "runs"),
        ({"score": "acuracy"}, "balanced_accuracy"),
        ({"folds": 50}, "too few"),
        ({"methods": {"mixup": abs}}, "rename"),
        ({"methods": {"mine": 3}}, "fn"),
        ({"methods": {"mine": lambda context: context.inputs}}, "scalar"),
        ({"methods": {"mine": {"ed.degre": 2}}}, "ed.degree"),
        ({"minutes": -1}, "minutes"),
        ({"config": "cartpole_ppo"}, "supervised"),
        ({"config": config(**{"data.validation_fraction": 0})}, "validation"),
    ],
)
def test_mistakes_are_found_before_any_run(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        studies.compare(None, (np.eye(40), np.arange(40) % 2), tmp_path / "c", **options)
    assert not (tmp_path / "c").exists()


@pytest.mark.slow
def test_a_killed_comparison_resumes_to_the_same_answer(tmp_path):
    keys = SMALL | {"data.path": write_table(tmp_path / "a.csv")}

    def launch(name):
        arguments = ["--config=tabular", f"--workdir={tmp_path / name}", "--rivals=", "--seeds=2"]
        return start([*arguments, *flags(keys)], module="experiments.compare")

    finish(launch("whole"))
    process = launch("killed")
    wait_for(lambda: len(list(tmp_path.glob("killed/trials/*/metrics.jsonl"))) > 3, process)
    process.kill()
    finish(process, -signal.SIGKILL)
    finish(launch("killed"))
    whole, killed = (
        [(row["trials"], row["values"]) for row in json.loads(file.read_text())["rows"]]
        for file in (tmp_path / name / "comparison.json" for name in ("whole", "killed"))
    )
    assert whole == killed


@pytest.mark.slow
def test_shuffled_labels_are_never_helped(tmp_path):
    """Ten trials of each task, on an MLP that is wide enough to learn the noise."""
    recipe = config(**{"optimizer.learning_rate": 0.03})
    helped = 0
    for trial, task in enumerate(["classification", "regression"] * 10):
        rng = np.random.default_rng(trial)
        x = rng.normal(size=(200, 8))
        y = rng.permutation(x[:, 0] > 0.5 if task == "classification" else x[:, 0])
        options = {"task": task, "rivals": (), "trials": 1, "progress": False}
        result = studies.compare(None, (x, y), tmp_path / str(trial), config=recipe, **options)
        helped += result["verdict"] == "helps"
    assert not helped


@pytest.mark.thorough
def test_early_stopping_shortens_a_run_that_would_learn_the_noise(tmp_path, one_device):
    x = np.random.default_rng(0).normal(size=(400, 30)).astype(np.float32)
    y = (x[:, 0] > 0) ^ (np.arange(400) % 4 == 0)
    options = {"rivals": ["early_stopping"], "score": "loss", "folds": 1, "trials": 3, "seeds": 2}
    result = studies.compare(
        None, (x, y), tmp_path, config=config(**{"train.steps": 400}), **options
    )
    stopped = result["rows"][2]
    assert [trial["strength"] for trial in stopped["trials"]] == [100, 200, 400]
    assert training.load_run(tmp_path / stopped["folders"][0]).step == stopped["strength"] == 200


@pytest.mark.thorough
def test_folds_test_every_row_once_and_a_users_own_method_is_tuned_and_reported(tmp_path):
    """A penalty that knows the truth, on a scale of its own, beside labels that are half noise."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(240, 12)).astype(np.float32)
    y = np.where(rng.random(240) < 0.3, rng.random(240) < 0.5, x[:, 0] > 0)

    def oracle(context):
        logits = context.f(context.inputs)
        return 1e-4 * jnp.mean((logits[:, 1] - logits[:, 0] - 3 * context.inputs[:, 0]) ** 2)

    recipe = config(**{"optimizer.learning_rate": 0.03, "data.standardize": False})
    options = {"config": recipe, "rivals": (), "methods": {"a $b$ | c": oracle}, "folds": 3}
    result = studies.compare(None, (x, y), tmp_path, trials=3, seeds=2, **options)
    baseline, _, mine = result["rows"]
    decided = [row for row in result["rows"][1:] if np.prod(row["difference"]["interval"]) > 0]
    rates = {
        (fold, choice["learning_rate"])
        for row in (baseline, *decided)
        for fold, choice in enumerate(row["choices"])
    }
    controls = 2 * (len(rates) - 3)  # Two seeds at each rate that is not the baseline's.
    assert result["examples"]["test"] == 240 and result["runs"] == 3 * 3 * (3 + 2) + controls
    assert result["runs"] == len(list(tmp_path.glob("*/*/results.json")))
    assert [len(row["trials"]) for row in result["rows"]] == [9] * 3
    assert len({trial["strength"] for trial in mine["trials"] if not trial["fold"]}) == 3
    assert mine["verdict"] == "helps" and mine["mean"] > baseline["mean"] + 0.05
    assert mine["strength"] >= 10 and result["best_rival"]["method"] == "a $b$ | c"
    assert r"| a \$b\$ \| c | penalty.weight=" in (tmp_path / "comparison.md").read_text()
    assert r"the best rival, a \$b\$ \| c:" in (tmp_path / "comparison.md").read_text()
    assert not list(tmp_path.glob("*/*/curves.png"))
    assert len(list(tmp_path.glob("trials/*/checkpoints/*"))) == 3  # One a fold is read.

    run = training.load_run(tmp_path / mine["folders"][0])
    again = training.train_and_evaluate(
        run.config, tmp_path / "again", data=(x, y), penalties=options["methods"], progress=False
    )
    stored = json.loads((tmp_path / mine["folders"][0] / "results.json").read_text())
    assert again["test_loss"] == pytest.approx(stored["test_loss"], rel=1e-3)


@pytest.mark.thorough
def test_few_minutes_keep_one_fold(tmp_path, monkeypatch):
    monkeypatch.setattr(Budget, "seconds_for", lambda self, runs: 600 * sum(runs.values()))
    recipe = config(**{"data.path": write_table(tmp_path / "a.csv")})
    result = studies.compare(
        recipe, workdir=tmp_path / "c", rivals=(), minutes=200, trials=2, seeds=2
    )
    assert (result["folds"], result["runs"], result["examples"]["test"]) == (1, 8, 30)


@pytest.mark.thorough
def test_unequal_classes_and_a_score_of_ones_choice(tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 3))
    options = {"config": config(), "rivals": (), "folds": 1, "trials": 3, "seeds": 2}
    result = studies.compare(None, (x, x[:, 0] > 1.2), tmp_path, **options)
    assert result["score"] == "balanced_accuracy" and result["constant"] == 0.5
    low, high = result["difference"]["interval"]
    assert low < 0 < high and "Any gain is under" in result["sentence"]
    for score, worst_of in (("loss", max), ("accuracy", min)):  # They share one folder's runs.
        result = studies.compare(None, (x, x[:, 0] > 1.2), tmp_path, score=score, **options)
        assert result["score"] == score and result["lower_is_better"] == (score == "loss")
        for row in result["rows"]:
            scores = {trial["strength"]: trial["score"] for trial in row["trials"]}
            worst = worst_of(scores.values())
            assert scores[row["strength"]] != worst or len(set(scores.values())) == 1


@pytest.mark.thorough
def test_a_budget_drops_rivals_and_folds_and_an_earlier_report_is_kept(tmp_path):
    recipe = config(**{"data.path": write_table(tmp_path / "a.csv")})
    (tmp_path / "c/runs/0123456789").mkdir(parents=True)
    left_by_release_0_1 = ("comparison.md", "comparison.json", "runs/0123456789/config.json")
    for name in left_by_release_0_1:
        (tmp_path / "c" / name).write_text("{}")
    result = studies.compare(recipe, workdir=tmp_path / "c", runs=9)
    assert (tmp_path / "c/earlier_comparison.md").read_text() == "{}"
    assert [row["method"] for row in result["rows"]] == ["baseline", "ed", "weight_decay"]
    assert (result["runs"], result["folds"]) == (9, 1) and "leaves out mixup" in result["notes"][0]
