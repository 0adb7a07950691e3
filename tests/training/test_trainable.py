"""Freezing, LoRA, the moving average, layer decay, Muon and the linear probe."""

import checkpoints
import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import nnx, traverse_util
from helpers import assert_same, tiny_config, write_photos
from sklearn.linear_model import LogisticRegression

from ed_jax import InputError, studies, training
from ed_jax.models.frozen import Frozen
from ed_jax.training import linear_probe, sharding, step
from ed_jax.training.optimizer import OptimizerPlan
from ed_jax.training.own import Parts
from ed_jax.training.train import prepare

X = np.random.default_rng(0).normal(size=(120, 6)).astype(np.float32) + 1
Y = (X[:, 0] > 1).astype(int)
QUICK = {"measure.num_paths": 0, "train.steps": 4, "eval.every": 0, "optimizer.weight_decay": 0.1}
VIT = QUICK | {"model.name": "vit", "model.depth": 2, "model.num_heads": 2, "model.patch_size": 4}
RIVALS = {"sam.rho": 0.05, "mixup.alpha": 1, "jacobian.weight": 0.1, "train.microbatches": 2}


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(not train, name="norm")(nn.Dense(8, name="first")(x))
        return nn.Dense(2, name="head")(nn.relu(x))


class NNX(nnx.Module):
    def __init__(self, classes, key):
        rngs = nnx.Rngs(key)
        self.first = nnx.Linear(6, 8, rngs=rngs)
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.head = nnx.Linear(8, classes, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.relu(self.norm(self.first(x))))


class Equinox(eqx.Module):
    first: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    head: eqx.nn.Linear

    def __init__(self, classes, key):
        first_key, head_key = jax.random.split(key)
        self.first = eqx.nn.Linear(6, 8, key=first_key)
        self.norm = eqx.nn.BatchNorm(8, "batch", mode="batch")
        self.head = eqx.nn.Linear(8, classes, key=head_key)

    def __call__(self, x, state):
        normalize = jax.vmap(self.norm, (0, None), (0, None), axis_name="batch")
        x, state = normalize(jax.vmap(self.first)(x), state)
        return jax.vmap(self.head)(jax.nn.relu(x)), state


def states(keys, devices=4, **parts):
    """Returns a run, and its state before the first step and after each step."""
    mesh = sharding.data_mesh(jax.devices()[:devices])
    run = prepare(tiny_config(keys), Parts(**parts), mesh=mesh)
    state = run.first_state()
    history = [jax.tree.map(np.array, state)]
    history += [jax.tree.map(np.array, after) for after, _ in run.train(state, 0)]
    return run, history


def changed(before, after):
    """Returns the paths of the arrays that differ in any bit."""
    before, after = traverse_util.flatten_dict(before), traverse_util.flatten_dict(after)
    return {path for path in before if before[path].tobytes() != after[path].tobytes()}


def train(workdir, keys, **parts):
    return training.train_and_evaluate(tiny_config(keys), workdir, progress=False, **parts)


@pytest.mark.thorough
@pytest.mark.parametrize("model", [Linen(), NNX, Equinox], ids=["Linen", "NNX", "Equinox"])
def test_a_users_frozen_backbone_keeps_every_bit(model):
    keys = QUICK | RIVALS | {"model.freeze": "backbone", "optimizer.ema": 0.5}
    run, history = states(keys, model=model, data=(X, Y))
    first, last = (run.plan.trainable.for_evaluation(history[i].variables) for i in (0, -1))
    assert {path[:2] for path in changed(first, last)} == {("params", "head")}
    head_size = 8 * 2 + 2
    moments = [x for x in jax.tree.leaves(history[-1].opt_state) if x.ndim]
    assert sum(x.size for x in moments) == 2 * head_size


@pytest.mark.thorough
def test_a_wildcard_freezes_every_batch_norm_of_a_resnet_and_nothing_else():
    keys = {"model.name": "resnet", "model.width": 4, "model.stages": (1, 1), "train.steps": 3}
    _, history = states(keys | {"model.freeze": "*norm"}, devices=1)
    first, last = history[0].variables, history[-1].variables
    layers = {path[-2] for path in changed(first, last)}
    assert layers == {"stem_conv", "conv_1", "conv_2", "shortcut_conv", "head"}


