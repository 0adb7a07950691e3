"""What a cluster does otherwise than a laptop: Slurm, NFS, small containers, slow data."""

import json
import os
import shutil
import subprocess
import sys
import time
import types

import jax
import joblib
import numpy as np
import pytest
from helpers import tiny_config, write_photos

from ed_jax import InputError, storage, training
from ed_jax.runs import hosts
from ed_jax.runs.folder import _NFS_SECONDS
from ed_jax.runs.log import read_metrics
from ed_jax.training import train
from ed_jax.training.run import default_workers

EIGHT_GPUS = "0,1,2,3,4,5,6,7"


@pytest.fixture
def srun(monkeypatch):
    """Gives a function that sets the environment of a Slurm task. Keywords name `SLURM_*`."""

    def enter(tasks="4(x2)", visible="", **variables):
        variables = {"step_num_tasks": 8, "step_tasks_per_node": tasks, "localid": 0} | variables
        for name, value in variables.items():
            monkeypatch.setenv(f"SLURM_{name.upper()}", str(value))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    return enter


@pytest.mark.parametrize(
    ("layout", "ids"),
    [
        ({"visible": "0,1,2,3", "localid": 2, "gpus_on_node": 4}, [2]),
        ({"visible": "0", "localid": 3, "gpus_per_task": 1}, [0]),
        ({"visible": "3", "localid": 3}, [0]),
        ({"visible": "2,3", "localid": 1, "gpus_per_task": "h100:2", "gpus_on_node": 8}, [0, 1]),
        ({"visible": "0,1,2,3", "localid": 3, "gpus_per_task": 1}, [3]),  # --gpu-bind=none
        ({"tasks": "1(x8)", "visible": EIGHT_GPUS}, list(range(8))),
        ({"tasks": "1(x8)", "gpus_on_node": 4}, list(range(4))),
        ({"tasks": "4,2(x2)", "nodeid": 2, "visible": EIGHT_GPUS, "localid": 1}, [4, 5, 6, 7]),
        ({}, None),
    ],
)
def test_each_slurm_layout_uses_all_of_its_gpus(srun, monkeypatch, layout, ids):
    srun(**layout)
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
    hosts.join_hosts()
    assert calls == [{"local_device_ids": ids}]


@pytest.mark.parametrize(("tasks", "visible"), [("3", EIGHT_GPUS), ("2", "0")])
def test_an_uneven_layout_gets_the_line_to_use(srun, tasks, visible):
    srun(tasks, visible, gpus_on_node=len(visible.split(",")))
    with pytest.raises(InputError, match="srun --ntasks-per-node=1 --gpus-per-node="):
        hosts.local_device_ids()


