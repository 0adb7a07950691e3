"""`ed-jax plan` estimates a step's memory and collectives, without the devices or the data."""

import importlib.util
import json
import math
import os
import re
import subprocess
import sys

import jax
import pytest
from helpers import ROOT, finish, start, tiny_config

from ed_jax import InputError, training
from ed_jax.config.load import resolve
from ed_jax.training import sharding
from experiments.benchmarks import lowering, plan


@pytest.mark.thorough
def test_it_plans_for_the_devices_at_hand():
    figures = plan.plan(tiny_config(), None, 2, print)
    weights = 4 * (65 * 16 + 17 * 10) / 2**20  # The MiB of two dense layers, with their biases.
    assert figures["without_ed"]["collective_mib"] == pytest.approx(weights, rel=0.02)
    assert {each["kind"] for each in figures["collectives"]} == {"all-reduce"}
    assert figures["memory_gib"] * 2**10 > 3 * weights and figures["ed_adds"]["flops"] > 0
    assert figures["least_microbatches"] == 1 and "estimate" in plan.summary(figures)


@pytest.mark.parametrize(("room", "least"), [(50, 1), (23, 2), (21.5, 4), (2.5, None)])
def test_the_least_microbatches_that_fit(room, least):
    def estimate(parts):
        summed_gradients = 1 if parts > 1 else 0
        temporaries = 40 / parts + summed_gradients
        return {"memory_gib": 1 + temporaries, "temporaries_gib": temporaries}

    splits = plan._possible_microbatches(resolve(tiny_config({"train.batch_size": 64})), 2)
    assert plan._least_microbatches(estimate, splits, room) == least


@pytest.mark.thorough_except("procgen")
@pytest.mark.parametrize("name", ["clip_imagenet", "glue_bert", "procgen_ppo"])
def test_the_papers_configs_need_no_weights_data_or_games(name, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    config = resolve(training.override(training.load_config(name), {"ed.weight": 0}))
    assert lowering.lower(config, sharding.data_mesh(jax.devices()[:1])).flops > 1e12


@pytest.mark.parametrize(
    ("target", "count", "message"),
    [("h100", 8, r'pip install "ed-jax\[plan\]"'), ("v100", 8, "h100"), ("h100", 7, "multiple of"),
     ("a100", 0, "from 1 to"), (None, 99, "give --target")],
)  # fmt: skip
def test_what_cannot_be_planned_gets_one_line(target, count, message, monkeypatch):
    config = training.load_config("imagenet_vits")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=message):
        plan.plan(config, target, count, print)


@pytest.mark.slow
@pytest.mark.optimized
def test_the_imagenet_step_compiles_for_eight_h100s(tmp_path):
    if not importlib.util.find_spec("jax_cuda13_plugin"):
        pytest.skip("needs the plan extra")
    out = tmp_path / "plan.json"
    arguments = ["--config=imagenet_vits", "--target=h100", "--devices=8", f"--out={out}"]
    finish(start(arguments, module="experiments.plan", env={"JAX_PLATFORMS": ""}))
    figures = json.loads(out.read_text())
    assert figures["fits"] and figures["ed_adds"]["flops"] < 1.01 * figures["without_ed"]["flops"]
    # The two passes run in turn, and so share their memory.
    assert figures["temporaries_gib"] < 1.2 * figures["without_ed"]["temporaries_gib"]
    assert not re.search("solver|eigh", " ".join(figures["library_calls"]))
    # Only sums move: each of the two passes' gradients, and a few metrics.
    assert {each["kind"] for each in figures["collectives"]} == {"all-reduce"}
    shapes = [shape for each in figures["collectives"] for shape in each["shapes"]]
    sizes = [math.prod(map(int, re.findall(r"\d+", x.partition("[")[2]))) for x in shapes]
    assert 0 <= sum(sizes) - 2 * 22_122_472 < 100


WITH_CUDNN = """
import json
from jax._src.cudnn import fused_attention_stablehlo
from ed_jax import training
from ed_jax.config.load import resolve
from experiments.benchmarks import gpus, lowering, plan

fused_attention_stablehlo.check_cudnn_version = lambda: 91_000  # The library is not installed.
config = resolve(training.override(training.load_config("imagenet_vits"), {"model.depth": 1}))
mesh = training.sharding.data_mesh(gpus.absent_devices(gpus.GPUS["h100"], 8))
program = lowering.lower(config, mesh).lowered.compile(gpus.COMPILER_OPTIONS)
print(json.dumps(plan.describe(program)))
"""


@pytest.mark.slow
@pytest.mark.optimized
def test_on_h100s_both_passes_take_cudnn_and_keep_their_rows_in_place():
    if not importlib.util.find_spec("jax_cuda13_plugin"):
        pytest.skip("needs the plan extra")
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    output = subprocess.check_output([sys.executable, "-c", WITH_CUDNN], env=env, cwd=ROOT)
    figures = json.loads(output)
    calls = figures["library_calls"]
    assert calls["__cudnn$fmhaSoftmax"] == calls["__cudnn$fmhaSoftmaxBackward"] == 2
    assert {each["kind"] for each in figures["collectives"]} == {"all-reduce"}
