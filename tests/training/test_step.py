"""The training step: methods, devices, microbatches, BatchNorm and the optimiser."""

import dataclasses
import functools
import math
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_same, build_plan, tiny_config

import ed_jax
from ed_jax import training
from ed_jax.config.load import fields_of
from ed_jax.tasks import Classification
from ed_jax.training import scanned, sharding
from ed_jax.training.optimizer import OptimizerPlan
from ed_jax.training.step import build_hyperparameters, init_state, train_step

RNG = np.random.default_rng(0)
BATCH = {
    "inputs": RNG.integers(0, 256, (32, 8, 8, 3), np.uint8),
    "labels": RNG.integers(0, 5, 32, np.int32),
}
# SGD's update is the gradient itself, where Adam's would hide an error of scale.
PLAIN = {
    "ed.weight": 0, "ed.ramp_fraction": 0, "optimizer.name": "sgd", "optimizer.learning_rate": 0.1,
    "optimizer.clip_norm": 0, "optimizer.warmup_steps": 0, "augment.flip": True,
}  # fmt: skip
METHODS = {
    "ED": {"ed.weight": 2},
    "few unanchored paths": {"ed.weight": 2, "ed.anchored": False, "ed.num_paths": 8},
    "SAM": {"sam.rho": 0.1},
    "mixup": {"mixup.alpha": 1, "train.label_smoothing": 0.1},
    "CutMix": {"mixup.alpha": 10, "mixup.kind": "cutmix"},
    "RegMixup": {"mixup.alpha": 10, "mixup.kind": "regmixup"},
    "Jacobian": {"jacobian.weight": 0.1},
    "all": {
        "ed.weight": 2, "sam.rho": 0.5, "sam.adaptive": True, "mixup.alpha": 1,
        "jacobian.weight": 0.1,
    },
}  # fmt: skip
RESNET = {"model.name": "resnet", "model.stages": (1,), "model.width": 4}


def step_arguments(overrides, devices=1):
    """Returns the arguments of `train_step`: plan, state, batch, hyperparameters and key."""
    config = tiny_config(PLAIN | overrides)
    plan = build_plan(config, 5, sharding.data_mesh(jax.devices()[:devices]))
    state = init_state(plan, jax.random.key(0), BATCH["inputs"][:1])
    batch = jax.device_put(BATCH, sharding.by_row(plan.mesh))
    return plan, state, batch, build_hyperparameters(config), jax.random.key(1)


def one_step(overrides, devices=1):
    state, metrics = train_step(*step_arguments(overrides, devices))
    return jax.device_get((state.variables, metrics))


@pytest.mark.thorough_except("RegMixup", "SAM")
@pytest.mark.parametrize(
    "method",
    [pytest.param(name, marks=pytest.mark.slow if name == "all" else ()) for name in METHODS],
)
def test_devices_and_microbatches_do_not_change_the_update(method):
    expected = one_step(METHODS[method])
    assert_same(one_step(METHODS[method], devices=4), expected, atol=2e-5)
    if method in ("ED", "all"):
        assert_same(one_step(METHODS[method] | {"train.microbatches": 4}, 4), expected, atol=2e-5)
    plain = one_step({})[0]
    assert optax.tree.norm(optax.tree.sub(expected[0], plain)) > 1e-3


@pytest.mark.thorough_except("extra1")
@pytest.mark.parametrize(
    "extra", [METHODS["all"] | {"train.microbatches": 2}, METHODS["few unanchored paths"]]
)
def test_no_images_move_between_devices(extra):
    text = train_step.lower(*step_arguments(extra, devices=4)).compile().as_text()
    moved = re.findall(r"= (.*?) (?:all-gather|all-to-all|collective-permute)(?:-start)?\(", text)
    shapes = [shape for result in moved for shape in re.findall(r"\[([\d,]+)\]", result)]
    # Only the paths' 4×4 Gram matrices may, which is at most 16 × 16 numbers.
    assert all(math.prod(map(int, shape.split(","))) <= 256 for shape in shapes), shapes
    assert "all-reduce" in text and not re.search(r"\[\d+,8,8,3\]\S* all-reduce", text)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "overrides",
    [METHODS["all"] | {"train.microbatches": 2, "model.dropout": 0.1}, RESNET | METHODS["ED"]],
)
def test_differentiating_in_turn_gives_the_same_update(overrides):
    plan, *rest = step_arguments(overrides)
    plan = dataclasses.replace(plan, in_turn=True)
    has_barrier = "optimization_barrier" in train_step.lower(plan, *rest).as_text()
    assert has_barrier == ("model.stages" not in overrides)  # Paths use the batch's statistics.
    if has_barrier:
        state, metrics = train_step(plan, *rest)
        assert_same((state.variables, metrics), one_step(overrides), atol=2e-5)


