"""A checkpoint's own preprocessing, and its head's classes."""

import json
import types

import checkpoints
import huggingface_hub
import numpy as np
import pytest
from helpers import flags, tiny_config, write_photos
from PIL import Image

from ed_jax import InputError, storage, training
from ed_jax.pretrained import files, open_pretrained
from ed_jax.pretrained.tokens import Tokenizer
from ed_jax.training.train import prepare
from experiments import cli

WIDE_IMAGE = np.random.default_rng(0).integers(256, size=(20, 44, 3), dtype=np.uint8)


def write_checkpoint(folder, name, **contents):
    """Writes a tiny checkpoint, and merges each keyword's dict into the JSON file of that name."""
    checkpoints.write(folder, name)
    for file, content in contents.items():
        path = folder / f"{file}.json"
        existing = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps(existing | content))
    return folder


def resized(side, method):
    return np.asarray(Image.fromarray(WIDE_IMAGE).resize((side, side), method), float)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, resized(16, Image.BILINEAR) / 127.5 - 1),
        ({"size": 16, "resample": 1, "do_normalize": False}, resized(16, Image.LANCZOS) / 255),
        (
            {"do_rescale": False, "image_mean": 100, "image_std": [50] * 3},
            resized(16, Image.BILINEAR) / 50 - 2,
        ),
        (
            {"size": {"height": 32, "width": 32}, "do_center_crop": True, "resample": 3},
            resized(32, Image.BICUBIC)[8:24, 8:24] / 127.5 - 1,
        ),
    ],
)
@pytest.mark.parametrize("file", ["preprocessor_config", "processor_config"])
def test_a_vit_gets_its_makers_pixels(file, settings, expected, tmp_path):
    content = settings if file == "preprocessor_config" else {"image_processor": settings}
    run = training.load_pretrained(write_checkpoint(tmp_path, "vit_tiny", **{file: content}))
    for images in (
        WIDE_IMAGE[None],
        WIDE_IMAGE[None] / 255,
        [Image.fromarray(WIDE_IMAGE)],
        np.asarray(Image.fromarray(WIDE_IMAGE).convert("RGBA"))[None],
    ):
        np.testing.assert_allclose(run.preprocess(images)[0], expected, atol=0.01)
    grey = run.preprocess(WIDE_IMAGE[None, ..., :1])
    np.testing.assert_allclose(grey[0], expected[..., [0, 0, 0]], atol=0.01)


FIRST_ADDED_ID = len(checkpoints.VOCABULARY)
UNKNOWN, MASK, GOOD, BAD = map(checkpoints.VOCABULARY.index, ("[UNK]", "[MASK]", "good", "bad"))


@pytest.mark.parametrize(
    ("contents", "text", "expected_ids"),
    [
        ({"added_tokens": {"covid19": FIRST_ADDED_ID}}, "COVID19", [FIRST_ADDED_ID]),
        (
            {
                "tokenizer_config": {
                    "added_tokens_decoder": {FIRST_ADDED_ID: {"content": "<x>", "special": True}}
                }
            },
            "<x>",
            [FIRST_ADDED_ID],
        ),
        ({"tokenizer_config": {"do_lower_case": False}}, "Good good", [UNKNOWN, GOOD]),
        (
            {"tokenizer_config": {"truncation_side": "left"}},
            "good " * 9 + "bad",
            [GOOD] * 5 + [BAD],
        ),
        ({"special_tokens_map": {"unk_token": {"content": "[MASK]"}}}, "☃", [MASK]),
    ],
)
def test_every_tokenizer_setting_counts_and_is_stored(contents, text, expected_ids, tmp_path):
    source = open_pretrained(write_checkpoint(tmp_path / "source", "bert_tiny", **contents))
    source.save_description(storage.as_path(tmp_path / "copy"))
    for checkpoint in (source, open_pretrained(tmp_path / "copy")):
        ids, _, mask = Tokenizer(checkpoint.files, 8)([text])[0]
        assert ids[mask == 1][1:-1].tolist() == expected_ids


