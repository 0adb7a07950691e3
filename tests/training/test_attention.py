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

SMALL_BFLOAT16 = {"width": 32, "depth": 2, "num_heads": 2, "dtype": jnp.bfloat16}
RNG = np.random.default_rng(0)
IMAGES = RNG.normal(size=(4, 8, 8, 3)).astype(np.float32)
IDS = RNG.integers(9, size=(4, 6))
MASK = np.arange(6) < np.array([[6], [3], [2], [5]])
BERT_TOKENS = np.stack([IDS, np.zeros_like(IDS), MASK], axis=1)
# Each model has three classes, and comes with a batch of its inputs.
MODELS = {
    "vit": (models.ViT(3, patch_size=2, pool="token", **SMALL_BFLOAT16), IMAGES),
    "clip": (
        models.ClipClassifier(
            3, image_size=8, patch_size=2, mlp_dim=8, feature_dim=8, **SMALL_BFLOAT16
        ),
        IMAGES,
    ),
    "transformer": (models.Transformer(3, vocab_size=9, **SMALL_BFLOAT16), IDS),
    "bert": (models.Bert(3, vocab_size=9, max_length=8, mlp_dim=8, **SMALL_BFLOAT16), BERT_TOKENS),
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
    model, _ = MODELS["vit"]
    device = types.SimpleNamespace(compute_capability=capability)
    assert choose_attention("auto", model, H100) == "cudnn"
    assert choose_attention("xla", model, H100) == "xla"
    assert choose_attention("auto", model.clone(**fields), device) == "xla"
    with pytest.raises(InputError, match=obstacle):
        choose_attention("cudnn", model.clone(**fields), device)


@pytest.mark.thorough_except("bert")
@pytest.mark.parametrize("name", MODELS)
def test_the_fused_form_has_the_same_outputs_and_gradient(name, monkeypatch):
    """Without a GPU, XLA's route gets the arguments that cuDNN would."""
    model, inputs = MODELS[name]
    attend = jax.nn.dot_product_attention
    asked_for_cudnn = []

    def watched(*arguments, implementation, **options):
        asked_for_cudnn.append(implementation == "cudnn")
        has_cudnn = choose_attention("auto", model, jax.devices()[0]) == "cudnn"
        return attend(*arguments, implementation=implementation if has_cudnn else "xla", **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", watched)
    shapes = jax.eval_shape(model.init, jax.random.key(0), inputs)
    rng = np.random.default_rng(1)
    variables = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype("f4") / 3, shapes)

    def outputs_and_gradient(model):
        outputs, vjp = jax.vjp(lambda variables: model.apply(variables, inputs), variables)
        return outputs, vjp(jnp.ones_like(outputs))

    in_float32 = model.clone(dtype=jnp.float32, attention="cudnn")
    exact = jax.jit(lambda: outputs_and_gradient(in_float32))()
    assert not any(asked_for_cudnn)
    fused = jax.jit(lambda: outputs_and_gradient(model.clone(attention="cudnn")))()
    assert any(asked_for_cudnn)
    for actual, expected in zip(fused, exact, strict=True):
        error = optax.tree.norm(optax.tree.sub(actual, expected))
        assert error < 0.06 * optax.tree.norm(expected)


def test_the_task_and_the_paths_lower_to_cudnn_and_the_jacobian_does_not(monkeypatch):
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91_000)
    keys = {"model.name": "vit", "model.width": 32, "model.dtype": "bfloat16"}
    config = tiny_config(keys | {"jacobian.weight": 0.1})
    plan = build_plan(config, 3, sharding.data_mesh(jax.devices()[:1]))
    batch = {"inputs": np.zeros((4, 8, 8, 3), np.uint8), "labels": np.zeros(4, np.int32)}
    state = jax.eval_shape(lambda: step.init_state(plan, jax.random.key(0), batch["inputs"]))
    task = plan.task.with_attention("cudnn")
    plan = dataclasses.replace(plan, task=task)
    hyperparameters = step.build_hyperparameters(config)
    traced = step.train_step.trace(plan, state, batch, hyperparameters, jax.random.key(0))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count('fmhaSoftmax"') + text.count("fmhaSoftmax(") == 2
    assert text.count("fmhaSoftmaxBackward") == 2