@pytest.mark.thorough
def test_own_anchors_give_unanchored_ed_on_any_devices_and_microbatches():
    keys = {
        "ed.weight": 2,
        "ed.anchors": "outputs",
        "augment.flip": False,
        "optimizer.weight_decay": 0,
        "train.batch_size": 32,
    }
    plan, state, *rest = step_arguments(keys)
    task = plan.task
    ((_, penalty),) = plan.penalties
    # This is the key with which the first step draws its paths.
    draw_key = jax.random.split(jax.random.fold_in(rest[-1], 0), 3)[0]
    alphas = penalty.draw(None, None, draw_key)
    x = task.prepare(BATCH["inputs"])

    def loss(params):
        f = functools.partial(task.predict, {**state.variables, "params": params})
        ed = ed_jax.paths_ed(f, ed_jax.Paths(alphas, x[::2], x[1::2])).mean()
        cross_entropy = optax.softmax_cross_entropy_with_integer_labels(f(x), BATCH["labels"])
        return cross_entropy.mean() + 2 * ed

    value, grads = jax.jit(jax.value_and_grad(loss))(state.variables["params"])
    variables, metrics = one_step(keys | {"train.microbatches": 2}, devices=4)
    assert metrics["loss"] == pytest.approx(float(value), rel=1e-5)
    # Nesterov's first step is the rate times 1 + momentum.
    expected = optax.tree.add_scale(state.variables["params"], -0.1 * 1.9, grads)
    assert_same(variables["params"], expected, atol=2e-5)


def test_regmixup_takes_the_plain_step_and_mixups_at_once():
    keys = {"optimizer.weight_decay": 0, "mixup.alpha": 10}
    start = jax.device_get(step_arguments(keys)[1].variables)
    plain, plain_metrics = one_step(keys | {"mixup.alpha": 0})
    mixed, mixed_metrics = one_step(keys)
    both, metrics = one_step(keys | {"mixup.kind": "regmixup"})
    assert metrics["loss"] == pytest.approx(plain_metrics["loss"] + mixed_metrics["loss"], rel=1e-5)
    assert_same(both, jax.tree.map(lambda a, b, c: a + b - c, plain, mixed, start), atol=1e-6)


def test_cutmix_is_refused_on_a_table_before_anything_is_written(tmp_path):
    config = tiny_config({"mixup.alpha": 1.0, "mixup.kind": "cutmix"})
    data = RNG.normal(size=(200, 3)), np.arange(200) % 2
    with pytest.raises(ed_jax.InputError, match="CutMix needs images"):
        training.train_and_evaluate(config, tmp_path / "run", data=data)
    assert not (tmp_path / "run").exists()


def test_the_state_is_donated():
    plan, state, *rest = step_arguments({})
    train_step(plan, state, *rest)
    assert all(x.is_deleted() for x in jax.tree.leaves(state.variables))


@pytest.mark.parametrize(
    ("overrides", "extra"),
    [
        ({}, []),
        ({"ed.weight": 1}, [16 * 2]),
        ({"ed.weight": 1, "ed.anchors": "outputs", "train.batch_size": 32}, [16 * 2]),
        ({"ed.weight": 1, "ed.num_paths": 5, "ed.num_nodes": 9}, [5 * 7]),
    ],
)
def test_extra_points_seen_by_the_model(overrides, extra):
    class Counting(Classification):
        """Marks each pass of the model with an `asinh`, whose shape the program then shows."""

        def predict(self, variables, points):
            return super().predict(variables, jnp.arcsinh(points))

        def predict_training(self, variables, points, key):
            return super().predict_training(variables, jnp.arcsinh(points), key)

    plan, *rest = step_arguments(overrides)
    task = Counting(None, 0)
    vars(task).update(vars(plan.task))
    program = train_step.trace(dataclasses.replace(plan, task=task), *rest).jaxpr
    assert list(map(int, re.findall(r"\[(\d+)\S* = asinh ", str(program)))) == [32, *extra]


@pytest.mark.thorough
def test_at_strength_zero_every_method_is_the_baseline():
    assert step_arguments({"sam.adaptive": True, "ed.num_nodes": 9})[0] == step_arguments({})[0]
    plan, state, batch, _, key = step_arguments(METHODS["all"])
    state, _ = train_step(plan, state, batch, step_arguments({})[3], key)
    assert_same(state.variables, one_step({})[0], atol=1e-7)


