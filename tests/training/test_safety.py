"""Damage is noticed, work is not lost, and what cannot fit is refused."""

import json
import shutil

import numpy as np
import pytest
from helpers import assert_same, assert_same_run, tiny_config, write_photos
from PIL import Image

from ed_jax import InputError, storage, training
from ed_jax.data import images
from ed_jax.runs import checkpoints
from ed_jax.training.measurer import Measurer

PLAIN = {"ed.weight": 0, "measure.num_paths": 0}


def train(folder, **keys):
    return training.train_and_evaluate(tiny_config(PLAIN | keys), folder, progress=False)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The folder of a run that nothing has disturbed."""
    folder = tmp_path_factory.mktemp("whole")
    train(folder)
    return folder


def array_files(folder):
    """Lists every file of arrays, since orbax keeps small ones twice and reads only one copy."""
    return [file for file in folder.glob("**/d/*") if file.stat().st_size > 1000]


def flip_bit(folder, share=0.5):
    for file in array_files(folder):
        content = bytearray(file.read_bytes())
        content[int(share * len(content))] ^= 0x10
        file.write_bytes(content)


def cut_weights_short(checkpoint):
    for file in array_files(checkpoint / "variables"):
        file.write_bytes(b"x")


def delete_optimizer_arrays(checkpoint):
    for file in array_files(checkpoint / "optimizer"):
        file.unlink()


def edit_progress(checkpoint):
    file = checkpoint / "progress/metadata"
    file.write_text(file.read_text().replace('"count": ', '"count": 1'))


DAMAGE = {
    "a bit of the weights": lambda checkpoint: flip_bit(checkpoint / "variables"),
    "a bit of the optimiser": lambda checkpoint: flip_bit(checkpoint / "optimizer"),
    "a cut file": cut_weights_short,
    "a lost file": delete_optimizer_arrays,
    "the progress": edit_progress,
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_resuming_falls_back_to_the_checkpoint_before(kind, whole, tmp_path, capsys):
    folder = shutil.copytree(whole, tmp_path / "run")
    DAMAGE[kind](folder / "checkpoints/12")
    train(folder)
    assert "Checkpoint 12 is damaged" in capsys.readouterr().err
    assert any(folder.glob("damaged/12_*"))
    assert_same_run(whole, folder)


def test_no_flipped_bit_opens_as_other_weights(whole, tmp_path):
    folder = shutil.copytree(whole, tmp_path / "run")
    stored = folder / "checkpoints/12/variables"
    variables = training.load_run(whole).variables
    noticed = 0
    for share in np.linspace(0.01, 0.99, 12):
        flip_bit(stored, share)
        try:
            assert_same(training.load_run(folder).variables, variables)
        except InputError as error:
            if "checkpoints/12, which is damaged" in str(error):
                noticed += 1
        flip_bit(stored, share)
    assert noticed > 8


def test_sound_files_of_another_checkpoint_fail_the_checksum(whole, tmp_path):
    folder = shutil.copytree(whole, tmp_path / "run") / "checkpoints"
    shutil.rmtree(folder / "12/variables")
    shutil.copytree(folder / "8/variables", folder / "12/variables")
    with pytest.raises(InputError, match="checksum of its variables"):
        training.load_run(tmp_path / "run")


@pytest.mark.parametrize("change", [{"dataset": {}}, {"dataset": None}, {"config": []}])
def test_a_damaged_record_is_named(change, whole, tmp_path):
    record = shutil.copytree(whole, tmp_path / "run") / "config.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    for use in (training.load_run, train):
        with pytest.raises(InputError, match=r"config\.json is damaged"):
            use(tmp_path / "run")


class Killed(BaseException):
    """Like SIGKILL, it leaves no chance to save."""


@pytest.mark.parametrize(("error", "step"), [(Killed, 12), (MemoryError, 6), (MemoryError, 12)])
def test_training_is_saved_before_it_is_measured(error, step, whole, tmp_path, monkeypatch):
    def measured(self, variables, last):
        if last == (step == 12):
            raise error
        return {}

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(Measurer, "figures", measured)
        train(tmp_path)
    assert checkpoints.choose_step(storage.as_path(tmp_path)) == step
    train(tmp_path)
    assert_same_run(whole, tmp_path)


@pytest.mark.thorough_except("5000")
@pytest.mark.parametrize("checked", [5000, 0])
def test_the_advice_for_an_unreadable_image_works(checked, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "_MAX_CHECKED", checked)
    keys = {"data.path": write_photos(tmp_path / "p", count=60), "data.image_size": 8}
    keys |= {"train.batch_size": 8, "train.steps": 30}
    for bad in sorted((tmp_path / "p/cat").iterdir())[:3]:
        bad.write_text("no image")
    for _ in range(3):
        with pytest.raises(InputError, match="Cannot read") as caught:
            train(tmp_path / "run", **keys)
        bad = tmp_path / str(caught.value).split()[2]
        bad.unlink()
        if "remove" not in str(caught.value):
            Image.new("RGB", (9, 9), int(bad.stem)).save(bad)
    assert train(tmp_path / "run", **keys)["step"] == 30


@pytest.mark.parametrize(
    "keys",
    [
        {"model.width": 10**6, "model.depth": 3},
        {"model.depth": 10**9},
        {"data.num_classes": 10**12},
        {"train.batch_size": 10**11},
        {"eval.batch_size": 10**12},
        {"data.image_size": 10**6},
        {"ed.num_paths": 10**8, "ed.weight": 1, "model.width": 10**5},
        {"measure.chunk_size": 10**12, "measure.num_paths": 10**8, "measure.num_nodes": 10**4},
    ],
    ids=str,
)
def test_an_absurd_size_is_refused_by_its_key(keys, tmp_path):
    with pytest.raises(InputError, match=next(iter(keys))):
        train(tmp_path / "run", **keys)
    assert not (tmp_path / "run").exists()


def test_a_run_that_was_read_otherwise_says_so_and_can_go_on(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    keys = PLAIN | {
        "data.path": write_photos(tmp_path / "p"),
        "data.image_size": 8,
        "train.steps": 1,
    }
    training.train_and_evaluate(tiny_config(keys))
    (folder,) = (tmp_path / "runs").iterdir()
    with pytest.raises(InputError, match=r"data\.resize=crop"):
        train(folder, **keys, **{"data.resize": "squash"})
    assert train(folder, **keys, **{"data.resize": "crop"})["step"] == 1
    training.train_and_evaluate(tiny_config(keys | {"data.resize": "squash"}))
    said = capsys.readouterr().out
    assert f"This starts anew: {folder}" in said and "Compiling" in said and "warmup_steps" in said