@pytest.mark.thorough_except("Linen")
@pytest.mark.parametrize("model", [Linen(), NNX, Equinox], ids=["Linen", "NNX", "Equinox"])
def test_a_frozen_batch_norm_trains_as_it_evaluates(model):
    run = prepare(tiny_config(QUICK | {"model.freeze": "norm"}), Parts(model, (X, Y)))
    variables = run.first_state().variables
    variables["batch_stats"] = jax.tree.map(lambda x: x + 1, variables["batch_stats"])
    outputs, _ = run.task.predict_training(variables, X, jax.random.key(0))
    assert_same(outputs, run.task.predict(variables, X), 1e-6)


@pytest.mark.thorough
def test_a_resnet_freezes_the_named_layers_and_their_statistics():
    resnet = {"model.name": "resnet", "model.width": 4, "model.stages": (1, 1)}
    _, history = states(QUICK | resnet | {"model.freeze": "stem, stage_0"})
    moved = changed(history[0].variables, history[-1].variables)
    assert {path[1] for path in moved} == {"stage_1_block_0", "head"}
    assert {path[0] for path in moved} == {"params", "batch_stats"}


def test_a_prefix_matches_whole_numbers():
    frozen = Frozen(("block_1", "encoder.norm"))
    assert ("block_1", "query") in frozen and ("encoder", "norm", "scale") in frozen
    assert ("block_10", "query") not in frozen and ("encoder", "dense") not in frozen


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model.freeze": "blok_0"}, "names blok_0"),
        ({"model.freeze": "backbone,head"}, "leaves no parameter"),
        ({"model.name": "mlp", "model.lora_rank": 2}, "needs a built-in transformer"),
        ({"model.name": "mlp", "optimizer.layer_decay": 0.5}, "layer_decay needs"),
    ],
)
def test_keys_that_do_not_suit_the_model(keys, message):
    with pytest.raises(InputError, match=message):
        prepare(tiny_config(VIT | keys))


@pytest.mark.thorough
def test_lora_updates_have_their_rank_on_any_number_of_devices():
    keys = VIT | RIVALS | {"model.lora_rank": 2, "optimizer.name": "sgd"}
    keys |= {"optimizer.learning_rate": 0.3, "model.linear_probe": True}
    run, history = states(keys)
    first, last = (run.plan.trainable.for_evaluation(history[i].variables) for i in (0, -1))
    moved = changed(first["params"], last["params"])
    layers = ("query", "key", "value", "attention_out", "mlp_in", "mlp_out")
    expected = {(f"block_{i}", layer, "kernel") for i in range(2) for layer in layers}
    assert moved == expected | {("head", "kernel"), ("head", "bias")}
    before, after = (x["params"]["block_0"]["value"]["kernel"] for x in (first, last))
    assert np.linalg.matrix_rank(after - before, tol=1e-6) == 2
    _, on_one_device = states(keys, devices=1)
    assert_same(on_one_device[-1].variables, history[-1].variables, 1e-3)


@pytest.mark.thorough
def test_all_tools_together_resume_bit_for_bit_and_open_merged(tmp_path):
    keys = VIT | {"model.lora_rank": 2, "optimizer.ema": 0.7, "optimizer.layer_decay": 0.5}
    keys |= {"optimizer.name": "muon", "eval.every": 2, "measure.num_paths": 4}
    whole = train(tmp_path / "whole", keys)
    assert train(tmp_path / "parts", keys, callbacks=[lambda step, metrics: True])["step"] == 2
    assert train(tmp_path / "parts", keys) == whole
    run, resumed = (training.load_run(tmp_path / name) for name in ("whole", "parts"))
    assert_same(run.variables, resumed.variables)
    plain = prepare(tiny_config(VIT)).first_state().variables
    assert jax.tree.structure(run.variables) == jax.tree.structure(plain)


def test_the_average_is_what_a_run_scores_and_loads(tmp_path):
    keys = QUICK | {"optimizer.ema": 0.8, "optimizer.learning_rate": 0.1}
    parts = {"model": nn.Dense(2), "data": {"train": (X, Y), "val": (X, Y), "test": (X, Y)}}
    _, history = states(keys, **parts)
    shares = 0.8 ** np.arange(3, -1, -1)
    steps = [state.variables["params"] for state in history[1:]]
    average = jax.tree.map(lambda *x: np.average(x, axis=0, weights=shares), *steps)

    results = train(tmp_path, keys, **parts)
    assert_same(training.load_run(tmp_path, model=nn.Dense(2)).params, average, 1e-6)
    logits = X @ average["kernel"] + average["bias"]
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, Y).mean()
    assert results["test_loss"] == pytest.approx(float(loss), rel=1e-4)


