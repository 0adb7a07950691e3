"""Whole runs in this process: the run folder, resuming, refusals and divergence."""

import json
import os
import shutil
import signal
import struct

import jax
import numpy as np
import pytest
from helpers import assert_same, assert_same_run, logged_steps, snapshot, tiny_config, write_photos
from PIL import Image

from ed_jax import EDConfig, InputError, estimate_ed, storage, training
from ed_jax.core.measuring.examples import Examples
from ed_jax.data import loader
from ed_jax.runs import checkpoints, lock
from ed_jax.runs.folder import default_workdir
from ed_jax.runs.log import read_metrics
from ed_jax.runs.loop import follow
from ed_jax.training import scores, sharding
from ed_jax.training import step as step_module
from ed_jax.training.step import init_state, train_step
from ed_jax.training.train import prepare


def train(workdir, overrides=None):
    return training.train_and_evaluate(tiny_config(overrides), workdir, progress=False)


def interrupt_after(monkeypatch, count, number=signal.SIGTERM):
    """Sends this process a real signal during the step with this number."""
    calls = iter(range(1, 10**6))

    def signalling(*args):
        if next(calls) == count:
            os.kill(os.getpid(), number)
        return train_step(*args)

    monkeypatch.setattr(step_module, "train_step", signalling)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("finished")
    train(workdir)
    return workdir


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def test_the_run_folder(finished):
    record = json.loads((finished / "config.json").read_text())
    assert record["format_version"] == 1 and record["config"]["ed"]["weight"] == 1
    assert record["versions"]["jax"] == jax.__version__ and record["devices"]["count"] == 4
    rows = read_metrics(finished)
    assert [row["step"] for row in rows] == [3, 6, 9, 12]
    assert {"task_loss", "ed_penalty", "ed_weight", "examples_per_second"} <= set(rows[0])
    assert {"ed", "validation_accuracy"} <= set(rows[1]) and "test_accuracy" not in rows[-1]
    assert rows[0]["ed_weight"] == pytest.approx(np.sin(np.pi / 2 * 2 / 4))
    assert rows[-1]["task_loss"] < rows[0]["task_loss"]
    assert checkpoints.saved_steps(storage.as_path(finished)) == [8, 12]
    assert Image.open(finished / "curves.png").width > 1000


def test_tensorboard_has_the_logged_values(finished):
    from tensorboardX.proto.event_pb2 import Event

    (file,) = (finished / "tensorboard").iterdir()
    data = file.read_bytes()
    values = {}
    while data:  # A record has a header of 12 bytes, an event, and a checksum of 4 bytes.
        (length,) = struct.unpack("<Q", data[:8])
        event = Event.FromString(data[12 : 12 + length])
        data = data[16 + length :]
        values |= {(event.step, v.tag): v.simple_value for v in event.summary.value}
    rows = read_metrics(finished)
    assert values == pytest.approx({(r["step"], k): r[k] for r in rows for k in r if k != "step"})


