"""Forms of the penalty in the trainer: its size, its parts, its pairs, and hidden layers."""

import functools
import json

import flax.linen as nn
import jax
import my_parts
import numpy as np
import optax
import pytest
from helpers import build_plan, tiny_config

import ed_jax
from ed_jax import training
from ed_jax.training import sharding
from ed_jax.training.own import Parts
from ed_jax.training.step import build_hyperparameters, init_state, train_step
from ed_jax.training.train import prepare
from experiments import cli

RNG = np.random.default_rng(0)
BATCH = {
    "inputs": RNG.integers(0, 256, (16, 8, 8, 3), np.uint8),
    "labels": RNG.integers(0, 5, 16, np.int32),
}
PLAIN = {
    "ed.weight": 2, "ed.ramp_fraction": 0, "optimizer.name": "sgd", "optimizer.learning_rate": 0.1,
    "optimizer.clip_norm": 0, "optimizer.warmup_steps": 0, "optimizer.schedule": "constant",
    "train.steps": 20, "train.batch_size": 16, "model.depth": 2,
}  # fmt: skip


def start(overrides, devices=1):
    """Returns a plan, a state whose head is not zero, and the hyperparameters."""
    config = tiny_config(PLAIN | overrides)
    plan = build_plan(config, 5, sharding.data_mesh(jax.devices()[:devices]))
    state = init_state(plan, jax.random.key(0), BATCH["inputs"][:1])
    head = state.variables["params"]["head"]
    head["kernel"] += np.random.default_rng(1).normal(size=head["kernel"].shape).astype("f")
    return plan, state, build_hyperparameters(config)


def one_step(overrides, devices=1):
    plan, state, hyperparameters = start(overrides, devices)
    batch = jax.device_put(BATCH, sharding.by_row(plan.mesh))
    state, metrics = train_step(plan, state, batch, hyperparameters, jax.random.key(1))
    return jax.device_get((state.variables, metrics))


@pytest.mark.parametrize(
    ("overrides", "paths"),
    [
        ({}, 8),
        ({"train.batch_size": 7}, 3),
        ({"ed.path_fraction": 0.125}, 2),
        ({"ed.path_fraction": 0.01}, 1),
        ({"ed.path_fraction": 0.29, "train.batch_size": 100}, 29),
        ({"ed.path_fraction": 0.125, "ed.num_paths": 5}, 5),
    ],
)
def test_paths_are_a_share_of_the_batch(overrides, paths):
    config = tiny_config(PLAIN | overrides)
    plan = build_plan(config, 5, sharding.data_mesh())
    size = config.train.batch_size
    inputs, labels = np.zeros((size, 8, 8, 3), np.uint8), np.zeros(size, np.int32)
    drawn, _ = jax.eval_shape(
        dict(plan.penalties)["ed_penalty"].draw, inputs, labels, jax.random.key(0)
    )
    assert len(drawn.alphas) == paths


@pytest.mark.thorough
@pytest.mark.parametrize(("devices", "microbatches"), [(1, 1), (4, 2)])
def test_a_task_stride_thins_the_task_and_leaves_the_paths(devices, microbatches):
    keys = {"ed.task_stride": 2, "train.microbatches": microbatches}
    metrics = one_step(keys, devices)[1]
    plan, state, _ = start({})
    task = plan.task
    logits = task.predict(state.variables, task.prepare(BATCH["inputs"], jax.random.key(0)))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, BATCH["labels"])
    assert metrics["task_loss"] == pytest.approx(losses[::2].mean().item(), rel=1e-4)
    assert metrics["task_loss"] != pytest.approx(losses.mean().item(), rel=1e-3)
    assert metrics["ed_penalty"] == pytest.approx(one_step({})[1]["ed_penalty"], rel=1e-4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"ed.path_fraction": 0.0}, "above 0"),
        ({"ed.path_fraction": 0.125}, "multiple of 4"),
        ({"ed.weights": "square"}, "ed.weights is 'square'; give package.module:function"),
        ({"measure.pairs": "far"}, "measure.pairs is 'far'"),
        ({"ed.path": "my_parts:absent"}, "importing my_parts:absent"),
        ({"ed.pairs": "my_parts:squares"}, "ed_penalty failed"),
        ({"ed.pairs": "within_class", "task": "regression"}, "one class for each"),
        ({"ed.task_stride": 0}, "ed.task_stride"),
        ({"ed.task_stride": 3}, "multiple of 12"),
    ],
)
def test_impossible_forms_are_refused(overrides, message):
    with pytest.raises(ed_jax.InputError, match=message):
        prepare(tiny_config(PLAIN | overrides))


def model_and_points(keys):
    plan, state, _ = start(keys)
    return functools.partial(plan.task.predict, state.variables), plan.task.prepare(BATCH["inputs"])


