"""A checkpoint means what its files say: its head, its pooling and its preprocessing."""

import json

import checkpoints
import numpy as np
import pytest
from helpers import assert_same, tiny_config, write_photos
from safetensors.numpy import load_file, save_file
from scipy import special

from ed_jax import InputError, training
from ed_jax.training.train import prepare

TEXTS = ["good", "a bad one"]
SIGMOID = "torch.nn.modules.activation.Sigmoid"


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def bert_with(folder, **settings):
    checkpoints.write(folder, "bert_tiny")
    write_json(folder / "config.json", checkpoints.references()["bert_tiny"]["config"] | settings)
    return folder


def rewrite_weights(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path)


def without(*layers):
    return lambda weights: {k: x for k, x in weights.items() if not any(n in k for n in layers)}


def sentence_encoder(folder, pooling, *modules):
    rewrite_weights(bert_with(folder), without("classifier"))
    names = ("Transformer", "Pooling", *modules)
    listed = [{"type": f"sentence_transformers.models.{name}", "path": name} for name in names]
    write_json(folder / "modules.json", listed)
    write_json(folder / "Pooling/config.json", pooling)
    return folder


def hidden_states(run):
    """Returns each text's tokens after the last block, without the padding."""
    points = run.preprocess(TEXTS)
    hidden = run.model.apply(run.variables, points, method="encode")
    return [
        np.asarray(tokens[mask > 0]) for tokens, mask in zip(hidden, points.weights, strict=True)
    ]


@pytest.mark.parametrize(
    ("settings", "activation"),
    [
        ({}, lambda logits: special.softmax(logits, axis=1)),
        ({"problem_type": "regression"}, np.asarray),
        ({"problem_type": "multi_label_classification"}, special.expit),
        ({"sbert_ce_default_activation_function": SIGMOID}, special.expit),
    ],
)
def test_predict_ends_in_the_heads_own_function(settings, activation, tmp_path):
    run = training.load_pretrained(bert_with(tmp_path, **settings))
    logits = np.asarray(run.apply(run.variables, run.preprocess(TEXTS)))
    assert_same(run.predict(TEXTS), activation(logits), 1e-5)


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_mean_tokens": True}, lambda tokens: tokens.mean(axis=0)),
        ({"pooling_mode": "max"}, lambda tokens: tokens.max(axis=0)),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda x: x[0]),
    ],
)
def test_a_sentence_encoder_gives_its_own_pooling(pooling, pool, tmp_path):
    run = training.load_pretrained(sentence_encoder(tmp_path, pooling, "Normalize"))
    pooled = np.stack([pool(tokens) for tokens in hidden_states(run)])
    assert_same(run.predict(TEXTS), pooled / np.linalg.norm(pooled, axis=1, keepdims=True), 1e-5)


@pytest.mark.parametrize(
    ("pooling", "modules", "message"),
    [({"pooling_mode": "lasttoken"}, (), "lasttoken"), ({}, ("Dense",), "module Dense")],
)
def test_other_sentence_modules_are_refused_by_name(pooling, modules, message, tmp_path):
    with pytest.raises(InputError, match=message):
        training.load_pretrained(sentence_encoder(tmp_path, pooling, *modules))


def test_without_a_head_or_a_pooler_the_features_are_the_first_token(tmp_path):
    rewrite_weights(bert_with(tmp_path), without("classifier", "pooler"))
    run = training.load_pretrained(tmp_path)
    assert_same(run.predict(TEXTS), np.stack([tokens[0] for tokens in hidden_states(run)]), 1e-5)


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "module._orig_mod."])
def test_a_wrappers_prefix_changes_nothing(prefix, tmp_path):
    expected = training.load_pretrained(bert_with(tmp_path)).variables
    rewrite_weights(tmp_path, lambda weights: {prefix + k: x for k, x in weights.items()})
    assert_same(training.load_pretrained(tmp_path).variables, expected)


def test_a_token_beyond_the_embeddings_is_refused(tmp_path):
    write_json(bert_with(tmp_path) / "added_tokens.json", {"splendid": len(checkpoints.VOCABULARY)})
    run = training.load_pretrained(tmp_path)
    assert np.isfinite(run.predict(TEXTS)).all()
    with pytest.raises(InputError, match="'splendid'"):
        run.predict(["splendid"])


def test_the_users_preprocessing_is_kept_and_the_rest_is_the_checkpoints(tmp_path):
    keys = {"model.pretrained": checkpoints.write(tmp_path / "dino", "dinov2_tiny")}
    keys |= {"data.path": write_photos(tmp_path / "photos"), "data.mean": (0.5,)}
    data = prepare(tiny_config(keys | {"data.image_size": 24})).config.data
    assert (data.image_size, data.mean, data.std) == (24, (0.5,), (0.229, 0.224, 0.225))
    with pytest.raises(InputError, match="Set it to 16 or 24"):
        prepare(tiny_config(keys | {"data.image_size": 20}))
