"""`ed-jax plan`."""

import importlib.util
import json
import math
import os
import re
import subprocess
import sys

import jax
import pytest
from helpers import finish, start, tiny_config

from ed_jax import InputError, training
from ed_jax.benchmarks import plan
from ed_jax.config.load import resolve
from ed_jax.training import sharding


@pytest.mark.thorough
def test_it_plans_for_the_devices_at_hand():
    found = plan.plan(tiny_config(), None, 2, print)
    weights = 4 * (65 * 16 + 17 * 10) / 2**20
    assert found["without_ed"]["collective_mib"] == pytest.approx(weights, rel=0.02)
    assert {each["kind"] for each in found["collectives"]} == {"all-reduce"}
    assert found["memory_gib"] * 2**10 > 3 * weights and found["ed_adds"]["flops"] > 0
    assert found["least_microbatches"] == 1 and "estimate" in plan.summary(found)


@pytest.mark.parametrize(("room", "least"), [(50, 1), (23, 2), (21.5, 4), (2.5, None)])
def test_the_least_microbatches_that_fit(room, least):
    def estimate(parts):
        temporaries = 40 / parts + (parts > 1)  # The sum of the gradients.
        return {"memory_gib": 1 + temporaries, "temporaries_gib": temporaries}

    splits = plan._splits(resolve(tiny_config({"train.batch_size": 64})), 2)
    assert plan._least(estimate, splits, room) == least


@pytest.mark.thorough_except("procgen")
@pytest.mark.parametrize("name", ["clip_imagenet", "glue_bert", "procgen_ppo"])
def test_the_papers_configs_need_no_weights_data_or_games(name, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    config = resolve(training.override(training.load_config(name), {"ed.weight": 0}))
    assert plan.lower(config, sharding.data_mesh(jax.devices()[:1])).flops > 1e12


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
    found = json.loads(out.read_text())
    assert found["fits"] and found["ed_adds"]["flops"] < 1.01 * found["without_ed"]["flops"]
    assert found["temporaries_gib"] < 1.2 * found["without_ed"]["temporaries_gib"]  # In turn.
    assert not re.search("solver|eigh", " ".join(found["library_calls"]))
    # Only sums move: each of the two passes' gradients, and a few metrics.
    assert {each["kind"] for each in found["collectives"]} == {"all-reduce"}
    shapes = [shape for each in found["collectives"] for shape in each["shapes"]]
    sizes = [math.prod(map(int, re.findall(r"\d+", x.partition("[")[2]))) for x in shapes]
    assert 0 <= sum(sizes) - 2 * 22_122_472 < 100


WITH_CUDNN = """
import json
from jax._src.cudnn import fused_attention_stablehlo
from ed_jax import training
from ed_jax.benchmarks import plan
from ed_jax.config.load import resolve

fused_attention_stablehlo.check_cudnn_version = lambda: 91_000  # The library is not installed.
config = resolve(training.override(training.load_config("imagenet_vits"), {"model.depth": 1}))
mesh = training.sharding.data_mesh(plan.absent_devices(plan.GPUS["h100"], 8))
program = plan.lower(config, mesh).lowered.compile(plan.COMPILER_OPTIONS)
print(json.dumps(plan.describe(program)))
"""


@pytest.mark.slow
@pytest.mark.optimized
def test_on_h100s_both_passes_take_cudnn_and_keep_their_rows_in_place():
    if not importlib.util.find_spec("jax_cuda13_plugin"):
        pytest.skip("needs the plan extra")
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    found = json.loads(subprocess.check_output([sys.executable, "-c", WITH_CUDNN], env=env))
    calls = found["library_calls"]
    assert calls["__cudnn$fmhaSoftmax"] == calls["__cudnn$fmhaSoftmaxBackward"] == 2
    assert {each["kind"] for each in found["collectives"]} == {"all-reduce"}