def test_a_loaded_run_reproduces_its_results(finished):
    results = json.loads((finished / "results.json").read_text())
    before = snapshot(finished)
    run = training.load_run(finished)
    splits = prepare(tiny_config()).problem.dataset.splits
    logits = run.apply(run.variables, run.preprocess(splits["test"].inputs))
    assert results["test_examples"] == 900 and results["step"] == run.step == 12
    assert results["test_accuracy"] == np.mean(
        np.argmax(np.array(logits), 1) == splits["test"].labels
    )
    inputs = run.preprocess(splits["train"].inputs)
    config = EDConfig(**results["ed_settings"])
    estimate = estimate_ed(run.apply, run.variables, inputs, jax.random.key(0), config=config)
    assert [results["ed"], results["ed_stderr"]] == pytest.approx(
        [float(x) for x in estimate[:2]], rel=1e-4
    )
    assert training.load_run(finished, 8).step == 8 and snapshot(finished) == before
    with pytest.raises(InputError, match=r"it has \[8, 12\]"):
        training.load_run(finished, 5)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_stopped_in_the_second_epoch_a_run_resumes_bit_identically(
    finished, tmp_path, monkeypatch, number
):
    interrupt_after(monkeypatch, 10, number)  # An epoch is 400 / 48 steps.
    with pytest.raises(training.Interrupted, match="Saved step 10") as stop:
        train(tmp_path)
    assert stop.value.signal == number
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 11, "loss": 1}\n{"step": 12, "lo')
    train(tmp_path, {"data.workers": 3, "checkpoint.every": 1})
    assert_same_run(tmp_path, finished)


def test_the_host_waits_only_at_log_steps(tmp_path, monkeypatch):
    events = []  # "s" is a step, and "|" is the host reading an array.

    def watched(*args):
        events.append("s")
        return train_step(*args)

    array_type = type(jax.numpy.zeros(()))
    read_value = array_type._value.fget

    def watched_value(array):
        events.append("|")
        return read_value(array)

    monkeypatch.setattr(step_module, "train_step", watched)
    monkeypatch.setattr(array_type, "_value", property(watched_value))
    train(tmp_path, {"log.every": 4, "eval.every": 0})
    assert [run for run in "".join(events).split("|") if run] == ["ssss"] * 3


@pytest.mark.thorough
@pytest.mark.parametrize("devices", [1, 2])
def test_a_checkpoint_from_four_devices_restores_on_fewer(finished, copy, devices):
    shutil.rmtree(copy / "checkpoints/12")
    meshes = sharding.data_mesh(jax.devices()[:devices]), sharding.data_mesh()
    experiment = prepare(tiny_config(), mesh=meshes[0])
    like = init_state(experiment.plan, jax.random.key(9), experiment.problem.example)
    state, _ = checkpoints.Checkpoints(storage.as_path(copy), 2).restore(8, like)
    assert_same(state.variables, training.load_run(finished, 8).variables)
    source = experiment.problem.dataset.splits["train"]
    options = dict(batch_size=48, seed=0, steps=range(8, 9))
    batches = (
        loader.train_batches(source, experiment.problem.pipeline, sharding.by_row(mesh), **options)
        for mesh in meshes
    )
    assert_same(*map(next, batches))
    follow(experiment, storage.as_path(copy))
    assert_same(training.load_run(copy).variables, training.load_run(finished).variables, atol=1e-4)


def test_more_steps_extend_a_run(copy):
    assert train(copy, {"train.steps": 15})["step"] == 15
    assert logged_steps(copy) == [3, 6, 9, 12, 15]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"seed": 1, "ed.weight": 2}, r"ed.weight \(1.0 there, 2.0 here\); seed"),
        ({"train.steps": 8}, "train.steps"),
        ({"data.train_examples": 100}, "the train data"),
    ],
)
def test_a_different_experiment_is_refused_untouched(copy, overrides, message):
    before = snapshot(copy)
    with pytest.raises(InputError, match=message):
        train(copy, overrides)
    assert snapshot(copy) == before


def test_a_folder_in_use_or_with_other_files_is_refused_untouched(copy, tmp_path):
    before = snapshot(tmp_path)
    with lock.exclusive(storage.as_path(copy)), pytest.raises(InputError, match="Another run"):
        train(copy)
    with pytest.raises(InputError, match="holds other files"):
        train(tmp_path)
    assert snapshot(tmp_path) == before


