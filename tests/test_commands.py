"""The commands' help and errors, and the demo."""

import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, TINY, finish, flags, start, tiny_flags
from PIL import Image

from ed_jax.config.load import builtin_configs
from ed_jax.runs import hosts
from experiments import cli, command, configs

PRINT_IMPORTED_MODULES = """
import sys
from experiments import cli

try:
    cli.main()
finally:
    print(*sys.modules, file=sys.stderr)
"""


@pytest.mark.parametrize(
    "arguments", ["--help", "--version", "configs", *(f"{name} --help" for name in cli.COMMANDS)]
)
def test_help_and_the_list_of_configs_import_no_heavy_library(arguments):
    process = subprocess.run(
        [sys.executable, "-c", PRINT_IMPORTED_MODULES, *arguments.split()],
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=True,
    )
    imported = set(process.stderr.split())
    assert process.stdout and "experiments.cli" in imported
    assert not imported & {"jax", "flax", "numpy"}


def test_the_listed_configs_are_those_that_the_library_loads():
    assert builtin_configs() == configs.SHIPPED_CONFIGS


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    """Runs a command that must exit with 2 and write nothing. Returns its error lines."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(command, "set_up_process", lambda **options: None)
    x, y = np.zeros((30, 8, 8), np.float32), np.arange(30) % 10
    np.savez("nan.npz", x=x + np.nan, y=y)
    np.savez("labels.npz", x=x, y=y + 1)
    (tmp_path / "broken.npz").write_bytes(b"PK\x03\x04 cut short")

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            command.run(cli.dispatch, arguments)
        assert stop.value.code == 2 and not (tmp_path / "runs").exists()
        return capsys.readouterr().err.splitlines()

    return run


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"ed.wieght": 1}, "Unknown config key ed.wieght. Did you mean ed.weight?"),
        ({"ed": 1}, "Unknown config key ed."),
        ({"ed.weight": "high"}, "ed.weight takes a number"),
        ({"ed.weight": -1}, "ed.weight must be"),
        ({"ed.weight": "1e999"}, "ed.weight must be"),
        ({"ed.degree": 4}, "ed.num_nodes=4 cannot determine"),
        ({"measure.basis": "sine"}, "measure.basis is 'sine'"),
        ({"ed.output": "raw"}, "ed.anchored=false"),
        ({"ed.num_paths": 3}, "ed.num_paths=3 must be a multiple of 4"),
        ({"train.steps": 0}, "train.steps must be"),
        ({"train.steps": 1.5}, "train.steps takes a whole number"),
        ({"train.batch_size": 1}, "at least 2"),
        ({"train.microbatches": 5}, "multiple of 40"),
        ({"model.patch_size": 3}, "does not divide images of 8×8"),
        ({"model.num_heads": 5}, "multiple of model.num_heads"),
        ({"model.name": "lstm"}, "mlp, cnn, vit"),
        ({"seed": 2**40}, "seed can be at most"),
        ({"init_from": "nowhere"}, "not a run folder"),
        ({"data.path": "missing.npz"}, "missing.npz does not exist"),
        ({"data.path": "s3://x/y"}, "gs://"),
        ({"data.path": "broken.npz"}, "broken.npz is not a readable"),
        ({"data.path": "nan.npz"}, "holds NaN"),
        (
            {"data.path": "labels.npz", "data.num_classes": 10},
            "label 10 of example 9 is out of range",
        ),
    ],
)
def test_bad_settings_and_data_get_one_line(refusal, overrides, cause):
    (line,) = refusal("train", "--config=digits_vit", *flags(overrides))
    assert line.startswith("error: ") and cause in line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("fit", "Unknown command fit"),
        ("train", "--config"),
        ("train --config=digits", "digits_vit"),
        ("train --config=image_folder", "--config.data.path"),
        ("train --config=cifar10_vit_small", "ed-jax prepare --name=cifar10"),
        ("train --config=digits_vit --num_processes=2", "Give all of"),
        ("train --config=configs/studies/tuning_digits.py", "no config"),
        ("sweep --config=tuning_digits --shard=2/2", "--shard"),
        ("sweep --config=tuning_digits --config.ed.weight=1", "sets ed.weight in every run"),
        ("sweep --config=tuning_digits --config.seeds=1,1", "distinct"),
    ],
)
def test_bad_flags_get_one_line(refusal, arguments, cause):
    (line,) = refusal(*arguments.split())
    assert cause in line


def test_without_imagenet_the_bare_command_says_how_to_get_it(refusal):
    lines = refusal("train", "--config=configs/imagenet_vits.py")
    assert len(lines) <= 5 and "ILSVRC2012_img_train.tar" in lines[1] and "prepare" in lines[2]


@pytest.mark.thorough
def test_divergence_ends_a_real_process_with_one_line(tmp_path):
    overrides = {"optimizer.learning_rate": 1e30, "ed.weight": 0}
    output = finish(start([*tiny_flags(overrides), f"--workdir={tmp_path}"]), status=1)
    assert output.splitlines()[-1].startswith("error: Training diverged at step")


@pytest.mark.thorough
def test_demo(tmp_path):
    output = finish(start([*flags(TINY), f"--workdir={tmp_path}"], module="experiments.demo"))
    without, with_ed = output.splitlines()[-4:-2]
    assert without.startswith("without ED") and with_ed.startswith("with ED") and "%" in with_ed
    assert without.split()[2:] != with_ed.split()[2:]
    assert Image.open(tmp_path / "demo.png").width > 1000


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, False),
        ({"SLURM_JOB_ID": "1", "SLURM_NTASKS": "4"}, False),  # A batch script, outside srun.
        ({"SLURM_STEP_NUM_TASKS": "1"}, False),
        ({"SLURM_STEP_NUM_TASKS": "8"}, True),
        ({"TPU_ML_PLATFORM": "JAX"}, True),
        ({"TPU_ML_PLATFORM": "JAX", "JAX_PLATFORMS": "cpu"}, False),
        ({"TPU_ML_PLATFORM": "JAX", "TPU_SKIP_MDS_QUERY": "1"}, False),
        (
            {"TPU_ML_PLATFORM": "JAX", "TPU_SKIP_MDS_QUERY": "1", "TPU_WORKER_HOSTNAMES": "a,b"},
            True,
        ),
    ],
)
def test_cluster_detection(monkeypatch, environment, expected):
    calls = []
    monkeypatch.setattr(hosts.os, "environ", environment)
    monkeypatch.setattr(hosts.jax.distributed, "initialize", lambda **_: calls.append(1))
    hosts.join_hosts(detect=False)
    hosts.join_hosts()
    assert len(calls) == expected
