"""After training: `predict`, `evaluate` and `export`."""

import csv
import json

import checkpoints
import numpy as np
import pytest
from flax import traverse_util
from helpers import assert_same, tiny_config, write_photos
from PIL import Image
from safetensors.numpy import load_file
from sklearn import metrics

from ed_jax import InputError, training
from ed_jax.data.tables import headers
from experiments import cli

QUICK = {"ed.weight": 0, "measure.num_paths": 0, "eval.every": 0, "checkpoint.every": 0}
QUICK |= {"train.steps": 40, "train.batch_size": 8, "optimizer.learning_rate": 0.003}


def train(folder, **keys):
    training.train_and_evaluate(tiny_config(QUICK | keys), folder, progress=False)
    return folder


def command(name, workdir, **flags):
    cli.dispatch([name, f"--workdir={workdir}", *(f"--{key}={x}" for key, x in flags.items())])


def predict(workdir, data, out):
    command("predict", workdir, data=data, out=out)
    return list(csv.DictReader(out.read_text("utf-8").splitlines()))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """A ViT that was fine-tuned on photos, one of whose classes looks like a formula."""
    root = tmp_path_factory.mktemp("photos")
    (write_photos(root / "data", count=8) / "ant").rename(root / "data/=ant")
    source = checkpoints.write(root / "vit", "vit_tiny")
    train(root / "run", **{"data.path": root / "data", "model.pretrained": source})
    return root


def test_photos_give_the_same_predictions_after_export(photos, tmp_path):
    rows = predict(photos / "run", photos / "data", tmp_path / "p.csv")
    files = sorted((photos / "data").rglob("*.png"))
    assert [row["file"].lstrip("'") for row in rows] == [f"{f.parent.name}/{f.name}" for f in files]
    assert [row["prediction"] for row in rows] == ["'=ant"] * 8 + ["bee"] * 8 + ["cat"] * 8
    written = [
        [float(row[f"probability_{name}"]) for name in ("=ant", "bee", "cat")] for row in rows
    ]

    command("export", photos / "run", out=tmp_path / "out")
    exported = training.load_pretrained(tmp_path / "out")
    assert exported.class_names == ("=ant", "bee", "cat")
    for inputs in (files, np.stack([Image.open(file) for file in files])):
        np.testing.assert_allclose(exported.predict(inputs), written, atol=1e-6)


@pytest.mark.thorough
def test_evaluation_matches_classes_by_name(photos, tmp_path, capsys):
    other = write_photos(tmp_path / "other", ("bee", "cat"), count=3)
    (other / "cat").rename(other / "CAT")
    (other / "bee/0.png").rename(other / "CAT/9.png")
    command("evaluate", photos / "run", data=other, out=tmp_path / "e")
    assert "accuracy 83.33%" in capsys.readouterr().out
    assert (tmp_path / "e/confusion.csv").read_text().splitlines()[1:] == ["bee,2,0", "cat,1,3"]
    assert all((tmp_path / f"e/{name}.png").stat().st_size for name in ("confusion", "reliability"))

    (other / "bee").rename(other / "wasp")
    with pytest.raises(InputError, match="'wasp', which the model lacks"):
        command("evaluate", photos / "run", data=other, out=tmp_path / "e")
    small = {f"config.measure.{k}": x for k, x in dict(num_paths=2, num_nodes=4, degree=3).items()}
    command("measure", photos / "run", data=other, out=tmp_path / "m", **small)
    assert "'wasp', which the model lacks" in capsys.readouterr().out
    assert "train_accuracy" not in (tmp_path / "m/measurements.json").read_text()


def test_nothing_is_overwritten_or_left_half_written(photos, tmp_path):
    (tmp_path / "mine.csv").write_text("a,b\n")
    with pytest.raises(InputError, match="would be lost"):
        command("predict", photos / "run", data=photos / "data", out=tmp_path / "mine.csv")
    with pytest.raises(InputError, match="would be lost"):
        command("export", photos / "run", out=tmp_path)
    with pytest.raises(InputError, match="takes a photo"):
        command("predict", photos / "run", data=tmp_path / "mine.csv", out=tmp_path / "p.csv")
    (tmp_path / "z.png").write_text("no image")
    with pytest.raises(InputError, match=r"z\.png"):
        command("predict", photos / "run", data=tmp_path, out=tmp_path / "p.csv")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine.csv", "z.png"]


