"""Programs written against a release keep working, and the runs that it stored keep opening.

Each folder here is what `released.py` recorded at the commit that names it.
"""

import json
import pathlib
import pkgutil
import shutil

import numpy as np
import pytest
import released
from helpers import logged_steps, snapshot

pytestmark = pytest.mark.optimized

RELEASES = sorted(file.parent for file in pathlib.Path(__file__).parent.glob("*/interface.json"))
# Playing CartPole needs the `rl` extra. Opening a policy does not.
RESUMABLE = ["batch_norm", "text", pytest.param("policy", marks=pytest.mark.slow)]


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    record = json.loads((request.param / "interface.json").read_text())
    return record | {"archive": request.param / "runs.zip"}


def accepts(now, then):
    """Whether every call that fitted the parameters `then` means the same to those of `now`."""

    def parse(words):
        end = next((i for i, word in enumerate(words) if word.startswith("*")), len(words))
        pairs = [word.partition("=")[::2] for word in words]
        return [name for name, _ in pairs[:end]], {n: d for n, d in pairs if n != "*"}

    (new_order, new), (old_order, old) = parse(now), parse(then)
    kept = all(name in new and default in ("", new[name]) for name, default in old.items())
    optional = all(default or name in old or name[0] == "*" for name, default in new.items())
    return kept and optional and new_order[: len(old_order)] == old_order


@pytest.mark.parametrize(
    ("now", "fits"),
    [
        ("a b=1 * c=2", True),
        ("a=0 b=1 d=3 * e=4 c=2 **rest", True),
        ("b=1 a=0 * c=2", False),
        ("a * b=1 c=2", False),
        ("a b=2 * c=2", False),
        ("a b * c=2", False),
        ("a b=1", False),
        ("a b=1 * c=2 d", False),
    ],
)
def test_the_comparison_of_signatures(now, fits):
    assert accepts(now.split(), ["a", "b=1", "*", "c=2"]) == fits


def test_every_name_takes_the_same_calls(release):
    broken = []
    for entry, then in release["names"].items():
        now = released.signature(pkgutil.resolve_name(entry))
        if then is not None and (now is None or not accepts(now, then)):
            broken.append(f"{entry}: {then} became {now}")
    assert not broken


def test_every_config_and_key_remains_with_its_default(release):
    assert set(release["configs"]["files"]) <= set(released.shipped_configs())
    for trainer, now in released.defaults().items():
        then = release["defaults"][trainer]
        assert {key: now[key] for key in then} == then


def test_every_flag_remains(release):
    for command, then in release["flags"].items():
        assert set(then) <= set(released.flags(command)), command


@pytest.mark.parametrize("name", released.RUNS)
def test_a_stored_run_opens_untouched_with_the_same_outputs(release, name, tmp_path):
    shutil.unpack_archive(release["archive"], tmp_path)
    before = snapshot(tmp_path)
    found = released.outputs(name, tmp_path / name)
    np.testing.assert_allclose(found, release["runs"][name]["stored"], atol=1e-5)
    assert snapshot(tmp_path) == before


@pytest.mark.thorough_except("batch_norm")
@pytest.mark.parametrize("name", RESUMABLE)
def test_a_stored_run_is_found_by_its_command_and_goes_on_as_it_would_have(
    release, name, tmp_path, monkeypatch
):
    expected = release["runs"][name]
    monkeypatch.chdir(tmp_path)
    released.write_text_inputs()
    shutil.unpack_archive(release["archive"], "stored")
    folder = shutil.copytree(f"stored/{name}", tmp_path / "runs" / expected["folder"])
    before = snapshot(folder / "checkpoints")

    assert released.train(name, None)["step"] == released.STORED_STEP
    assert list(folder.parent.iterdir()) == [folder]
    assert snapshot(folder / "checkpoints") == before

    released.train(name, folder, released.RESUMED_STEP)
    assert [step for step in logged_steps(folder) if step] == [1, 2, 3, 4]
    # Other keys, or a fresh optimiser state, would move the outputs by about their whole change.
    change = np.abs(np.subtract(expected["resumed"], expected["stored"])).max()
    found = released.outputs(name, folder)
    np.testing.assert_allclose(found, expected["resumed"], atol=0.01 * change)
