"""The sweep engine and its report."""

import csv
import os
import signal

import numpy as np
import pytest
import scipy.stats
from helpers import TINY, finish, flags, snapshot, start, wait_for

from ed_jax import InputError, storage, training
from ed_jax.analysis import tables
from ed_jax.config import checks
from ed_jax.config.load import builtin_configs, resolve
from ed_jax.rl.train import checked
from ed_jax.studies import Times, Variant, design, study_config, sweep_plots, sweep_report
from ed_jax.studies.outcomes import Outcome
from ed_jax.studies.statistics import Result
from ed_jax.studies.sweep import Sweep
from ed_jax.training.step import train_steps

SMALL = TINY | {"ed.weight": 0, "eval.every": 0, "checkpoint.every": 0, "measure.num_paths": 0}
RATE = "optimizer.learning_rate"
VARIANTS = [
    Variant("baseline", choose={RATE: (1e-6, Times(1), 1e30)}),
    Variant("smoothing", {"train.label_smoothing": 0.3}),
    Variant("hopeless", {RATE: 1e30}),
]


def sweep(workdir, variants=VARIANTS, **options):
    config = study_config("digits_vit", variants=variants, overrides=SMALL, seeds=(0, 1), **options)
    return Sweep(design.build_study(config), workdir, say=lambda line: None)


def test_shares_choose_on_validation_survive_divergence_and_compile_once(tmp_path):
    compiled = train_steps._cache_size()
    first = sweep(tmp_path)
    first.run(0, 2)
    assert first.outcomes() is None
    sweep(tmp_path).run(1, 2)
    assert train_steps._cache_size() - compiled <= 1 <= train_steps._cache_size()
    outcomes = first.outcomes()
    baseline, smoothing, hopeless = outcomes
    assert baseline.choice == {RATE: 0.01}
    assert [trial.results is None for trial in baseline.trials] == [False, False, True]
    assert [run.seed for run in smoothing.runs] == [0, 1] and not hopeless.runs[0].results
    assert len(os.listdir(tmp_path / "runs")) == 3 + 1 + 2 + 1  # The trial at 1e30 is shared.

    text = sweep_report.write_report(first.study, outcomes, storage.as_path(tmp_path))
    assert "hopeless (2 of 2 seeds diverged)" in text and "1e+30: diverged" in text
    rows = csv.DictReader((tmp_path / "study_runs.csv").open())
    rejected = [row for row in rows if row["reported"] == "False"]
    assert len(rejected) == 2 and not any(row["test_accuracy"] for row in rejected)
    before = snapshot(tmp_path)
    sweep(tmp_path).run()
    assert snapshot(tmp_path) == before


def outcome(name, accuracies, flops=1.0):
    runs = [Result({}, seed, "", {"test_accuracy": x}) for seed, x in enumerate(accuracies)]
    return Outcome(name, {}, {"ed.weight": flops - 1}, [], runs, flops)


@pytest.mark.parametrize("curve", ["", "ed.weight"])
def test_report_matches_scipy_and_keeps_text_as_text(tmp_path, curve):
    a = [0.5, 0.6, 0.55]
    b = [0.58, 0.63, 0.62]
    name = r"=SUM(A1) | $\bad$ *x*"
    study = design.build_study(study_config("digits_vit", variants=VARIANTS, curve=curve))
    text = sweep_report.write_report(
        study, [outcome("a", a), outcome(name, b, 2.0)], storage.as_path(tmp_path)
    )
    low, high = scipy.stats.ttest_rel(b, a).confidence_interval()
    cells = [cell.strip() for cell in text.splitlines()[3].strip("| ").split(" | ")]
    assert cells == [
        r"=SUM(A1) \| \$\\bad\$ \*x\*",
        f"61.00 ± {100 * np.std(b, ddof=1):.2f}",
        f"+6.00 [{100 * low:+.2f}, {100 * high:+.2f}]",
        "2.00×",
    ]
    row = list(csv.DictReader((tmp_path / "study.csv").open()))[1]
    assert row["variant"] == f"'{name}"
    assert float(row["test_accuracy_difference_low"]) == pytest.approx(low, rel=1e-5)


