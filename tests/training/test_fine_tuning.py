"""Pretrained models through the loop, the sweep and the measure command."""

import json
import shutil

import checkpoints
import jax
import numpy as np
import pytest
from helpers import assert_same, write_photos
from shifts import write_shifts

from ed_jax import InputError, storage, training
from ed_jax.data.extra_tests import SHIFTS
from ed_jax.runs.log import read_metrics
from ed_jax.runs.loop import follow
from ed_jax.training import sharding
from ed_jax.training.train import prepare
from experiments import measure, sweep

QUICK = {
    "train.batch_size": 8, "optimizer.warmup_steps": 0, "measure.num_paths": 4,
    "measure.num_nodes": 4, "measure.degree": 3, "log.every": 1,
}  # fmt: skip


def config_of(name, overrides):
    return training.override(training.load_config(name), QUICK | overrides)


@pytest.fixture
def reviews(tmp_path):
    words = ["bad", "good"]
    rows = [f"{'a ' * (i % 4)}{words[i % 3 > 0]};{words[i % 3 > 0]}" for i in range(60)]
    (tmp_path / "reviews.csv").write_text("\n".join(["Text;Label", *rows]))
    bert = checkpoints.write(tmp_path / "bert", "bert_tiny")
    return {"model.pretrained": bert, "data.path": tmp_path / "reviews.csv"}


@pytest.mark.slow
def test_bert_learns_a_users_table_and_opens_without_its_source(reviews, tmp_path):
    config = config_of("glue_bert", reviews | {"train.steps": 60, "optimizer.learning_rate": 0.01})
    results = training.train_and_evaluate(config, tmp_path / "run", progress=False)
    assert results["test_accuracy"] == results["test_f1"] == results["test_matthews"] == 1
    majority = results["majority_class"]
    assert majority["test_accuracy"] == pytest.approx(2 / 3)
    assert (results["f1_class"], majority["test_f1"]) == ("bad", 0)  # It never names the rarer.
    assert read_metrics(tmp_path / "run")[0]["ed_penalty"] > 0

    moved = (tmp_path / "bert").rename(tmp_path / "moved")
    run = training.load_run(tmp_path / "run")
    logits = jax.jit(run.apply)(run.variables, run.preprocess(["a good", "a a bad"]))
    assert [run.class_names[i] for i in logits.argmax(axis=1)] == ["good", "bad"]
    measure.main([f"--workdir={tmp_path / 'run'}", f"--out={tmp_path / 'out'}"])
    (measured,) = json.loads((tmp_path / "out/measurements.json").read_text())
    assert measured["ed"] == pytest.approx(results["ed"], rel=1e-4)

    config.model.pretrained = str(moved)
    assert training.train_and_evaluate(config, tmp_path / "run", progress=False) == results
    with (moved / "model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(bytes(4))
    config.model.pretrained = str(moved.rename(tmp_path / "changed"))
    with pytest.raises(InputError, match="differs in the pretrained"):
        training.train_and_evaluate(config, tmp_path / "run", progress=False)


@pytest.mark.slow
def test_every_method_on_text_agrees_on_one_device_and_four(reviews, tmp_path):
    methods = {"sam.rho": 0.05, "mixup.alpha": 1, "jacobian.weight": 0.1, "model.dropout": 0}
    plain = {"optimizer.name": "sgd", "optimizer.learning_rate": 0.1, "measure.num_paths": 0}
    config = config_of("glue_bert", reviews | methods | plain | {"train.steps": 2})
    for count in (1, 4):
        experiment = prepare(config, mesh=sharding.data_mesh(jax.devices()[:count]))
        follow(experiment, storage.as_path(tmp_path / str(count)))
    one, four = (training.load_run(tmp_path / name).params for name in "14")
    assert_same(one, four, 1e-5)
    start = training.load_pretrained(reviews["model.pretrained"]).params
    moved = np.abs(one["word_embedding"]["embedding"] - start["word_embedding"]["embedding"])
    assert 1e-4 < moved.max() < 0.1


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("glue_bert", {"data.max_length": 9999}, "from 8 to 512"),
        ("glue_bert", {"ed.ends": "noise", "ed.anchored": False}, "is for images"),
        ("image_folder", {}, "glue_bert"),
        ("digits_vit", {"model.pretrained": ""}, "need a BERT"),
    ],
)
def test_settings_that_do_not_suit_text(name, overrides, message, reviews):
    with pytest.raises(InputError, match=message):
        prepare(config_of(name, reviews | overrides))


