"""A folder never returns results that other code computed, and outlasts edits that change none."""

import json
import os
import pathlib
import shutil
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ROOT, snapshot, tiny_config

from ed_jax import InputError, training
from ed_jax.runs import behaviour
from ed_jax.training.own import Parts
from ed_jax.training.train import prepare

X = np.random.default_rng(0).normal(size=(120, 6)).astype(np.float32)
Y = (X[:, 0] > 0).astype(int)
QUICK = {"ed.weight": 0, "measure.num_paths": 0, "train.steps": 4}


def network(scale=0.1, bias=0.0, activation=nn.tanh):
    hidden = nn.Dense(8, kernel_init=nn.initializers.normal(scale))
    head = nn.Dense(2, kernel_init=nn.initializers.zeros, bias_init=nn.initializers.constant(bias))
    return nn.Sequential([hidden, activation, head])


def jitted_penalty(weights):
    weigh = jax.jit(lambda logits: (logits**2 * np.array([weights], np.float32)).mean())
    return {"mine": lambda context: 1e-7 * weigh(context.f(context.inputs))}


def penalty_from_step(start):
    return {"mine": lambda context: (context.step >= start) * context.outputs.std()}


def injected_adam(rate):
    return optax.inject_hyperparams(optax.adam)(learning_rate=rate)


def sgd_dropping_at(step):
    return optax.sgd(optax.piecewise_constant_schedule(0.1, {step: 0.1}))


def penalty_with_gradient_share(share):
    def penalty(context):
        size = context.outputs.std()
        return share * size + (1 - share) * jax.lax.stop_gradient(size)

    return {"mine": penalty}


def changed_parts(before, after, keys=None):
    """Names what differs between two runs with these parts. Only the second gets `keys`."""

    def numbers(parts, keys):
        config = tiny_config(QUICK | {"train.steps": 2000} | keys)
        arguments = {"model": network(), "data": (X, Y)} | parts
        return prepare(config, Parts(**arguments)).record.behaviour

    stored = json.loads(json.dumps({"version": behaviour.VERSION, "parts": numbers(before, {})}))
    return behaviour.changed_parts(stored, numbers(after, keys or {}), same_device=True)


@pytest.mark.thorough_except("initial", "injected")
@pytest.mark.parametrize(
    ("part", "before", "after", "name"),
    [
        pytest.param("model", network(), network(scale=0.101), "initial weights", id="initial"),
        pytest.param("model", network(), network(bias=0.01), "initial weights", id="bias"),
        pytest.param("model", network(), network(activation=nn.soft_sign), "model", id="zero head"),
        pytest.param(
            "optimizer", injected_adam(0.01), injected_adam(0.0101), "optimizer", id="injected"
        ),
        pytest.param(
            "optimizer", optax.adam(1), optax.adam(1, b1=0.95), "optimizer", id="momentum"
        ),
        pytest.param(
            "optimizer", sgd_dropping_at(1000), sgd_dropping_at(1500), "optimizer", id="schedule"
        ),
        pytest.param("penalties", jitted_penalty([1, 2]), jitted_penalty([1, 3]), "penalty mine"),
        pytest.param(
            "penalties", penalty_from_step(1100), penalty_from_step(1700), "penalty mine", id="late"
        ),
        pytest.param(
            "penalties",
            penalty_with_gradient_share(1.0),
            penalty_with_gradient_share(0.0),
            "gradient",
            id="detached",
        ),
    ],
)
def test_a_change_is_named(part, before, after, name):
    assert f"the {name}" in changed_parts({part: before}, {part: after})


@pytest.mark.thorough
def test_what_leaves_the_training_alone_is_no_change():
    before = {"penalties": jitted_penalty([1, 2]), "optimizer": injected_adam(0.01)}
    after = {"penalties": jitted_penalty([1, 2]), "optimizer": optax.adam(0.01)}
    after["model"] = network(activation=lambda x: 2 * nn.sigmoid(2 * x) - 1)  # That is tanh.
    keys = {"train.steps": 9000, "train.microbatches": 2, "eval.score": "loss", "log.every": 7}
    assert not changed_parts(before, after, keys)


def train(workdir, model):
    config = tiny_config(QUICK)
    return training.train_and_evaluate(config, workdir, model=model, data=(X, Y), progress=False)


def test_other_code_gets_a_new_default_folder_and_is_refused_by_a_named_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = train(None, network())
    (folder,) = (tmp_path / "runs").iterdir()
    second = train(None, network(scale=3.0))
    assert second["test_loss"] != first["test_loss"]
    assert (train(None, network()), train(None, network(scale=3.0))) == (first, second)
    assert sorted(os.listdir("runs")) == [folder.name, f"{folder.name}-2"]
    before = snapshot(folder)
    with pytest.raises(InputError, match=r"other code computed.*the initial weights"):
        train(folder, network(scale=3.0))
    assert snapshot(folder) == before


@pytest.mark.thorough
def test_a_factory_that_ignores_its_key_can_resume(tmp_path):
    from flax import nnx

    seeds = iter(range(99))

    def factory(outputs, key):
        return nnx.Linear(6, outputs, rngs=nnx.Rngs(next(seeds)))

    assert train(tmp_path, factory) == train(tmp_path, factory)


@pytest.mark.slow
def test_an_edit_of_the_method_is_a_change_and_a_comment_or_another_compiler_is_none(tmp_path):
    shutil.copytree(ROOT / "ed_jax", tmp_path / "ed_jax")
    shutil.copy(ROOT / "configs/digits_vit.py", tmp_path)
    program = (
        "from ed_jax import training\n"
        "keys = {'train.steps': 2, 'model.depth': 1, 'ed.weight': 1, 'measure.num_paths': 0}\n"
        "config = training.override(training.load_config('digits_vit.py'), keys)\n"
        "training.train_and_evaluate(config, 'run')"
    )

    def errors(**env):
        command = [sys.executable, "-c", program]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | env, capture_output=True)
        return done.stderr.decode() if done.returncode else ""

    assert not errors()
    source = pathlib.Path(tmp_path / "ed_jax/core/bases.py")
    source.write_text(source.read_text() + "# A comment.\n")
    assert not errors(XLA_FLAGS="--xla_cpu_max_isa=SSE4_2", JAX_NUM_CPU_DEVICES="2")
    source.write_text(source.read_text().replace("lambda k: k}", "lambda k: k**1.1}"))
    assert "differs in the training loss" in errors()


def test_a_sketch_sees_one_small_array_beside_a_large_one():
    large, small = jnp.ones((3000, 3000)), jnp.zeros(3)
    before, after = (behaviour.sketch([large, x]) for x in (small, small.at[0].set(0.01)))
    stored = {"version": behaviour.VERSION, "parts": {"weights": [before]}}
    assert behaviour.changed_parts(stored, {"weights": [after]}, same_device=True) == ["weights"]
