"""Loaded weights against timm and transformers, whose outputs `references/make.py` stored."""

import functools
import json
import sys

import checkpoints
import flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoints import (
    BERT_RELATIVES,
    BERTS,
    DINOV2,
    PROMPTS,
    RESNET,
    RESNET_50,
    TEXTS,
    VIT,
    references,
)
from helpers import assert_same
from safetensors.numpy import load_file, save_file

from ed_jax import InputError, interpolate, training
from ed_jax.pretrained import layouts, open_pretrained, zero_shot
from ed_jax.pretrained.architectures import FAMILIES
from ed_jax.pretrained.tokens import Tokenizer

DOWNLOAD = (pytest.mark.slow, pytest.mark.download)


def published(*names):
    return [pytest.param(name, marks=DOWNLOAD) for name in names]


def assert_matches_reference(name, output, values):
    """Compares `values` with the stored entries of one output of the checkpoint `name`."""
    values = np.ravel(values)
    ours = values[checkpoints.picks(len(values))]
    theirs = references()[name][output]
    print(name, output, np.abs(ours - theirs).max())
    assert np.std(theirs) > 0.01
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3)


def call(model, method, variables, *inputs):
    return jax.jit(functools.partial(model.apply, method=method))(variables, *inputs)


@pytest.mark.parametrize(
    "name",
    [
        "vit_tiny",
        "dinov2_tiny",
        *(pytest.param(name, marks=DOWNLOAD) for name in (RESNET, RESNET_50, VIT)),
    ],
)
def test_image_classifiers(name, tmp_path):
    is_published = "/" in name
    run = training.load_pretrained(name if is_published else checkpoints.write(tmp_path, name))
    images = checkpoints.images(run.input_shape[0])
    assert_matches_reference(name, "logits", jax.jit(run.apply)(run.variables, images))


def load_with(name, keys):
    return training.load_pretrained(name, config=training.override(training.default_config(), keys))


@pytest.mark.parametrize(
    ("name", "side", "output"),
    [
        ("vit_tiny", 40, "logits_at_40"),
        ("dinov2_tiny", 24, "logits_at_24"),
        ("clip_tiny", 24, "features_of_smaller_images"),
        pytest.param(DINOV2, 224, "features_at_224", marks=DOWNLOAD),
        pytest.param(DINOV2, 112, "features_at_112", marks=DOWNLOAD),
    ],
)
def test_a_vit_takes_images_of_another_size(name, side, output, tmp_path):
    source = name if "/" in name else checkpoints.write(tmp_path, name)
    run = load_with(source, {"data.image_size": side})
    method = "features" if name == "clip_tiny" else "__call__"
    outputs = call(run.model, method, run.variables, checkpoints.images(side))
    assert_matches_reference(name, output, outputs)


@pytest.mark.parametrize("name", ["roberta_tiny", "xlm-roberta_tiny", "distilbert_tiny"])
def test_classifiers_that_are_related_to_bert(name, tmp_path):
    run = load_with(checkpoints.write(tmp_path, name), {"data.max_length": 24})
    logits = jax.jit(run.apply)(run.variables, run.preprocess(TEXTS))
    assert_matches_reference(name, "logits", logits)


@pytest.mark.parametrize("name", published(*BERT_RELATIVES))
def test_published_relatives_of_bert(name):
    run = load_with(name, {"data.max_length": 24})
    ids, _, mask = Tokenizer(run.pretrained.files, 24)(TEXTS).transpose(1, 0, 2)
    assert mask.tolist() == references()[name]["attention_mask"]
    assert ids.tolist() == (references()[name]["input_ids"] * mask).tolist()
    points = run.preprocess(TEXTS)
    hidden = call(run.model, "encode", run.variables, points)
    assert_matches_reference(name, "hidden", hidden[mask == 1])
    assert_matches_reference(name, "features", jax.jit(run.apply)(run.variables, points))