def first_update(plan, gradients, weight_decay=0.0):
    params = optax.tree.ones_like(gradients)
    optimizer = plan.build(0.1, weight_decay)
    return optimizer.update(gradients, optimizer.init(params), params)[0]


def test_each_block_learns_slower_than_the_one_above():
    rates = {"head": 1, "final_norm": 1, "block_1": 0.5, "block_0": 0.25, "patch_embedding": 0.125}
    gradients = {name: {"kernel": np.ones((2, 2), np.float32)} for name in rates}
    plan = OptimizerPlan(9, layer_decay=0.5, blocks=("block_0", "block_1"))
    for name, update in first_update(plan, gradients).items():
        np.testing.assert_allclose(update["kernel"], -0.1 * rates[name], rtol=1e-4)


def test_muon_orthogonalises_hidden_kernels_and_decays_only_kernels():
    skewed = np.float32(np.diag([100, 10, 3, 1]))
    layer = {"kernel": skewed + 0.01, "bias": np.ones(4, np.float32)}
    gradients = {"hidden": layer, "head": layer}
    plan = OptimizerPlan(9, name="muon")
    updates = first_update(plan, gradients)
    singular_values = np.linalg.svd(updates["hidden"]["kernel"], compute_uv=False)
    assert singular_values.max() < 2 * singular_values.min()
    assert (np.diag(updates["hidden"]["kernel"]) < 0).all()
    for adam_update in (updates["head"]["kernel"], updates["hidden"]["bias"]):
        assert np.ptp(adam_update) < 1e-4 and adam_update.max() < -0.05
    decay = optax.tree.sub(first_update(plan, gradients, 0.5), updates)
    assert_same(decay["hidden"], {"kernel": -0.05, "bias": 0}, 1e-6)


@pytest.mark.parametrize("classes", [(0, 1), (0, 1, 3)])
def test_the_probe_is_a_logistic_regression(classes):
    labels = np.take(classes, np.argmax(X[:, : len(classes)], axis=1))
    kernel, bias = linear_probe.fit_head(X, labels, num_outputs=4)
    standardised = (X - X.mean(axis=0)) / (X - X.mean(axis=0)).std()
    expected = LogisticRegression(C=0.01).fit(standardised, labels).predict_proba(standardised)
    assert_same(jax.nn.softmax(X @ kernel + bias[None])[:, list(classes)], expected, 1e-3)


@pytest.mark.thorough
def test_finetune_starts_from_a_head_that_already_classifies(tmp_path):
    keys = QUICK | {"data.path": write_photos(tmp_path / "photos", count=10), "train.steps": 1}
    keys |= {"model.pretrained": checkpoints.write(tmp_path / "dino", "dinov2_tiny")}
    config = training.override(training.load_config("finetune"), keys | {"data.image_size": 16})
    results = training.train_and_evaluate(config, tmp_path / "run", progress=False)
    assert results["train_accuracy"] == results["test_accuracy"] == 1
    assert training.load_run(tmp_path / "run").input_shape == (16, 16, 3)


def test_a_frozen_backbone_costs_no_backward_pass():
    def flops(freeze):
        run = prepare(tiny_config(VIT | {"model.freeze": freeze, "model.width": 32}))
        inputs = jax.ShapeDtypeStruct(
            (48, *run.problem.example.shape[1:]), run.problem.example.dtype
        )
        return step.step_flops(run.plan, inputs, jax.ShapeDtypeStruct((48,), np.int32))

    assert flops("backbone") < 0.4 * flops("")


@pytest.mark.slow
def test_compare_takes_a_frozen_model_and_chooses_by_the_scaled_loss(tmp_path):
    keys = QUICK | {"model.freeze": "first", "optimizer.ema": 0.5, "eval.score": "scaled_loss"}
    options = {"config": tiny_config(keys), "rivals": ["mixup"], "trials": 2, "seeds": 2}
    studies.compare(Linen(), (X, Y), tmp_path, folds=1, progress=False, **options)
    assert "scaled" in (tmp_path / "comparison.md").read_text().lower()
    checkpoints_folder, *_ = (tmp_path / "runs").glob("*/checkpoints")
    run = training.load_run(checkpoints_folder.parent, model=Linen())
    start = prepare(run.config, Parts(Linen(), (X, Y))).first_state().variables
    assert_same(run.params["first"], start["params"]["first"])
