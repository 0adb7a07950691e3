"""The runs that each release stored keep opening.

Each folder here is what `released.py` recorded at the commit that names it.
"""

import json
import pathlib
import shutil

import numpy as np
import pytest
import released
from helpers import logged_steps, snapshot

from ed_jax import InputError, training

pytestmark = pytest.mark.optimized

HERE = pathlib.Path(__file__).parent
STORED = {
    (file.parent.name, name): expected
    for file in sorted(HERE.glob("*/runs.json"))
    for name, expected in json.loads(file.read_text()).items()
}
BEFORE_STRATIFYING = ("b1e4d10", "cddef98")
COMPARISONS = [file.parent.name for file in sorted(HERE.glob("*/comparison.zip"))]
# Playing CartPole needs the `rl` extra. Opening a policy does not.
RESUMABLE = [
    pytest.param(*x, marks=[pytest.mark.slow] * (x[1] == "policy"))
    for x in STORED
    if x[1] != "hidden_paths"
]


@pytest.mark.thorough_except("cddef98", "batch_norm")
@pytest.mark.parametrize(("release", "name"), STORED)
def test_a_stored_run_opens_untouched_with_the_same_outputs(release, name, tmp_path):
    shutil.unpack_archive(HERE / release / "runs.zip", tmp_path)
    before = snapshot(tmp_path)
    found = released.outputs(name, tmp_path / name)
    np.testing.assert_allclose(found, STORED[release, name]["stored"], atol=1e-5)
    assert snapshot(tmp_path) == before


@pytest.mark.thorough_except("b1e4d10-batch_norm")
@pytest.mark.parametrize(("release", "name"), RESUMABLE)
def test_a_stored_run_is_found_by_its_command_and_goes_on_as_it_would_have(
    release, name, tmp_path, monkeypatch
):
    expected = STORED[release, name]
    monkeypatch.chdir(tmp_path)
    released.write_inputs()
    # The upgrade step. A run that holds no split out needs none.
    keys = {"data.stratify": False} if name == "text" and release in BEFORE_STRATIFYING else {}
    shutil.unpack_archive(HERE / release / "runs.zip", "stored")
    folder = shutil.copytree(f"stored/{name}", tmp_path / "runs" / expected["folder"])
    before = snapshot(folder / "checkpoints")

    assert released.train(name, None, **keys)["step"] == released.STORED_STEP
    assert list(folder.parent.iterdir()) == [folder]
    assert snapshot(folder / "checkpoints") == before

    released.train(name, folder, released.RESUMED_STEP, **keys)
    assert [step for step in logged_steps(folder) if step] == [1, 2, 3, 4]
    # Other keys, or a fresh optimiser state, would move the outputs by about their whole change.
    change = np.abs(np.subtract(expected["resumed"], expected["stored"])).max()
    found = released.outputs(name, folder)
    np.testing.assert_allclose(found, expected["resumed"], atol=0.01 * change)
    if name == "batch_norm":  # It goes on predicting without a temperature.
        assert training.load_run(folder).temperature == 1


@pytest.mark.thorough
def test_a_run_with_a_removed_option_says_why_it_cannot_resume(tmp_path):
    shutil.unpack_archive(HERE / "cddef98/runs.zip", tmp_path)
    folder, before = tmp_path / "hidden_paths", snapshot(tmp_path)
    config = training.load_run(folder).config
    with pytest.raises(InputError, match=r"cannot resume.* ed\.every=2, ed\.first_block=1"):
        training.train_and_evaluate(config, folder)
    assert snapshot(tmp_path) == before


@pytest.mark.thorough
def test_a_run_whose_default_has_changed_names_its_upgrade_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    released.write_inputs()
    shutil.unpack_archive(HERE / "cddef98/runs.zip", "stored")
    with pytest.raises(
        InputError, match=r"data\.stratify \(False there.*set .*data\.stratify as there"
    ):
        released.train("text", "stored/text")


@pytest.mark.thorough
@pytest.mark.parametrize("release", COMPARISONS)
def test_a_stored_comparison_keeps_its_report_and_its_runs_beside_a_new_search(
    release, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    released.write_inputs()
    folder = tmp_path / "compared"
    shutil.unpack_archive(HERE / release / "comparison.zip", folder)
    report = {kind: (folder / f"comparison.{kind}").read_bytes() for kind in ("md", "json")}
    runs = snapshot(folder / "runs")

    again = released.compare(folder)

    assert {kind: (folder / f"earlier_comparison.{kind}").read_bytes() for kind in report} == report
    assert runs.items() <= snapshot(folder / "runs").items()
    stored = json.loads(report["json"])["rows"]
    assert [row["method"] for row in again["rows"]] == [row["method"] for row in stored]
    for run in (run for row in stored for run in row["folders"]):
        assert training.load_run(folder / run).step == released.STORED_STEP