@pytest.mark.parametrize("name", published(*BERTS))
def test_published_berts(name):
    bert = open_pretrained(name)
    tokens = Tokenizer(bert.files, 24)(TEXTS)
    for row, key in enumerate(("input_ids", "token_type_ids", "attention_mask")):
        assert tokens[:, row].tolist() == references()[name][key]
    variables = bert.variables()
    points = call(bert.model, "embed", variables, tokens)
    hidden = call(bert.model, "encode", variables, points)
    is_token = tokens[:, 2] == 1
    assert_matches_reference(name, "hidden", hidden[is_token])
    assert_matches_reference(name, "pooled", call(bert.model, "pool", variables, points))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = checkpoints.write(tmp_path_factory.mktemp("bert"), "bert_tiny")
    config = training.override(training.default_config(), {"data.max_length": 24})
    return training.load_pretrained(folder, config=config)


def test_a_bert_classifier(bert):
    logits = jax.jit(bert.apply)(bert.variables, bert.preprocess(TEXTS))
    assert_matches_reference("bert_tiny", "logits", logits)


@pytest.mark.thorough
def test_a_path_between_sentences_of_two_lengths(bert):
    apply = functools.partial(jax.jit(bert.apply), bert.variables)
    short = "bad"
    long = "a good long text"
    tokens = Tokenizer(bert.pretrained.files)([short, long])

    def along(tokens, count):
        points = bert.preprocess(tokens)
        x1 = jax.tree.map(lambda x: x[0], points)
        x2 = jax.tree.map(lambda x: x[1], points)
        return np.asarray(apply(interpolate(x1, x2, jnp.linspace(0, 1, count))))

    path = along(tokens, 401)
    assert_same(path[-1], apply(bert.preprocess([short]))[0], 1e-6)
    assert_same(path[0], apply(bert.preprocess([long]))[0], 1e-6)
    assert np.abs(path[0] - path[-1]).max() > 0.01
    # A jump would not shrink with the spacing.
    coarse_step = np.abs(np.diff(path[::10], axis=0)).max()
    fine_step = np.abs(np.diff(path, axis=0)).max()
    assert fine_step < coarse_step / 5
    # What is padding in both sentences has no effect, whatever its ids.
    padded = np.pad(tokens, ((0, 0), (0, 0), (0, 40)))
    padded[:, 0, -40:] = 6
    assert_same(along(padded, 401), path, 1e-5)


@pytest.mark.parametrize("name", ["clip_tiny", pytest.param("clip_b32", marks=pytest.mark.slow)])
def test_clip(name, tmp_path):
    (tmp_path / "prompts.txt").write_text("{}")
    config = training.override(
        training.default_config(), {"model.prompts": tmp_path / "prompts.txt"}
    )
    run = training.load_pretrained(
        checkpoints.write(tmp_path, name), classes=PROMPTS, config=config
    )
    images = checkpoints.images(run.input_shape[0])
    assert_matches_reference(
        name, "image_features", call(run.model, "features", run.variables, images)
    )
    assert_matches_reference(
        name, "text_features", zero_shot.text_features(run.pretrained, PROMPTS)[0]
    )
    assert_matches_reference(name, "logits", jax.jit(run.apply)(run.variables, images))
    (tmp_path / "model.safetensors").unlink()


def test_the_zero_shot_head_averages_prompts_at_unit_length(tmp_path):
    clip = open_pretrained(checkpoints.write(tmp_path, "clip_tiny"))
    prompts = zero_shot.prompts_for(["cat", "dog"], zero_shot.TEMPLATES)
    features, scale = zero_shot.text_features(clip, prompts[1])
    mean = np.mean([row / np.linalg.norm(row) for row in features], axis=0)
    head = zero_shot.zero_shot_head(clip, prompts)
    assert_same(head["kernel"][:, 1], np.exp(scale) * mean / np.linalg.norm(mean), 1e-4)


