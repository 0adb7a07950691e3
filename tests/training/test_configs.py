"""Shipped configs and models, and overriding keys."""

import re

import checkpoints
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import build_plan

from ed_jax import InputError, models, training
from ed_jax.config import checks, flatten
from ed_jax.config.load import builtin_configs
from ed_jax.models.layers import EncoderBlock
from ed_jax.pretrained import open_pretrained
from ed_jax.tasks import start
from ed_jax.training import sharding
from ed_jax.training.step import build_hyperparameters, init_state, train_step
from ed_jax.training.train import prepare

NAMES = sorted(file.stem for file in builtin_configs().glob("[!_]*.py"))


def traced_step(config, mesh):
    """The full-size step of a config, traced without data."""
    config = training.override(config, {"train.steps": 100_000})
    checks.check_config(config)
    checks.check_divisible(config, mesh.size)
    plan = build_plan(config, config.data.num_classes or 10, mesh)
    size = config.train.batch_size
    side = config.data.image_size or 8
    rows, everywhere = sharding.by_row(mesh), sharding.replicated(mesh)
    tokens = {"bert": (3, config.data.max_length), "transformer": (2,)}.get(config.model.name)
    shape, dtype = (tokens, jnp.int32) if tokens else ((side, side, 3), jnp.uint8)
    batch = {
        "inputs": jax.ShapeDtypeStruct((size, *shape), dtype, sharding=rows),
        "labels": jax.ShapeDtypeStruct((size,), jnp.int32, sharding=rows),
    }
    key = jax.random.key(0)
    state, hyperparameters, key = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere),
        (
            jax.eval_shape(lambda x: init_state(plan, key, x), batch["inputs"]),
            build_hyperparameters(config),
            key,
        ),
    )
    return plan, state, batch, hyperparameters, key


@pytest.mark.thorough_except("digits_vit", "tabular", "image_folder")
@pytest.mark.parametrize("name", [n for n in NAMES if "env" not in training.load_config(n)])
def test_every_config_builds_its_step_with_ed(name, tmp_path):
    config = training.load_config(name)
    if config.model.pretrained:
        checkpoints.write(tmp_path, f"{config.model.name}_tiny")
        config.model.pretrained, config.data.max_length = str(tmp_path), 16
        config = start.adapt_config(config, open_pretrained(str(tmp_path)))
    if name.startswith(("grokking", "mnist1d_mlp")):  # They only watch ED.
        config.ed.weight = 1.0
    arguments = traced_step(config, sharding.data_mesh())
    state, metrics = train_step.eval_shape(*arguments)
    assert "ed_penalty" in metrics
    assert jax.tree.map(jnp.shape, state) == jax.tree.map(jnp.shape, arguments[1])


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_the_imagenet_step_lowers_for_eight_accelerators(platform):
    mesh = jax.sharding.AbstractMesh((8,), ("data",), (jax.sharding.AxisType.Auto,))
    arguments = traced_step(training.load_config("imagenet_vits"), mesh)
    exported = jax.export.export(train_step, platforms=[platform])(*arguments)
    assert exported.nr_devices == 8 and exported.platforms == (platform,)
    text = exported.mlir_module()
    assert "1024x224x224x3xui8" in text and "bf16" in text
    assert not re.search("lapack|solver_syev|@Eigh", text)


@pytest.mark.parametrize(
    ("model", "side", "count"),
    [
        # timm's vit_small_patch16_224 and torchvision's resnet18 have these many.
        (models.ViT(1000, pool="token", positions="learned"), 224, 22_050_664),
        (models.ResNet(1000, stem="imagenet"), 224, 11_689_512),
        # Without 197 positions and the class token.
        (models.ViT(1000), 224, 22_050_664 - 198 * 384),
        # big_vision's ViT-S/16 has a dense layer before its head.
        (models.ViT(1000, pre_logits=True), 224, 22_050_664 - 198 * 384 + 385 * 384),
        # With a 3×3 stem and 10 classes.
        (models.ResNet(10), 32, 11_689_512 - 40 * 3 * 64 - 990 * 513),
    ],
)
def test_parameter_counts(model, side, count):
    shapes = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, side, side, 3), np.float32))
    assert sum(x.size for x in jax.tree.leaves(shapes["params"])) == count