@pytest.mark.slow
def test_extra_passes_leave_batch_norm_statistics_alone():
    plain = one_step(RESNET)[0]
    everything = RESNET | METHODS["all"] | {"mixup.alpha": 0}
    assert_same(one_step(everything, 4)[0]["batch_stats"], plain["batch_stats"], atol=1e-6)
    plan, state, *rest = step_arguments(RESNET | {"augment.flip": False})
    task = plan.task
    _, flax_state = task.model.apply(
        state.variables, task.prepare(BATCH["inputs"]), train=True, mutable="batch_stats"
    )
    ours = train_step(plan, state, *rest)[0].variables["batch_stats"]
    assert_same(ours, flax_state["batch_stats"], atol=1e-6)


def test_paths_see_no_dropout_mixing_or_smoothing():
    clean = one_step(METHODS["ED"])[1]
    noisy = one_step(METHODS["ED"] | METHODS["mixup"] | {"model.dropout": 0.5})[1]
    assert noisy["ed_penalty"] == pytest.approx(float(clean["ed_penalty"]), rel=1e-6)
    assert abs(noisy["task_loss"] - clean["task_loss"]) > 1e-3


def test_mixed_targets_are_smoothed_once():
    plan, state, batch, hyperparameters, key = step_arguments(METHODS["mixup"])
    logits = np.array([2.0, 0, 1, 0, -1], np.float32)
    state.variables["params"]["head"] = {"kernel": jnp.zeros((16, 5)), "bias": jnp.asarray(logits)}
    _, metrics = train_step(plan, state, batch, hyperparameters, key)
    # Mixing keeps the batch's mean target, and constant logits see only that.
    target = 0.9 * np.bincount(BATCH["labels"]) / 32 + 0.1 / 5
    expected = np.log(np.exp(logits).sum()) - target @ logits
    assert metrics["task_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_remat_and_bfloat16():
    vit = {"model.name": "vit", "model.patch_size": 4, "model.dropout": 0.1, "ed.weight": 1}

    def two_steps(overrides):  # The head starts at zero, so only the second reaches the blocks.
        plan, state, *rest = step_arguments(vit | overrides)
        return train_step(plan, train_step(plan, state, *rest)[0], *rest)

    expected = two_steps({})
    assert_same(two_steps({"model.remat": True}), expected, atol=1e-5)
    state, metrics = two_steps({"model.dtype": "bfloat16"})
    assert {x.dtype for x in jax.tree.leaves((state.variables, metrics))} == {jnp.dtype("float32")}
    assert 0 < abs(metrics["loss"] - expected[1]["loss"]) < 0.02


@pytest.mark.parametrize(("overrides", "suits"), [({}, True), (RESNET, False)])
def test_a_convolution_at_any_depth_keeps_a_cpu_out_of_the_loop(overrides, suits, monkeypatch):
    class Nested(Classification):
        def predict(self, variables, points):
            return jax.jit(jax.checkpoint(super().predict))(variables, points)

    plan = build_plan(tiny_config(PLAIN | overrides), 5, sharding.data_mesh())
    nested = Nested(None, 0)
    vars(nested).update(vars(plan.task))
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    for task in (plan.task, nested):
        problem = types.SimpleNamespace(task=task, example=BATCH["inputs"][:1])
        assert scanned.suits_a_loop(problem) == suits


def test_the_clip_recipe_decays_every_parameter():
    keys = fields_of(OptimizerPlan, training.load_config("clip_imagenet").optimizer)
    optimizer = OptimizerPlan(10, **keys | {"warmup_steps": 0}).build(0.5, 0.1)
    params = {name: jnp.ones(2) for name in ("kernel", "bias", "scale", "position_embedding")}
    updates, _ = optimizer.update(optax.tree.zeros_like(params), optimizer.init(params), params)
    assert_same(updates, optax.tree.scale(-0.05, params), atol=1e-7)


def test_the_imagenet_recipe_decays_kernels_by_1e_4_at_its_peak():
    config = training.override(training.load_config("imagenet_vits"), {"train.steps": 111_477})
    plan = build_plan(config, 1000, sharding.data_mesh()).optimizer
    hyperparameters = build_hyperparameters(config)
    rate = plan.learning_rate(hyperparameters.learning_rate)
    steps = np.array([5_000, 10_000, (10_000 + 111_477) / 2, 111_477])
    np.testing.assert_allclose(rate(steps), [5e-4, 1e-3, 5e-4, 0], atol=1e-7)

    params = {name: jnp.ones(2) for name in ("kernel", "bias", "scale", "position_embedding")}
    optimizer = plan.build(hyperparameters.learning_rate, hyperparameters.weight_decay)
    state = optax.tree.set(optimizer.init(params), count=jnp.int32(10_000))
    updates, _ = optimizer.update(optax.tree.zeros_like(params), state, params)
    assert_same(updates, optax.tree.zeros_like(params) | {"kernel": np.full(2, -1e-4)}, atol=1e-10)