def as_flax_weight(name, array):
    """Gives a PyTorch weight the name and the axis order of transformers' Flax models."""
    if not name.endswith("weight"):
        return name, array
    layer = name.removesuffix("weight")
    if array.ndim == 1:
        return layer + "scale", array
    if layer.endswith(("token_embedding.", "position_embedding.")):
        return layer + "embedding", array
    kernel = array.T if array.ndim == 2 else array.transpose(2, 3, 1, 0)
    return layer + "kernel", kernel


def test_other_forms_of_the_same_weights(tmp_path):
    clip = open_pretrained(checkpoints.write(tmp_path, "clip_tiny"))
    expected = clip.variables()
    weights = load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()

    flax_weights = dict(as_flax_weight(name, array) for name, array in weights.items())
    tree = flax.traverse_util.unflatten_dict(flax_weights, sep=".")
    (tmp_path / "flax_model.msgpack").write_bytes(flax.serialization.msgpack_serialize(tree))
    assert_same(clip.variables(), expected)

    shard_of = {name: f"part{i % 2}.safetensors" for i, name in enumerate(weights)}
    for shard, dtype in (("part0.safetensors", np.float16), ("part1.safetensors", jnp.bfloat16)):
        arrays = {name: weights[name].astype(dtype) for name in weights if shard_of[name] == shard}
        save_file(arrays, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    assert_same(clip.variables(), expected, 1e-2)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_layout_covers_its_model_and_converts_both_ways(model_type, tmp_path):
    family = FAMILIES[model_type]
    if family.transformers_class:
        checkpoints.write(tmp_path, f"{model_type}_tiny")
        model = open_pretrained(tmp_path).model
    else:
        (tmp_path / "config.json").write_text(json.dumps({"architecture": model_type}))
        model = open_pretrained(tmp_path).model.clone(width=2, num_classes=3)
    has_images = open_pretrained(tmp_path).images is not None
    side = getattr(model, "image_size", 16)
    example = jnp.zeros((1, side, side, 3)) if has_images else jnp.zeros((1, 3, 1), jnp.int32)
    shapes = {"batch_stats": {}, **jax.eval_shape(model.init, jax.random.key(0), example)}
    rng = np.random.default_rng(0)
    variables = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), shapes)

    layout = family.layout(model)
    restored = family.convert(layouts.to_theirs(variables, layout), layout)
    jax.tree.map(np.testing.assert_array_equal, restored, variables)


def edit_config(folder, **values):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda f: edit_config(f, model_type="deberta"),
            "architecture deberta, which is not supported",
        ),
        (lambda f: edit_config(f, architecture="resnet26"), "architecture resnet26"),
        (lambda f: edit_config(f, hidden_act="mish"), "activation mish"),
        (lambda f: edit_config(f, position_embedding_type="relative_key"), "relative_key"),
        (lambda f: edit_config(f, auto_map={"AutoModel": "own.Model"}), "auto_map"),
        (lambda f: edit_config(f, quantization_config={"bits": 4}), "quantization_config"),
        (lambda f: edit_config(f, pruned_heads={"0": [1]}), "pruned_heads"),
        (lambda f: edit_config(f, problem_type="ranking"), "problem_type=ranking"),
        (lambda f: (f / "adapter_config.json").write_text("{}"), "PEFT adapter"),
        (lambda f: edit_config(f, num_hidden_layers=3), "lack 'encoder.layer.2"),
        (lambda f: edit_config(f, intermediate_size=8), "do not fit its config.json"),
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (lambda f: (f / "model.safetensors").write_text("version https"), "git lfs pull"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "Pickled"),
        (lambda f: (f / "vocab.txt").unlink(), "no tokenizer.json or vocab.txt"),
    ],
)
def test_bad_checkpoints(damage, message, tmp_path):
    damage(checkpoints.write(tmp_path, "bert_tiny"))
    with pytest.raises(InputError, match=message):
        training.load_pretrained(tmp_path).preprocess(["text"])


def test_a_missing_folder_and_a_missing_extra(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="neither a folder nor"):
        open_pretrained(tmp_path / "nothing")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(InputError, match=r"\[pretrained\]"):
        open_pretrained("some/name")
