"""The cheaper forms of the penalty: fewer paths, steps, blocks and examples."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_same, build_plan, tiny_config

import ed_jax
from ed_jax.models.layers import EncoderBlock, patches
from ed_jax.training import _objective, sharding
from ed_jax.training._step import build_hyperparameters, init_state, train_step
from ed_jax.training._trainer import SupervisedTrainer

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
VIT = {
    "model.name": "vit", "model.patch_size": 4, "model.num_heads": 2, "model.positions": "learned",
    "ed.first_block": 1,
}  # fmt: skip


def start(overrides, devices=1):
    """A plan, a state whose head is not zero, and the hyperparameters."""
    config = tiny_config(PLAIN | overrides)
    plan = build_plan(config, 5, sharding.data_mesh(jax.devices()[:devices]))
    state = init_state(plan, jax.random.key(0), BATCH["inputs"][:1])
    head = state.variables["params"]["head"]
    head["kernel"] += np.random.default_rng(1).normal(size=head["kernel"].shape).astype("f")
    return plan, state, build_hyperparameters(config)


def step_at(step, overrides, devices=1):
    plan, state, hyperparameters = start(overrides, devices)
    batch = jax.device_put(BATCH, sharding.by_row(plan.mesh))
    state = state._replace(step=state.step + step)
    state, metrics = train_step(plan, state, batch, hyperparameters, jax.random.key(1))
    return jax.device_get((state.variables, metrics))


def test_a_step_of_the_timetable_has_the_scaled_penalty_and_any_other_has_none():
    timetable = {"ed.every": 3, "ed.start_fraction": 0.25, "ed.stop_fraction": 0.55}
    for step in (2, 4, 5, 6, 8, 11):
        found, metrics = step_at(step, timetable, devices=4)
        weight = 6 if step in (5, 8) else 0
        assert_same(found, step_at(step, {"ed.weight": weight})[0], atol=2e-5)
        assert (metrics["ed_penalty"] > 0) == bool(weight)
        assert metrics["ed_weight"] == (2 if 5 <= step < 11 else 0)


def test_the_ramp_lies_within_the_timetable():
    part = {"ed.start_fraction": 0.5, "ed.stop_fraction": 0.9, "ed.ramp_fraction": 0.75}
    weights = [step_at(step, part)[1]["ed_weight"] for step in (3, 10, 12, 17, 18)]
    np.testing.assert_allclose(weights, [0, 0, 1, 2, 0], atol=1e-6)


@pytest.mark.parametrize("remat", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_hidden_paths_match_a_network_cut_in_two_by_hand(remat):
    plan, state, hyperparameters = start(VIT | {"model.remat": remat})
    key, model = jax.random.key(2), plan.objective.task.model
    examples, draws = _objective.draw(plan.objective, BATCH["inputs"], BATCH["labels"], key)
    paths, part = draws["ed_penalty"], (examples, draws, key)

    def ours(params):
        variables = {"params": params, "batch_stats": {}}
        found = _objective.loss(plan.objective, variables, part, hyperparameters, 0, key)
        return found[1][0]["ed_penalty"]

    def by_hand(params):
        def block(i, x):
            layer = EncoderBlock(2, round(model.mlp_ratio * model.width), 0.0, False, jnp.float32)
            return layer.apply({"params": params[f"block_{i}"]}, x)

        def dense(name, x):
            return x @ params[name]["kernel"] + jnp.expand_dims(params[name]["bias"], 0)

        def rest(x):
            norm = jax.tree.map(lambda p: p[None, None], params["final_norm"])
            x = jax.nn.standardize(block(1, x), epsilon=1e-6) * norm["scale"] + norm["bias"]
            return dense("head", x.mean(axis=1))

        cut = patches(examples.inputs, model.patch_size)
        tokens = dense("patch_embedding", cut.reshape(-1, cut.shape[-1]))
        hidden = block(0, tokens.reshape(16, -1, model.width) + params["position_embedding"])
        return ed_jax.paths_ed(rest, paths._replace(x1=hidden[::2], x2=hidden[1::2])).mean()

    params = state.variables["params"]
    found, expected = (jax.jit(jax.value_and_grad(f))(params) for f in (ours, by_hand))
    assert_same(found, expected, atol=1e-4)
    assert optax.tree.norm(found[1]["block_0"]) > 1e-3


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
    plan, size = build_plan(config, 5, sharding.data_mesh()), config.train.batch_size
    inputs, labels = np.zeros((size, 8, 8, 3), np.uint8), np.zeros(size, np.int32)
    drawn = jax.eval_shape(
        lambda: _objective.draw(plan.objective, inputs, labels, jax.random.key(0))[1]
    )
    assert len(drawn["ed_penalty"].alphas) == paths


@pytest.mark.thorough_except("4-2")
@pytest.mark.parametrize(("devices", "microbatches"), [(1, 1), (4, 2)])
def test_a_task_stride_thins_the_task_and_leaves_the_paths(devices, microbatches):
    keys = {"ed.task_stride": 2, "train.microbatches": microbatches}
    found = step_at(0, keys, devices)[1]
    plan, state, _ = start({})
    task = plan.objective.task
    logits = task.predict(state.variables, task.prepare(BATCH["inputs"], jax.random.key(0)))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, BATCH["labels"])
    assert found["task_loss"] == pytest.approx(losses[::2].mean().item(), rel=1e-4)
    assert found["task_loss"] != pytest.approx(losses.mean().item(), rel=1e-3)
    assert found["ed_penalty"] == pytest.approx(step_at(0, {})[1]["ed_penalty"], rel=1e-4)


def test_the_cost_is_averaged_over_the_timetable():
    none, full, some = (
        SupervisedTrainer.build(tiny_config(PLAIN | keys)).step_flops()
        for keys in ({"ed.weight": 0}, {}, {"ed.every": 4})
    )
    assert full > 1.5 * none
    assert some == pytest.approx(none + (full - none) / 4)


def test_the_steps_without_the_penalty_keep_the_task_stride():
    half, full, some = (
        SupervisedTrainer.build(tiny_config(PLAIN | {"ed.task_stride": 2} | keys)).step_flops()
        for keys in ({"ed.weight": 0, "train.batch_size": 8}, {}, {"ed.every": 4})
    )
    assert some == pytest.approx(half + (full - half) / 4, rel=0.02)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"ed.every": 0}, "ed.every"),
        ({"ed.path_fraction": 0.0}, "above 0"),
        ({"ed.path_fraction": 0.125}, "multiple of 4"),
        ({"ed.start_fraction": 0.6, "ed.stop_fraction": 0.4}, "widen that range"),
        (VIT | {"ed.first_block": 2}, "below model.depth"),
        ({"ed.task_stride": 0}, "ed.task_stride"),
        ({"ed.task_stride": 3}, "multiple of 12"),
        (VIT | {"ed.task_stride": 2}, "ed.task_stride=1"),
        ({"ed.first_block": 1}, "model.name=vit"),
        (VIT | {"mixup.alpha": 1}, "unmixed"),
        (VIT | {"train.microbatches": 2}, "microbatches=1"),
    ],
)
def test_impossible_forms_are_refused(overrides, message):
    with pytest.raises(ed_jax.InputError, match=message):
        SupervisedTrainer.build(tiny_config(PLAIN | overrides))