def test_named_parts_and_pairs_give_the_librarys_penalty():
    keys = {f"ed.{part}": f"my_parts:{name}" for part, name in my_parts.NAMES.items()}
    f, x = model_and_points(keys)
    parts = {part: getattr(my_parts, name) for part, name in my_parts.NAMES.items()}
    pairs = parts.pop("pairs")(x, None, None, 8)
    config = ed_jax.EDConfig(**parts)

    def penalty(key):
        return ed_jax.ed_penalty(f, x, key, targets=BATCH["labels"], pairs=pairs, config=config)

    expected = jax.jit(penalty)(jax.random.key(0))
    assert one_step(keys, devices=4)[1]["ed_penalty"] == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.parametrize(("rule", "same"), [("within_class", True), ("across_classes", False)])
def test_a_rule_pairs_by_class_and_a_batch_without_such_a_pair_adds_nothing(rule, same):
    plan, state, numbers = start({"ed.pairs": rule})
    paths, _ = jax.jit(dict(plan.penalties)["ed_penalty"].draw)(*BATCH.values(), jax.random.key(0))
    assert ((paths.y1 == paths.y2) == same).all()
    labels = np.arange(16, dtype="i4") if same else np.zeros(16, "i4")
    batch = {"inputs": BATCH["inputs"][:4], "labels": labels[:4]}
    _, metrics = train_step(plan, state, batch, numbers, jax.random.key(0))
    assert metrics["ed_penalty"] == 0 and np.isfinite(metrics["grad_norm"])


@pytest.mark.thorough
def test_a_runs_named_parts_are_measured_and_never_imported_from_its_folder(tmp_path, capsys):
    keys = {"measure.weights": "my_parts:squares", "measure.pairs": "nearest"}
    config = tiny_config(keys | {"ed.weights": "my_parts:squares", "ed.anchors": "outputs"})
    results = training.train_and_evaluate(config, tmp_path / "run", progress=False)
    assert (results["ed_settings"]["weights"], results["ed_pairs"]) == tuple(keys.values())

    def measured(*flags):
        cli.dispatch(["measure", f"--workdir={tmp_path}/run", f"--out={tmp_path}/out", *flags])
        return json.loads((tmp_path / "out/measurements.json").read_text())[0]["ed"]

    assert measured("--config.measure.weights=my_parts:squares") == pytest.approx(
        results["ed"], 1e-4
    )
    assert measured("--config.measure.weights=linear") < results["ed"]
    assert measured("--config.measure.weights=linear", "--config.measure.pairs=random") > 0
    record = tmp_path / "run/config.json"
    record.write_text(record.read_text().replace("my_parts:", "no_such_module:"))
    with pytest.raises(ed_jax.InputError, match="imports no code"):
        measured()
    assert measured("--config.measure.weights=linear") > 0


class Halves(nn.Module):
    def setup(self):
        self.first, self.drop, self.head = nn.Dense(6), nn.Dropout(0.5), nn.Dense(5)

    def embed(self, x, train=False):
        return self.drop(nn.tanh(self.first(x.reshape(len(x), -1))), deterministic=not train)

    def classify(self, h):
        return self.head(h**3)

    def __call__(self, x, train=False):
        return self.classify(self.embed(x, train))


@pytest.mark.thorough
def test_embed_and_classify_put_the_paths_in_a_hidden_layer(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(16, 7)).astype("f4"), np.arange(16) % 5
    keys = PLAIN | {"ed.nodes": "uniform", "ed.pairs": "my_parts:mirrored", "train.steps": 1}
    user_parts = {"model": Halves(), "data": dict.fromkeys(("train", "validation", "test"), (x, y))}
    run = prepare(
        tiny_config(keys), Parts(**user_parts), mesh=sharding.data_mesh(jax.devices()[:1])
    )
    variables = jax.device_get(run.first_state().variables)
    below = functools.partial(Halves().apply, method="embed")
    above = functools.partial(Halves().apply, method="classify")
    key = jax.random.key(0)
    expected = ed_jax.ed_penalty(
        functools.partial(above, variables),
        below(variables, x),
        key,
        targets=y,
        pairs=my_parts.mirrored(x, y, None, 8),
        config=ed_jax.EDConfig(nodes="uniform"),
    )
    _, metrics = train_step(
        run.plan, run.first_state(), {"inputs": x, "labels": y}, run.numbers, key
    )
    assert metrics["ed_penalty"] == pytest.approx(float(expected), rel=1e-4)
    quiet = optax.softmax_cross_entropy_with_integer_labels(Halves().apply(variables, x), y).mean()
    assert abs(metrics["task_loss"] - quiet) > 1e-3  # The task's pass has dropout in both halves.

    results = training.train_and_evaluate(tiny_config(keys), tmp_path, progress=False, **user_parts)
    trained = training.load_run(tmp_path, model=Halves()).variables
    config = ed_jax.EDConfig(num_paths=4, num_nodes=8)
    hidden = ed_jax.estimate_ed(above, trained, x, key, embed=below, config=config)
    assert results["ed"] == pytest.approx(float(hidden), rel=1e-4)