def test_a_table_is_encoded_as_in_training(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    size = rng.normal(50, 9, 80).round(2)
    kind = rng.choice(["a", "b"], 80)
    price = (-100 * size + 900 * (kind == "a")).round()
    lines = [
        f"{3 * i},{x},{k},{y}" for i, (x, k, y) in enumerate(zip(size, kind, price, strict=True))
    ]
    (tmp_path / "a.csv").write_text("\n".join(["id,size,kind,target", *lines]))
    run = train(
        tmp_path / "run",
        **{"data.path": tmp_path / "a.csv", "task": "regression", "train.steps": 200},
    )
    expected = training.load_run(run).predict({"kind": kind, "size": size})[:, 0]
    assert metrics.r2_score(price, expected) > 0.9

    # Fewer rows, in blocks, with other columns in another order and decimal commas.
    monkeypatch.setattr(headers, "BLOCK", 6)
    new = [f"{kind[i]};{str(size[i]).replace('.', ',')};{i}" for i in range(30)]
    (tmp_path / "new.csv").write_text("\n".join(["Kind;Size;id", *new]))
    rows = predict(run, tmp_path / "new.csv", tmp_path / "p.csv")
    assert [(row["line"], row["id"]) for row in rows] == [(str(i + 2), str(i)) for i in range(30)]
    np.testing.assert_allclose([float(row["prediction"]) for row in rows], expected[:30], rtol=1e-5)

    (tmp_path / "b.csv").write_text("\n".join(["id,size,kind,target", *lines[:9]]))
    command("evaluate", run, data=tmp_path / "b.csv", out=tmp_path / "e")
    evaluation = json.loads((tmp_path / "e/evaluation.json").read_text())
    assert evaluation["rmse"] == pytest.approx(
        metrics.root_mean_squared_error(price[:9], expected[:9]), rel=1e-3
    )
    (tmp_path / "c.csv").write_text("size,x\n1,2")
    with pytest.raises(InputError, match="one column 'kind'"):
        predict(run, tmp_path / "c.csv", tmp_path / "p.csv")

    command("export", run, out=tmp_path / "out")
    weights = traverse_util.unflatten_dict(load_file(tmp_path / "out/model.safetensors"), sep=".")
    assert_same(weights["params"], training.load_run(run).params)


def test_arrays_stream_in_every_layout(tmp_path):
    run = train(tmp_path / "run")
    images = np.random.default_rng(0).integers(256, size=(300, 8, 8, 1), dtype=np.uint8)
    images[256:] //= 255  # Alone, this part would pass for one in 0..1.
    expected = training.load_run(run).predict(images).max(1)
    np.save(tmp_path / "floats.npy", np.asfortranarray(images[..., 0].astype(">f4")))
    np.savez_compressed(
        tmp_path / "first.npz", x=images.transpose(0, 3, 1, 2) * 1.0, y=np.ones(300)
    )
    for name in ("floats.npy", "first.npz"):
        rows = predict(run, tmp_path / name, tmp_path / "p.csv")
        np.testing.assert_allclose([float(row["probability"]) for row in rows], expected, atol=1e-6)


@pytest.mark.thorough
def test_texts_and_their_tags(tmp_path):
    lines = [
        f"{text} {i},{tags}" for i in range(20) for text, tags in (("good", "a;b"), ("bad", "c"))
    ]
    (tmp_path / "a.csv").write_text("\n".join(["review,label", *lines]))
    keys = {
        "model.pretrained": checkpoints.write(tmp_path / "bert", "bert_tiny"),
        "task": "multilabel",
    }
    run = train(tmp_path / "run", **keys, **{"data.path": tmp_path / "a.csv", "train.steps": 150})
    (tmp_path / "new.txt").write_text("bad 1\n\ngood 2\n")
    (tmp_path / "new.jsonl").write_text('{"review": "bad 1"}\n\n{"review": "good 2"}')
    (tmp_path / "new.csv").write_text('review\n"bad\n1"\ngood, 2')
    rows = predict(run, tmp_path / "new.csv", tmp_path / "p.csv")
    assert [row["line"] for row in rows] == ["2", "4"]
    for name in ("new.txt", "new.jsonl"):
        rows = predict(run, tmp_path / name, tmp_path / "p.csv")
        assert [(row["line"], row["prediction"]) for row in rows] == [("1", "c"), ("3", "a;b")]
    (tmp_path / "b.csv").write_text("review,label\ngood 1,b;c\nbad 1,c")
    command("evaluate", run, data=tmp_path / "b.csv", out=tmp_path / "e")
    counts = (tmp_path / "e/confusion.csv").read_text().splitlines()[1:]
    assert counts == ["a,0,0,1,1", "b,1,0,0,1", "c,1,1,0,0"]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", ["vit_tiny", "bert_tiny", "clip_tiny", "roberta_tiny", "distilbert_tiny"]
)
def test_an_untrained_export_has_its_sources_own_tensors(name, tmp_path):
    """Their names and shapes are those that transformers wrote."""
    source = checkpoints.write(tmp_path / "source", name)
    (tmp_path / "a.csv").write_text("text,label" + "\ngood,0\nbad,1" * 9)
    data = tmp_path / "a.csv" if "bert" in name else write_photos(tmp_path / "photos")
    keys = {"train.steps": 1, "optimizer.learning_rate": 1e-30, "model.pretrained": source}
    command("export", train(tmp_path / "run", **keys, **{"data.path": data}), out=tmp_path / "out")
    before = load_file(tmp_path / "source/model.safetensors")
    after = load_file(tmp_path / "out/model.safetensors")
    assert {k: x.shape for k, x in before.items()} == {k: x.shape for k, x in after.items()}
    for key in before:
        is_new_head = name == "vit_tiny" and "classifier" in key
        if not is_new_head:
            np.testing.assert_allclose(after[key], before[key], atol=1e-20)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def transformers(torch):
    return pytest.importorskip("transformers")


