"""Fused attention: when it is chosen, what it lowers to, and that it computes the same."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import build_plan, tiny_config
from jax._src.cudnn import fused_attention_stablehlo

from ed_jax import InputError, models
from ed_jax.models.attention import choose_attention
from ed_jax.training import sharding, step

HALF = {"width": 32, "depth": 2, "num_heads": 2, "dtype": jnp.bfloat16}
RNG = np.random.default_rng(0)
IMAGES, IDS = RNG.normal(size=(4, 8, 8, 3)).astype("f4"), RNG.integers(9, size=(4, 6))
MASK = np.arange(6) < np.array([[6], [3], [2], [5]])
MODELS = {
    "vit": (models.ViT(3, patch_size=2, pool="token", **HALF), IMAGES),
    "clip": (models.ClipClassifier(3, 8, 2, mlp_dim=8, feature_dim=8, **HALF), IMAGES),
    "transformer": (models.Transformer(3, 9, **HALF), IDS),
    "bert": (models.Bert(3, 9, 8, mlp_dim=8, **HALF), np.stack([IDS, 0 * IDS, MASK], 1)),
}
H100 = types.SimpleNamespace(compute_capability="9.0")


@pytest.mark.parametrize(
    ("fields", "capability", "obstacle"),
    [
        ({"dtype": jnp.float32}, "9.0", "bfloat16"),
        ({"width": 24}, "9.0", "multiple of 8"),
        ({"width": 512}, "9.0", "up to 128"),
        ({}, "7.5", "from the A100 on"),
        ({}, "gfx942", "NVIDIA"),
    ],
)
def test_auto_takes_cudnn_only_where_it_can_run(fields, capability, obstacle):
    model, device = MODELS["vit"][0], types.SimpleNamespace(compute_capability=capability)
    assert [choose_attention(x, model, H100) for x in ("auto", "xla")] == ["cudnn", "xla"]
    assert choose_attention("auto", model.clone(**fields), device) == "xla"
    with pytest.raises(InputError, match=obstacle):
        choose_attention("cudnn", model.clone(**fields), device)


@pytest.mark.thorough_except("bert")
@pytest.mark.parametrize("name", MODELS)
def test_the_fused_form_has_the_same_outputs_and_gradient(name, monkeypatch):
    """Without a GPU, XLA's route gets the arguments that cuDNN would."""
    (model, x), attend, fused = MODELS[name], jax.nn.dot_product_attention, []

    def watched(*arguments, implementation, **options):
        fused.append(implementation == "cudnn")
        real = choose_attention("auto", model, jax.devices()[0]) == "cudnn"
        return attend(*arguments, implementation=implementation if real else "xla", **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", watched)
    shapes, rng = jax.eval_shape(model.init, jax.random.key(0), x), np.random.default_rng(1)
    variables = jax.tree.map(lambda s: rng.normal(size=s.shape).astype("f4") / 3, shapes)

    def results(model):
        outputs, pull = jax.vjp(lambda variables: model.apply(variables, x), variables)
        return outputs, pull(jnp.ones_like(outputs))

    exact = jax.jit(lambda: results(model.clone(dtype=jnp.float32, attention="cudnn")))()
    assert not any(fused)
    found = jax.jit(lambda: results(model.clone(attention="cudnn")))()
    assert any(fused)
    for ours, expected in zip(found, exact, strict=True):
        assert optax.tree.norm(optax.tree.sub(ours, expected)) < 0.06 * optax.tree.norm(expected)


def test_the_task_and_the_paths_lower_to_cudnn_and_the_jacobian_does_not(monkeypatch):
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91_000)
    keys = {"model.name": "vit", "model.width": 32, "model.dtype": "bfloat16"}
    config = tiny_config(keys | {"jacobian.weight": 0.1})
    plan = build_plan(config, 3, sharding.data_mesh(jax.devices()[:1]))
    batch = {"inputs": np.zeros((4, 8, 8, 3), np.uint8), "labels": np.zeros(4, np.int32)}
    state = jax.eval_shape(lambda: step.init_state(plan, jax.random.key(0), batch["inputs"]))
    task = plan.task.with_attention("cudnn")
    plan = dataclasses.replace(plan, task=task)
    numbers = step.build_hyperparameters(config)
    traced = step.train_step.trace(plan, state, batch, numbers, jax.random.key(0))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count('fmhaSoftmax"') + text.count("fmhaSoftmax(") == 2
    assert text.count("fmhaSoftmaxBackward") == 2