def test_vit_matches_flax_attention_and_a_convolutional_stem():
    import flax.linen as nn

    model = models.ViT(3, patch_size=2, width=8, depth=1, num_heads=2, positions="learned")
    x = np.random.default_rng(0).normal(size=(2, 4, 6, 3)).astype(np.float32)
    rng = np.random.default_rng(1)
    p = jax.tree.map(
        lambda s: rng.normal(size=s.shape).astype(np.float32) / 2,
        jax.eval_shape(model.init, jax.random.key(0), x)["params"],
    )

    def by_hand(x):
        def apply(layer, params, x):
            return layer.apply({"params": params}, x)

        stem, b = p["patch_embedding"], p["block_0"]
        stem = {"kernel": stem["kernel"].reshape(2, 2, 3, 8), "bias": stem["bias"]}
        x = apply(nn.Conv(8, (2, 2), 2), stem, x).reshape(2, 6, 8) + p["position_embedding"]
        heads = {
            name: jax.tree.map(lambda w: w.reshape(*w.shape[:-1], 2, 4), b[name])
            for name in ("query", "key", "value")
        }
        heads["out"] = b["attention_out"] | {
            "kernel": b["attention_out"]["kernel"].reshape(2, 4, 8)
        }
        x += apply(nn.MultiHeadAttention(2), heads, apply(nn.LayerNorm(), b["attention_norm"], x))
        hidden = apply(nn.Dense(32), b["mlp_in"], apply(nn.LayerNorm(), b["mlp_norm"], x))
        x += apply(nn.Dense(8), b["mlp_out"], nn.gelu(hidden))
        return apply(nn.Dense(3), p["head"], apply(nn.LayerNorm(), p["final_norm"], x).mean(1))

    np.testing.assert_allclose(
        jax.jit(model.apply)({"params": p}, x), jax.jit(by_hand)(x), atol=1e-5
    )


def test_a_block_for_the_last_position_gives_the_whole_blocks_last_row():
    x = jax.random.normal(jax.random.key(0), (3, 4, 8))
    whole = EncoderBlock(2, 16, 0.0, False, jnp.float32, causal=True)
    params = whole.init(jax.random.key(1), x)
    last = whole.clone(only_last=True).apply(params, x)
    np.testing.assert_allclose(last, whole.apply(params, x)[:, -1:], atol=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_every_leaf_takes_an_override(name):
    config = training.load_config(name)
    texts = {
        bool: ("true", True),
        int: ("1e3", 1000),
        float: ("0.1", 0.1),
        str: ("7", "7"),
        tuple: ("[1,2]", (1, 2)),
    }
    for key in flatten(config):
        section, _, leaf = key.rpartition(".")
        text, value = texts[(config[section] if section else config).get_type(leaf)]
        assert flatten(training.override(config, {key: text}))[key] == value


def test_the_length_follows_epochs_and_batch_size():
    config = training.override(
        training.load_config("digits_vit"), {"model.name": "mlp", "train.epochs": 4}
    )
    assert prepare(config).config.train.steps == 4 * 400 / 64
    assert prepare(training.override(config, {"train.batch_size": 16})).config.train.steps == 100
    assert prepare(training.override(config, {"train.steps": 7})).config.train.steps == 7


def test_a_users_config_file(tmp_path):
    path = tmp_path / "mine.PY"
    source = "from ed_jax.training import load_config\n"
    source += "def get_config():\n  c = load_config('digits_vit')\n"
    path.write_text("\ufeff" + source + "  c.seed = 5\n  return c\n", newline="\r\n")
    assert (training.load_config(path).seed, training.load_config(path).name) == (5, "mine")
    for text, message in [
        (source + "  c.ed.wieght = 1", "wieght"),
        ("", "no get_config"),
        ("def (", "Syntax"),
    ]:
        path.write_text(text)
        with pytest.raises(InputError, match=message):
            training.load_config(path)