def test_a_key_added_later_is_compared_at_its_default(copy):
    record = json.loads((copy / "config.json").read_text())
    del record["config"]["sam"]
    (copy / "config.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match=r"sam\.rho"):
        train(copy, {"sam.rho": 0.1})
    assert training.load_run(copy).config.sam.rho == 0
    assert "ed" not in train(copy, {"measure.num_paths": 0})


def test_default_folders_follow_the_experiment_and_the_data_content(tmp_path):
    def folder(overrides):
        return default_workdir(prepare(tiny_config(overrides)).record)[0]

    x, y = np.arange(80.0).reshape(40, 2), np.arange(40) % 2
    for name, inputs in {"a": x, "moved": x, "other": x + 1}.items():
        np.savez(tmp_path / name, x=inputs, y=y)
    a, moved, other = (
        folder({"data.path": tmp_path / f"{n}.npz"}) for n in ("a", "moved", "other")
    )
    assert a == moved != other
    assert folder({}) == folder({"log.every": 7, "measure.num_paths": 0, "train.microbatches": 2})
    assert len({folder(o) for o in ({}, {"seed": 1}, {"train.steps": 13}, {"ed.weight": 0})}) == 4


def test_a_non_finite_loss_leaves_the_last_good_checkpoint(finished, tmp_path, monkeypatch):
    def poisoned(plan, state, batch, hyperparameters, key):
        if state.step == 6:
            hyperparameters = hyperparameters._replace(ed_weight=hyperparameters.ed_weight * np.nan)
        return train_step(plan, state, batch, hyperparameters, key)

    with monkeypatch.context() as patch:
        patch.setattr(step_module, "train_step", poisoned)
        with pytest.raises(training.DivergedError, match=r"step 7: loss is nan.*at step 4"):
            train(tmp_path)
    assert training.load_run(tmp_path).step == 4 and not (tmp_path / "results.json").exists()
    train(tmp_path)
    assert_same_run(tmp_path, finished)


@pytest.mark.parametrize(
    ("pattern", "content"),
    [
        ("variables/**/d/*", b"junk"),
        ("variables/**/d/*", None),
        ("optimizer/manifest.ocdbt", b""),
        ("variables/_METADATA", b"{"),
        ("progress/metadata", b""),
        ("progress/metadata", None),
    ],
)
def test_a_damaged_checkpoint_is_named_and_kept(copy, pattern, content):
    for file in list((copy / "checkpoints/12").glob(pattern)):
        if content is None:
            file.unlink()
        else:
            file.write_bytes(content)
    shutil.rmtree(copy / "checkpoints/8")  # With one before it, the run goes on from there.
    with pytest.raises(InputError, match=r"Cannot read .*checkpoints/12.*move it away"):
        train(copy)
    assert logged_steps(copy) == [3, 6, 9, 12]


def test_init_from(finished, tmp_path):
    frozen = {"init_from": finished, "optimizer.learning_rate": 1e-20, "data.num_classes": 12}
    train(tmp_path / "a", frozen | {"ed.weight": 0, "measure.num_paths": 0})
    new, old = training.load_run(tmp_path / "a").params, training.load_run(finished).params
    assert_same(new["hidden_0"], old["hidden_0"], atol=1e-12)
    assert new["head"]["bias"].shape == (12,)
    with pytest.raises(InputError, match="another model"):
        train(tmp_path / "b", frozen | {"model.width": 8})
    assert not (tmp_path / "b").exists()


@pytest.mark.thorough
def test_image_folder_config_learns_colours(tmp_path):
    overrides = {
        "data.path": write_photos(tmp_path / "photos", count=12), "data.image_size": 16,
        "model.stages": "1", "model.width": 8, "train.batch_size": 8, "train.epochs": 20,
        "optimizer.learning_rate": 0.03, "optimizer.warmup_steps": 0, "measure.num_paths": 0,
    }  # fmt: skip
    config = training.override(training.load_config("image_folder"), overrides)
    results = training.train_and_evaluate(config, tmp_path / "run", progress=False)
    assert results["step"] == 20 * 26 // 8 and results["test_examples"] == 7
    assert results["test_accuracy"] == 1
    assert training.load_run(tmp_path / "run").class_names == ("ant", "bee", "cat")


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (MemoryError(), MemoryError),
        (RuntimeError("RESOURCE_EXHAUSTED: Out of memory while allocating"), MemoryError),
        (PermissionError("Permission denied"), InputError),
        (ValueError("UNAVAILABLE: the bucket timed out"), InputError),
    ],
)
def test_a_sound_checkpoint_that_cannot_be_read_is_not_blamed(copy, monkeypatch, error, raised):
    def failing(*args, **kwargs):
        raise Exception("Encountered error while reading array") from error

    monkeypatch.setattr(checkpoints.ocp.CheckpointManager, "restore", failing)
    with pytest.raises(raised) as caught:
        train(copy)
    assert "move it away" not in str(caught.value) and "damaged" not in str(caught.value)


def test_an_interrupted_extension_is_not_taken_for_finished(copy, monkeypatch):
    before = (copy / "results.json").read_text()
    with monkeypatch.context() as patch, pytest.raises(training.Interrupted):
        interrupt_after(patch, 2)
        train(copy, {"train.steps": 18})
    assert not (copy / "results.json").exists()
    assert (copy / "results_at_step_12.json").read_text() == before
    assert train(copy, {"train.steps": 18})["step"] == 18


@pytest.mark.parametrize(
    ("module", "name", "call", "saved"),
    [
        (scores, "_batch_metrics", 2, 6),
        (Examples, "read", 1, 6),
        (Examples, "read", 7, 12),  # A measurement reads six times, so this is the second one.
        (scores.Scorer, "on_tests", 1, 12),
    ],
)
def test_a_stop_does_not_wait_for_an_evaluation(
    finished, tmp_path, monkeypatch, module, name, call, saved
):
    calls = []
    original = getattr(module, name)

    def signalling(*args):
        calls.append(1)
        if len(calls) == call:
            os.kill(os.getpid(), signal.SIGTERM)
        return original(*args)

    with monkeypatch.context() as patch:
        patch.setattr(module, name, signalling)
        with pytest.raises(training.Interrupted, match=f"Saved step {saved}"):
            train(tmp_path)
    assert len(calls) == call and training.load_run(tmp_path).step == saved
    train(tmp_path)
    assert_same_run(tmp_path, finished)


def test_a_callback_ends_a_run_which_can_then_go_on(finished, tmp_path):
    seen = []

    def enough(step, metrics):
        seen.append((step, metrics["validation_accuracy"]))
        return metrics["train_loss"] < np.float32(100)

    for _ in range(2):  # The same call gives the same end.
        results = training.train_and_evaluate(tiny_config(), tmp_path, callbacks=[enough])
        assert seen.pop() == (6, results["validation_accuracy"]) and not seen
        assert results["step"] == training.load_run(tmp_path).step == 6
        assert logged_steps(tmp_path) == [3, 6] and "test_accuracy" in results
    training.train_and_evaluate(tiny_config(), tmp_path, callbacks=[lambda step, _: step])
    assert_same_run(tmp_path, finished)