def test_an_outage_is_not_an_absent_file(monkeypatch):
    def download(name, file):
        cause = OSError()
        cause.response = types.SimpleNamespace(status_code=404 if file == "mirror.json" else 503)
        raise huggingface_hub.errors.LocalEntryNotFoundError("no connection") from cause

    known = {"cached.json": huggingface_hub._CACHED_NO_EXIST}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda _, file: known.get(file))
    model = files.ModelFiles("some/model")
    assert model.json("cached.json") == model.json("mirror.json") == {}
    with pytest.raises(InputError, match=r"preprocessor_config.json cannot be fetched"):
        model.json("preprocessor_config.json")


def initial_head(keys):
    """Returns the head's kernel that a run with these config keys starts from."""
    trainer = prepare(tiny_config({"data.image_size": 16, "ed.weight": 0} | keys))
    return np.asarray(trainer.first_state().variables["params"]["head"]["kernel"])


@pytest.mark.thorough
def test_a_head_carries_over_by_class_name(tmp_path):
    labels = {"id2label": {"0": "Cat", "1": "owl", "2": "ant, emmet"}}
    source = write_checkpoint(tmp_path / "vit", "vit_tiny", config=labels)
    old = training.load_pretrained(source).params["head"]["kernel"]
    new = initial_head({"model.pretrained": source, "data.path": write_photos(tmp_path / "abc")})
    np.testing.assert_array_equal(new[:, [0, 2]], np.asarray(old)[:, [2, 0]])
    assert not np.allclose(new[:, 1], old[:, 1])

    keys = {"data.image_size": 16, "ed.weight": 0, "measure.num_paths": 0, "train.steps": 1}
    training.train_and_evaluate(
        tiny_config(keys | {"data.path": tmp_path / "abc"}), tmp_path / "run"
    )
    old = training.load_run(tmp_path / "run").params["head"]["kernel"]
    fewer = write_photos(tmp_path / "bc", ("bee", "cat"))
    np.testing.assert_array_equal(
        initial_head({"init_from": tmp_path / "run", "data.path": fewer}), old[:, 1:]
    )


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["vit_tiny", "bert_tiny", "clip_tiny"])
def test_an_encoder_without_a_head_is_measured_on_its_features(name, tmp_path, capsys, one_device):
    whole = checkpoints.references()[name]
    shapes = {
        weight: shape
        for weight, shape in whole["shapes"].items()
        if not weight.startswith("classifier")
    }
    folder = checkpoints.write_model(tmp_path / "bare", whole | {"shapes": shapes})
    bare = training.load_pretrained(folder, config=tiny_config({"data.max_length": 16}))
    assert not bare.class_names
    assert bare.task.output == "raw"
    inputs = ["good", "bad"] if name == "bert_tiny" else [WIDE_IMAGE, WIDE_IMAGE[::-1]]
    features = bare.predict(inputs)
    assert features.shape == (2, bare.task.num_outputs)
    assert features.std(axis=0).all()
    if name == "clip_tiny":
        np.testing.assert_allclose(np.linalg.norm(features, axis=1), 1, atol=1e-5)
    (tmp_path / "t.csv").write_text("text,label\ngood,a\nbad,b\nso so,a\n")
    data = tmp_path / "t.csv" if name == "bert_tiny" else write_photos(tmp_path / "photos") / "cat"
    keys = {
        "measure.num_paths": 2,
        "measure.num_nodes": 8,
        "measure.degree": 3,
        "data.max_length": 16,
    }
    cli.dispatch(
        ["measure", f"--pretrained={folder}", f"--data={data}", f"--out={tmp_path}", *flags(keys)]
    )
    assert "on raw outputs" in capsys.readouterr().out
    assert (tmp_path / "report.html").exists()