def train_and_export(folder, keys):
    """Returns a briefly trained run, and the folder of its export."""
    command("export", train(folder / "run", **keys), out=folder / "out")
    return training.load_run(folder / "run"), folder / "out"


def published(*names):
    return [pytest.param(name, marks=pytest.mark.download) for name in names]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert_tiny", *published(*checkpoints.BERT_RELATIVES)])
def test_transformers_gives_an_exported_berts_predictions(name, tmp_path, transformers):
    source = name if "/" in name else checkpoints.write(tmp_path / "source", name)
    (tmp_path / "a.csv").write_text("text,label" + "\ngood,70\nbad,10" * 9)
    keys = {"data.path": tmp_path / "a.csv", "task": "regression", "model.pretrained": source}
    run, out = train_and_export(tmp_path, keys | {"model.lora_rank": 2, "train.steps": 3})

    texts = ["good", "a bad one"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(out)
    theirs = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits
    np.testing.assert_allclose(theirs.detach(), run.predict(texts), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["vit_tiny", "clip_tiny", *published(checkpoints.RESNET_50, checkpoints.DINOV2)]
)
def test_their_own_libraries_give_the_same_logits(name, tmp_path, torch, transformers):
    timm = pytest.importorskip("timm")
    is_timm = name == checkpoints.RESNET_50
    keys = {
        "data.path": write_photos(tmp_path / "photos"),
        "data.image_size": 56 if name == checkpoints.DINOV2 else 24,
        "model.lora_rank": 2 if name == checkpoints.DINOV2 else 0,
        "train.steps": 3,
        "model.pretrained": name if "/" in name else checkpoints.write(tmp_path / "source", name),
    }
    run, out = train_and_export(tmp_path, keys)
    arrays = np.random.default_rng(0).integers(256, size=(2, 48, 96, 3), dtype=np.uint8)
    images = [Image.fromarray(array) for array in arrays]
    points = run.preprocess(images)
    pixels = torch.tensor(np.asarray(points)).permute(0, 3, 1, 2)
    if not is_timm:
        processor = transformers.AutoImageProcessor.from_pretrained(out)
        their_pixels = processor(images, return_tensors="pt")["pixel_values"]
        np.testing.assert_allclose(their_pixels, pixels, atol=0.04)

    if is_timm:
        theirs = timm.create_model(f"local-dir:{out}", pretrained=True).eval()(pixels)
    elif name != "clip_tiny":
        theirs = transformers.AutoModelForImageClassification.from_pretrained(out)(pixels).logits
    else:
        clip = transformers.AutoModel.from_pretrained(out)
        features = clip.get_image_features(pixels).pooler_output
        head = {k: torch.tensor(x) for k, x in load_file(out / "head.safetensors").items()}
        theirs = torch.nn.functional.linear(torch.nn.functional.normalize(features), **head)
    np.testing.assert_allclose(theirs.detach(), run.apply(run.variables, points), atol=1e-3)


def test_configs_are_listed_and_a_dry_run_writes_nothing(tmp_path, capsys):
    cli.dispatch(["configs"])
    listed = capsys.readouterr().out
    assert "tabular" in listed and "An MLP on your own table" in listed
    assert "weights_digits" in listed
    mlp = ["--config.model.name=mlp", "--config.model.width=10", "--config.model.depth=1"]
    cli.dispatch(
        ["train", "--config=digits_vit", "--dry_run", f"--workdir={tmp_path / 'run'}", *mlp]
    )
    said = capsys.readouterr().out
    assert "400 train" in said and "Steps: 1,500. Parameters: 760." in said
    assert not (tmp_path / "run").exists()
