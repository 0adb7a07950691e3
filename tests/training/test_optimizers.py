"""Weight decay reaches only kernels, and a schedule-free run holds its evaluation weights."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from helpers import assert_same, tiny_config

from ed_jax import training
from ed_jax.training.optimizer import OptimizerPlan
from ed_jax.training.own import Parts
from ed_jax.training.train import prepare

X = np.random.default_rng(0).normal(size=(120, 6)).astype(np.float32)
Y = (X[:, 0] > 0).astype(int)


@pytest.mark.parametrize(
    ("layer", "name", "shape", "decays"),
    [
        ("query", "kernel", (4, 2, 2), True),
        ("query", "bias", (2, 2), False),
        ("patch_embed", "kernel", (4, 4), True),
        ("head", "weight", (1, 4), True),
        ("convolution", "weight", (1, 3, 3, 3), True),
        ("convolution", "bias", (4, 1, 1), False),
        ("token_mixing", "weight", (4, 4), True),
        ("experts", "w_in", (3, 4, 4), True),
        ("attention", "transposed", (4, 4), True),
        ("model", "cls_token", (1, 1, 4), False),
        ("model", "registers", (1, 3, 4), False),
        ("model", "pos", (5, 4), False),
        ("model", "positions", (5, 4), False),
        ("words", "embedding", (9, 4), False),
        ("wte", "weight", (9, 4), False),
        ("layer_norm", "weight", (4, 4), False),
    ],
)
def test_which_of_a_users_parameters_decay(layer, name, shape, decays):
    params = {layer: {name: np.ones(shape, np.float32)}}
    optimizer = OptimizerPlan(9, name="sgd", decay_matrices=True).build(1.0, 0.5)
    updates, _ = optimizer.update(optax.tree.zeros_like(params), optimizer.init(params), params)
    assert updates[layer][name].any() == decays


@pytest.mark.thorough
@pytest.mark.parametrize("form", ["alone", "chained"])
def test_a_schedule_free_run_is_optaxs_own_loop_and_resumes(form, tmp_path):
    """With the whole training set as the batch, the order of the examples does not matter."""
    inner = optax.contrib.schedule_free_adamw(0.1, warmup_steps=2)
    optimizer = inner if form == "alone" else optax.chain(optax.identity(), inner)
    model = nn.Dense(2)
    data = {"train": (X[:48], Y[:48]), "val": (X, Y), "test": (X, Y)}
    keys = {"ed.weight": 0, "measure.num_paths": 0}
    for steps in (5, 12):
        config = tiny_config(keys | {"train.steps": steps})
        results = training.train_and_evaluate(
            config, tmp_path, model=model, data=data, optimizer=optimizer, progress=False
        )

    def loss(params, rows):
        logits = model.apply({"params": params}, X[:rows])
        return optax.softmax_cross_entropy_with_integer_labels(logits, Y[:rows]).mean()

    params = jax.device_get(prepare(config, Parts(model, data)).first_state().variables["params"])
    state = inner.init(params)
    for _ in range(12):
        updates, state = inner.update(jax.grad(loss)(params, 48), state, params)
        params = optax.apply_updates(params, updates)
    expected = optax.contrib.schedule_free_eval_params(state, params)
    assert_same(training.load_run(tmp_path, model=model).params, expected, atol=1e-4)
    assert results["test_loss"] == pytest.approx(float(loss(expected, 120)), rel=1e-3)
