"""The benchmark compares like with like. No test depends on a time."""

import jax
import numpy as np
import pytest
from sklearn.datasets import load_digits

from ed_jax import training
from experiments.benchmarks import head, readme, sizes, steps, tables, timing


def test_the_heads_contenders_compute_the_same_thing():
    shape = head.HeadShape(num_paths=4, num_nodes=6, degree=3, num_classes=12)
    contenders = head.contenders(shape)
    ours = contenders["ed_jax"].run()
    plain = contenders["plain JAX"].run()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-3), ours, plain)


def test_the_heads_rows_name_their_shape_and_hold_their_ed():
    shapes = [head.HeadShape(num_paths=2, num_nodes=4, degree=3, num_classes=5)]
    ours, plain, *_ = head.compare(timing.RaceLength(rounds=1, seconds=0), shapes)
    assert (ours["case"], ours["contender"]) == ("(2, 4, 3, 5)", "ed_jax")
    assert ours["ed"] == pytest.approx(plain["ed"], rel=0.01)


def test_contenders_take_turns():
    calls = []
    contenders = {name: timing.Contender(lambda name=name: calls.append(name)) for name in "ab"}
    times = timing.race(contenders, timing.RaceLength(rounds=3, seconds=0))
    assert [len(each) for each in times.values()] == [3, 3]
    turns = [name for name, before in zip(calls[1:], calls, strict=False) if name != before]
    assert len(turns) >= 6


def test_a_fresh_process_finds_the_benchmarks_and_reports_its_peak(tmp_path):
    path = tables.write(tmp_path / "table.csv", 100)
    figures = timing.peak_in_fresh_process(tables.load, path)
    assert figures["peak_mib"] >= figures["before_mib"] > 0


def test_ratios_are_taken_within_rounds():
    rows = timing.rows("case", {}, {"first": [1.0, 10.0, 2.0], "second": [3.0, 20.0, 8.0]})
    assert rows[1]["ratio"] == pytest.approx({"low": 2.5, "median": 3, "high": 3.5})
    assert "3.00 [2.50, 3.50]" in timing.markdown(rows)


def test_the_floor_has_the_batch_and_the_interior_nodes():
    config = training.override(steps.sized("cifar10_vit_tiny"), {"train.batch_size": 32})
    assert steps.floor(config).train.batch_size == 64
    config.ed.path_fraction = 1 / 8
    assert steps.floor(config).train.batch_size == 40
    config.ed.update(num_paths=8, num_nodes=7)
    assert steps.floor(config).train.batch_size == 72


def test_the_presets_put_a_batch_and_a_quarter_or_one_batch_through_the_model():
    config = training.override(steps.sized("cifar10_vit_tiny"), {"train.batch_size": 32})
    assert steps.floor(training.override(config, training.FAST_ED)).train.batch_size == 40
    assert steps.floor(training.override(config, training.HALF_BATCH_ED)).train.batch_size == 32


def test_the_timed_digits_are_shaped_like_the_real_ones():
    digits = load_digits()
    shape, classes = sizes.BUILT_IN_DATA["digits"]
    assert (shape, classes) == ((*digits.images[0].shape, 1), len(set(digits.target)))


def test_each_readme_example_is_timed_on_each_checkout(tmp_path, monkeypatch, capsys):
    log = tmp_path / "log.txt"
    for name in ("old", "new"):
        (tmp_path / name / "ed_jax").mkdir(parents=True)
        (tmp_path / name / "ed_jax/__init__.py").write_text(f"NAME = {name!r}")
        note = f"print({name!r}, ed_jax.NAME, file=open({str(log)!r}, 'a'))"
        example = f"import ed_jax, numpy\n{note}\n"
        (tmp_path / name / "README.md").write_text(f"```python\n{example}```")
    monkeypatch.chdir(tmp_path / "new")
    readme.main(["../old", "--rounds=1"])
    assert log.read_text().splitlines() == ["old old", "old new", "new old", "new new"]
    assert "| this | other |" in capsys.readouterr().out