def test_gain_is_plotted_against_cost_only_where_the_cost_varies(tmp_path):
    study = design.build_study(study_config("digits_vit", variants=VARIANTS))
    outcomes = [outcome("a", [0.5, 0.6], 4.0), outcome("b", [0.53, 0.65], 5.0)]
    (ax,) = sweep_plots.gain_against_cost(study, outcomes).axes
    points = [bar.lines[0].get_xydata()[0] for bar in ax.containers]
    np.testing.assert_allclose(points, [[1, 0], [1.25, 4]], atol=1e-9)
    for rows, drawn in ((outcomes[:1], False), (outcomes, True)):
        sweep_report.write_report(study, rows, storage.as_path(tmp_path))
        assert (tmp_path / "study_cost.png").exists() == drawn


def test_a_grid_and_a_base_from_the_command_line():
    config = study_config("cifar10_vit_small", grid={"ed.weight": (0, 1), "sam.rho": (0, 0.1)})
    study = design.build_study(config, {"base": "digits_vit", "seeds": "3,4", "train.steps": "9"})
    assert [v.name for v in study.variants][1:3] == [
        "ed.weight=0, sam.rho=0.1",
        "ed.weight=1, sam.rho=0",
    ]
    run = study.run_config(study.variants[3], {}, study.seeds[1])
    assert (run.data.name, run.seed, run.train.steps, run.sam.rho) == ("digits", 4, 9, 0.1)


def test_mistakes_are_found_before_any_run(tmp_path):
    with pytest.raises(InputError, match=r"ed\.wieght"):
        sweep(tmp_path, [*VARIANTS, Variant("late", {"ed.wieght": 1})])
    with pytest.raises(InputError, match="do not report test_f1"):
        sweep(tmp_path, metrics=["test_f1"])
    with pytest.raises(InputError, match="single run"):
        design.build_study(training.load_config("digits_vit"))


@pytest.mark.parametrize("name", sorted(p.stem for p in builtin_configs().glob("studies/[!_]*.py")))
def test_every_run_of_a_shipped_study_is_valid(name):
    study = design.build_study(training.load_config(name, folder="studies"))
    for variant in study.variants:
        for choice in study.candidates(variant):
            config = study.run_config(variant, choice, 0)
            if "env" in config:
                checked(resolve(config), 1)
            else:
                checks.check_config(config)
    if name.startswith(("comparison", "augmented")):
        assert len({len(study.candidates(variant)) for variant in study.variants}) == 1


@pytest.mark.slow
def test_a_killed_sweep_repeats_no_finished_run_and_gives_the_same_table(tmp_path):
    overrides = {k: v for k, v in TINY.items() if k != "ed.weight"} | {"seeds": "0,1"}

    def launch(workdir):
        arguments = ["--config=weights_digits", f"--workdir={workdir}", *flags(overrides)]
        return start(arguments, module="experiments.sweep")

    whole, killed = tmp_path / "whole", tmp_path / "killed"
    finish(launch(whole))
    process = launch(killed)
    wait_for(lambda: len(list(killed.glob("runs/*/results.json"))) >= 5, process)
    process.kill()
    finish(process, -signal.SIGKILL)
    done = {path.parent: snapshot(path.parent) for path in killed.glob("runs/*/results.json")}
    finish(launch(killed))
    assert 5 <= len(done) < 14 and all(snapshot(folder) == done[folder] for folder in done)
    for name in ("weights_digits.md", "weights_digits.csv", "weights_digits_runs.csv"):
        assert (killed / name).read_text() == (whole / name).read_text()
    table = list(csv.DictReader((killed / "weights_digits.csv").open()))
    assert float(table[1]["relative_step_flops"]) > 1.5


def test_an_infinite_number_stays_a_number_and_its_spelling_stays_text():
    assert tables.to_csv([{"number": -np.inf, "text": "-inf"}]) == "number,text\n-inf,'-inf\n"