def test_workers_follow_the_cores_that_the_process_may_use(srun, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(joblib, "cpu_count", lambda: 112)
    monkeypatch.setattr(os, "cpu_count", lambda: 224)
    assert default_workers() == 64
    srun(cpus_on_node=112)
    assert default_workers() == 16
    srun(cpus_per_task=12)
    assert default_workers() == 10
    hosts.check_cores()
    monkeypatch.setattr(joblib, "cpu_count", lambda: 2)
    with pytest.raises(InputError, match="srun --cpus-per-task=12"):
        hosts.check_cores()


@pytest.mark.parametrize(("hidden_for", "shared"), [(60, True), (1000, False)])
def test_the_folder_check_outwaits_nfs(tmp_path, monkeypatch, hidden_for, shared):
    folder = storage.as_path(tmp_path)
    slept = []
    monkeypatch.setattr(hosts, "time", types.SimpleNamespace(sleep=slept.append))
    monkeypatch.setattr(type(folder), "exists", lambda self: sum(slept) >= hidden_for)
    assert hosts.is_shared(folder, _NFS_SECONDS) == shared
    assert not os.listdir(tmp_path)


def test_too_little_shared_memory_is_refused_before_the_folder_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=64 * 2**20))
    keys = {"data.name": "synthetic", "data.workers": 32}
    config = training.override(training.load_config("imagenet_vits"), keys)
    with pytest.raises(InputError, match=r"need 620 MiB in /dev/shm.*--shm-size=1g.*workers=3,"):
        training.train_and_evaluate(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.thorough
def test_a_starved_run_says_so_once(tmp_path, capsys):
    class Slow:
        pause = 0.0

        def __len__(self):
            return 64

        def __getitem__(self, index):
            time.sleep(self.pause)
            return np.full(3, index, np.float32), index % 2

    def slow_down(step, metrics):
        Slow.pause = 0.02

    keys = {"ed.weight": 0, "measure.num_paths": 0, "train.batch_size": 8, "train.steps": 36}
    keys["eval.batch_size"] = 4
    config = tiny_config(keys | {"eval.every": 12, "log.every": 12, "eval.train_examples": 2})
    held = np.zeros((2, 3), np.float32), np.arange(2)
    data = {"train": Slow(), "validation": held, "test": held}
    training.train_and_evaluate(config, tmp_path, data=data, callbacks=[slow_down], progress=False)
    assert all(0.3 < row["data_wait_fraction"] <= 1 for row in read_metrics(tmp_path)[1:])
    warnings = [line for line in capsys.readouterr().err.splitlines() if "for data" in line]
    assert len(warnings) == 1 and "data.workers" in warnings[0]


@pytest.mark.thorough
def test_every_module_imports_without_what_windows_lacks():
    code = """
import importlib, pkgutil, sys, ed_jax
import ed_jax.studies  # Other libraries have their own ways, by the platform's name.
for name in [name for name in sys.modules if name.startswith("ed_jax.")]:
    del sys.modules[name]
sys.modules["fcntl"] = sys.modules["resource"] = None
for module in pkgutil.walk_packages(ed_jax.__path__, "ed_jax."):
    importlib.import_module(module.name)
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300)


@pytest.mark.parametrize(
    ("name", "keys", "shape"),
    [
        ("imagenet_vits", {}, (224, 224, 3)),
        ("cifar10_resnet18", {}, (32, 32, 3)),
        ("grokking", {}, (2,)),
        ("tabular", {"task": "regression"}, (32,)),
        ("tabular", {"task": "multilabel"}, (32,)),
    ],
)
def test_synthetic_data_has_the_configs_shape(name, keys, shape):
    config = training.override(training.load_config(name), {"data.name": "synthetic", **keys})
    first, second = (train.prepare(config) for _ in range(2))
    assert first.problem.example.shape[1:] == shape and "random" in first.report.introduction
    assert first.task.num_outputs == config.data.num_classes or not config.data.num_classes
    assert first.record.fingerprint == second.record.fingerprint


@pytest.mark.thorough
def test_a_run_whose_record_lacks_the_recipes_keys_resumes_by_its_upgrade_step(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    keys = {"data.path": str(write_photos(tmp_path / "photos")), "data.image_size": 16}
    keys |= {"model.width": 8, "model.depth": 1, "model.num_heads": 1, "train.batch_size": 8}
    keys |= {"ed.weight": 0, "measure.num_paths": 0, "train.steps": 2, "eval.every": 1}
    today = training.override(training.load_config("imagenet_vits"), keys)
    steps = {"augment.crop_sampler": "uniform", "model.pre_logits": False, "data.stratify": False}
    upgraded = training.override(today, steps)
    training.train_and_evaluate(upgraded, callbacks=[lambda step, metrics: True])
    (path,) = tmp_path.glob("runs/*/config.json")
    record = json.loads(path.read_text())
    for section, key in (name.split(".") for name in steps):
        del record["config"][section][key]
    path.write_text(json.dumps(record))

    with pytest.raises(InputError, match=r"crop_sampler \('uniform' there.*pre_logits"):
        training.train_and_evaluate(today, path.parent)
    assert training.train_and_evaluate(upgraded)["step"] == 2
    assert "pre_logits" not in training.load_run(path.parent, 2).variables["params"]
