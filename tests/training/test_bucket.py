"""Run folders and data in a bucket, through the real clients and a server on loopback."""

import itertools
import json
import os
import signal

import numpy as np
import pytest
from bucket import Bucket
from helpers import assert_same_run, finish, start, tiny_flags, wait_for, write_photos, write_tfds

pytestmark = pytest.mark.slow


@pytest.fixture
def bucket():
    with Bucket() as server:
        yield server
        server.shutdown()


def train(bucket, arguments, workdir):
    arguments = ["train", *arguments, f"--workdir={workdir}"]
    return start(arguments, module="tests.bucket", env=bucket.env)


def test_a_killed_run_resumes_in_a_bucket_and_ends_as_on_a_disk(bucket, tmp_path):
    arguments = tiny_flags({"train.steps": 60, "checkpoint.every": 10, "eval.every": 20})
    process = train(bucket, arguments, "gs://bucket/run")
    # The third checkpoint has been begun, and is not complete.
    wait_for(lambda: any("checkpoints/30/" in name for name in list(bucket.objects)), process)
    os.killpg(process.pid, signal.SIGKILL)
    finish(process, -signal.SIGKILL)
    assert "run/.lease" in bucket.objects

    assert "Resuming from step 20" in finish(train(bucket, arguments, "gs://bucket/run"))
    finish(start([*arguments, f"--workdir={tmp_path / 'disk'}"]))
    copy = bucket.download("run", tmp_path / "copy")
    assert_same_run(copy, tmp_path / "disk")
    assert sorted(os.listdir(copy / "checkpoints")) == ["50", "60"]
    assert set(os.listdir(copy)) == set(os.listdir(tmp_path / "disk")) - {".lock"}

    before = dict(bucket.generations)
    other = train(bucket, [*arguments, "--config.seed=1"], "gs://bucket/run")
    assert "differs in seed" in finish(other, status=2) and bucket.generations == before


def test_a_second_run_is_refused_while_the_first_holds_the_lease(bucket):
    arguments = tiny_flags({"train.steps": 10**7, "checkpoint.every": 500, "eval.every": 0})
    first = train(bucket, [*arguments, "--config.log.every=1000"], "gs://bucket/run")
    try:
        wait_for(lambda: any("checkpoints/500/" in name for name in list(bucket.objects)), first)
        assert "Another run is using" in finish(train(bucket, arguments, "gs://bucket/run"), 2)
    finally:
        first.terminate()
    assert "Saved step" in finish(first, 128 + signal.SIGTERM)
    assert "run/.lease" not in bucket.objects


@pytest.mark.parametrize("form", ["npz", "folders", "tfds"])
def test_data_in_a_bucket_is_the_same_data(bucket, tmp_path, form):
    data = tmp_path / "data"
    if form == "npz":
        data.mkdir()
        pixels = np.random.default_rng(0).integers(0, 256, (30, 6, 6, 3), np.uint8)
        np.savez(data / "train.npz", images=pixels, labels=np.arange(30) % 3)
    elif form == "folders":
        write_photos(data)
    else:
        data = write_tfds(data, "array_record")
    bucket.upload(data, "data")
    if form == "folders":  # The client itself tries again after the first, but not the second.
        bucket.faults = itertools.cycle([503, *[0] * 20, 403, *[0] * 20])
    arguments = tiny_flags({"data.image_size": 4, "train.batch_size": 4, "train.steps": 3})
    for path, name in ((data, "local"), ("gs://bucket/data", "remote")):
        finish(train(bucket, [*arguments, f"--config.data.path={path}"], tmp_path / name))
    assert_same_run(tmp_path / "local", tmp_path / "remote")
    assert json.loads((tmp_path / "remote/config.json").read_text())["dataset"]["num_classes"] == 3


@pytest.mark.parametrize(
    ("name", "status", "cause"), [("misspelt", 2, "does not exist"), ("private", 1, "credentials")]
)
def test_a_bucket_that_cannot_be_used_gets_one_line(bucket, name, status, cause):
    output = finish(train(bucket, tiny_flags(), f"gs://{name}/run"), status)
    assert cause in output.splitlines()[-1]