def test_a_pretrained_model_decides_the_keys_of_its_architecture(tmp_path):
    vit = checkpoints.write(tmp_path / "vit", "vit_tiny")
    keys = {"model.pretrained": vit, "model.depth": 12}
    keys["data.path"] = write_photos(tmp_path / "photos")
    given = config_of("digits_vit", keys)
    run = prepare(given)
    model = run.config.model
    stated = json.loads((tmp_path / "vit/config.json").read_text())
    assert (model.depth, model.width) == (stated["num_hidden_layers"], stated["hidden_size"])
    assert f"model.width={model.width} in place of {given.model.width}" in run.report.introduction


@pytest.fixture
def tiny_clip(tmp_path):
    return QUICK | {
        "model.pretrained": checkpoints.write(tmp_path / "clip", "clip_tiny"),
        "train.steps": 2,
        "optimizer.learning_rate": 1e-3,
        "model.dtype": "float32",
        "data.image_size": 32,
    }


@pytest.mark.slow
def test_clip_on_real_photos_with_every_shift(tiny_clip, large_data, tmp_path):
    sample = large_data("imagenet_sample")
    photos = sorted((sample / "images").iterdir())
    for photo in photos:
        (tmp_path / "data" / photo.stem).mkdir(parents=True)
        shutil.copy(photo, tmp_path / "data" / photo.stem)
    write_shifts(tmp_path / "shifts", lambda i: photos[i].read_bytes(), [p.stem for p in photos])
    overrides = tiny_clip | {
        "data.path": tmp_path / "data", "data.class_names": sample / "class_index.json",
        "data.extra_path": tmp_path / "shifts", "eval.interpolation_steps": 1,
        "eval.batch_size": 200, "eval.train_examples": 100,
    }  # fmt: skip
    config = config_of("clip_imagenet", overrides)
    results = training.train_and_evaluate(config, tmp_path / "run", progress=False)
    assert [results[f"test_{name}_examples"] for name in SHIFTS] == [1000, 200, 200, 1000, 113]
    mean = np.mean([results[f"test_{name}_accuracy"] for name in SHIFTS])
    assert results["test_extra_mean_accuracy"] == pytest.approx(mean)
    zero_shot, tuned = results["interpolation"]
    assert tuned["test_loss"] == results["test_loss"] != zero_shot["test_loss"]
    assert (tmp_path / "run/interpolation.png").exists()

    measure.main(
        [f"--pretrained={config.model.pretrained}", f"--data={tmp_path / 'data'}",
         f"--config.data.class_names={config.data.class_names}", f"--out={tmp_path / 'out'}",
         "--config.data.distinct_names=true", "--config.measure.num_paths=4",
         "--config.measure.num_nodes=41"]
    )  # fmt: skip
    (untrained,) = json.loads((tmp_path / "out/measurements.json").read_text())
    assert untrained["train_loss"] == pytest.approx(zero_shot["test_imagenet_v2_loss"], rel=1e-5)

    shutil.rmtree(tmp_path / "shifts/imagenet-a")
    config.eval.interpolation_steps = 0
    results = training.train_and_evaluate(config, tmp_path / "run", progress=False)
    assert results["absent_tests"] == ["imagenet_a"] and "test_extra_mean_accuracy" not in results


@pytest.mark.slow
@pytest.mark.parametrize(
    ("study", "expected"),
    [
        ("clip", "Absent test sets, without which"),
        ("correlation_clip", "CLIP with mixup: 27 models"),
    ],
)
def test_the_clip_studies(study, expected, tiny_clip, tmp_path, capsys):
    overrides = tiny_clip | {
        "data.path": write_photos(tmp_path / "photos", count=8), "data.class_names": "",
        "data.num_classes": 0, "eval.interpolation_steps": 0, "measure.examples": 8, "seeds": 0,
        "measure.sharpness_radii": 1e-3, "measure.adaptive_radii": 1e-3,
    }  # fmt: skip
    del overrides["optimizer.learning_rate"]
    flags = [f"--config.{key}={value}" for key, value in overrides.items()]
    sweep.main([f"--config={study}", f"--workdir={tmp_path / 'study'}", *flags])
    assert expected in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.download
def test_resnet18_with_a_new_head(tmp_path):
    overrides = {
        "model.pretrained": checkpoints.RESNET, "data.path": write_photos(tmp_path / "photos"),
        "data.image_size": 32, "train.steps": 3, "optimizer.learning_rate": 1e-4,
    }  # fmt: skip
    config = config_of("image_folder", overrides)
    mesh = sharding.data_mesh(jax.devices()[:1])
    follow(prepare(config, mesh=mesh), tmp_path / "run")
    run, start = training.load_run(tmp_path / "run"), training.load_pretrained(checkpoints.RESNET)
    assert run.params["head"]["bias"].shape == (3,) and run.config.data.mean[0] == 0.485
    assert (
        0
        < np.abs(run.params["stem_conv"]["kernel"] - start.params["stem_conv"]["kernel"]).max()
        < 1e-3
    )
    assert read_metrics(tmp_path / "run")[0]["ed_penalty"] > 0
