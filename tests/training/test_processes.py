"""Real processes: several hosts, signals, crashes and a full disk."""

import json
import os
import random
import resource
import signal
import time

import pytest
from helpers import (
    assert_same,
    assert_same_run,
    finish,
    flags,
    log_without_timings,
    logged_steps,
    start,
    start_hosts,
    tiny_flags,
    wait_for,
    write_photos,
)  # fmt: skip

from ed_jax import training

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("data", ["arrays", "photos"])
def test_two_processes_match_one(tmp_path, data):
    overrides = {"mixup.alpha": 1, "train.microbatches": 2, "augment.flip": True}
    if data == "photos":  # 13 of them are the test set.
        photos = write_photos(tmp_path / "photos", count=21)
        overrides |= {"data.path": photos, "data.image_size": 8, "augment.inception_crop": True}
    arguments = tiny_flags(overrides)
    outputs = [finish(host) for host in start_hosts(arguments, [tmp_path / "two"] * 2)]
    assert "Accuracy" in outputs[0] and "Accuracy" not in outputs[1]
    finish(start([*arguments, f"--workdir={tmp_path / 'one'}"]))

    def outcome(workdir):
        results = json.loads((workdir / "results.json").read_text())
        del results["ed_settings"], results["ed_pairs"]
        assert results["test_examples"] == (13 if data == "photos" else 900)
        return training.load_run(workdir).variables, log_without_timings(workdir), results

    assert_same(outcome(tmp_path / "two"), outcome(tmp_path / "one"), atol=1e-4)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_one_host_saves_on_both_and_they_resume(tmp_path, number):
    arguments = tiny_flags({"train.steps": 10**6, "checkpoint.every": 0, "eval.every": 0})
    saved = 0
    for _ in range(2):
        hosts = start_hosts(arguments, [tmp_path] * 2)
        wait_for(lambda saved=saved: max(logged_steps(tmp_path), default=0) > saved, *hosts)
        hosts[1].send_signal(number)
        outputs = [finish(hosts[0], 128 + signal.SIGTERM), finish(hosts[1], 128 + number)]
        assert not saved or f"Resuming from step {saved:,}" in outputs[0]
        saved = training.load_run(tmp_path).step
        assert all(f"Saved step {saved}." in output for output in outputs)
    assert logged_steps(tmp_path) == list(range(3, saved + 1, 3))


def test_hosts_that_see_different_folders_are_refused(tmp_path):
    for host in start_hosts(
        tiny_flags(), [tmp_path / "a", tmp_path / "b"], module="tests.impatient"
    ):
        assert "is not the folder that process 0 sees" in finish(host, status=2)


def test_hosts_with_caches_of_their_own_use_none(tmp_path):
    envs = [{"JAX_COMPILATION_CACHE_DIR": str(tmp_path / name)} for name in "ab"]
    arguments = tiny_flags({"ed.weight": 0, "measure.num_paths": 0})
    for host in start_hosts(arguments, [tmp_path / "run"] * 2, 1, envs):
        finish(host)
    assert not list(tmp_path.glob("[ab]/*"))


@pytest.mark.optimized
def test_the_whole_vit_s_is_killed_on_two_hosts_and_resumes(tmp_path):
    keys = {"data.name": "synthetic", "train.batch_size": 4, "train.steps": 5, "log.every": 1}
    keys |= {"checkpoint.every": 2, "eval.train_examples": 4, "measure.num_paths": 0}
    arguments = ["--config=imagenet_vits", *flags(keys | {"optimizer.warmup_steps": 0})]
    hosts = start_hosts(arguments, [tmp_path] * 2, devices=1)
    wait_for(lambda: (tmp_path / "checkpoints/2").exists(), *hosts, timeout=900)
    for host in hosts:
        os.killpg(host.pid, signal.SIGKILL)
    for host in hosts:
        finish(host, -signal.SIGKILL)
    assert not (tmp_path / "results.json").exists()

    outputs = [finish(host) for host in start_hosts(arguments, [tmp_path] * 2, devices=1)]
    assert "Resuming from step" in outputs[0] and logged_steps(tmp_path) == [1, 2, 3, 4, 5]
    assert json.loads((tmp_path / "results.json").read_text())["parameters"] == 22_122_472
    rows = log_without_timings(tmp_path)
    assert len({row["loss"] for row in rows}) == 5 and all(row["ed_penalty"] > 0 for row in rows)


def test_ctrl_c_reaches_the_workers_too_and_still_saves(tmp_path):
    photos = write_photos(tmp_path / "photos")
    overrides = {"data.path": photos, "data.image_size": 8, "data.workers": 2, "train.steps": 10**6}
    process = start(
        [*tiny_flags(overrides | {"checkpoint.every": 0}), f"--workdir={tmp_path / 'run'}"]
    )
    wait_for(lambda: logged_steps(tmp_path / "run"), process)
    os.killpg(process.pid, signal.SIGINT)
    output = finish(process, 130)
    assert f"Saved step {training.load_run(tmp_path / 'run').step}." in output


def test_killed_at_ten_random_moments_a_run_ends_bit_identical(tmp_path):
    arguments = tiny_flags({
        "train.steps": 600, "checkpoint.every": 10, "log.every": 7, "eval.every": 50,
        "model.dropout": 0.1, "augment.pad": 1, "mixup.alpha": 1,
    })  # fmt: skip
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    finish(start([*arguments, f"--workdir={whole}"]))

    def saving():
        return [name for name in os.listdir(killed / "checkpoints") if "tmp" in name]

    rng, during_saves = random.Random(0), 0
    for kill in range(10):
        process = start([*arguments, f"--workdir={killed}"])
        target = 50 * kill + rng.randrange(10, 40)
        wait_for(lambda target=target: max(logged_steps(killed), default=0) > target, process)
        if kill % 2:
            wait_for(saving, process, every=0.002)
        time.sleep(rng.uniform(0, 0.02 if kill % 2 else 0.2))
        os.killpg(process.pid, signal.SIGKILL)
        finish(process, -signal.SIGKILL)
        during_saves += bool(saving())
    finish(start([*arguments, f"--workdir={killed}"]))
    assert during_saves >= 2 and not saving()
    assert_same_run(killed, whole)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_failed_write_leaves_the_last_checkpoint(tmp_path):
    arguments = [*tiny_flags({"model.width": 2048, "checkpoint.keep": 1}), f"--workdir={tmp_path}"]
    finish(start(arguments))
    before = training.load_run(tmp_path).variables

    longer = [*arguments, "--config.train.steps=24"]
    process = start(longer, env={"JAX_ENABLE_COMPILATION_CACHE": "false"})
    # The disk is full for any file as large as a checkpoint's arrays.
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
    output = finish(process, status=1)
    assert output.splitlines()[-1].startswith("error: Cannot write a checkpoint")
    assert_same(training.load_run(tmp_path).variables, before)
    finish(start(longer))
    assert logged_steps(tmp_path) == list(range(3, 25, 3))
