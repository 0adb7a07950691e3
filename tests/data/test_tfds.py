"""TFDS data sets in both file formats, read without TensorFlow or the network."""

import io
import json
import pathlib
import subprocess
import sys
import tarfile

import numpy as np
import pytest
from helpers import TFDS_PIXELS, finish, flags, logged_steps, start, write_tfds

from ed_jax import InputError, training
from ed_jax.data.datasets import load_dataset
from ed_jax.data.images import ImagePipeline
from ed_jax.data.sources import ArraySource
from ed_jax.data.spec import DataSpec


def read_all(source):
    examples = [ImagePipeline().read(source, i) for i in range(len(source))]
    images, labels = zip(*examples, strict=True)
    return np.stack(images), list(labels)


@pytest.mark.parametrize("file_format", ["array_record", "tfrecord"])
@pytest.mark.parametrize("shape", [(None, None, 3), (6, 6, 3)])
def test_reads_every_record(tmp_path, file_format, shape):
    write_tfds(tmp_path, file_format, shape)
    dataset = load_dataset(DataSpec(name="toy", path=str(tmp_path), validation_fraction=0))
    images, labels = read_all(dataset.splits["train"])
    np.testing.assert_array_equal(images, TFDS_PIXELS[:10])
    assert labels == [i % 3 for i in range(10)] and dataset.class_names == ("a", "b", "c")
    assert isinstance(dataset.splits["test"], ArraySource) == (None not in shape)


def test_the_newest_version_is_found_from_any_level(tmp_path, monkeypatch):
    write_tfds(tmp_path, "array_record", version="1.9.0", labels=[0] * 14)
    newest = write_tfds(tmp_path, "array_record", version="1.10.0")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    for path in ("", tmp_path, newest.parent, newest):
        test = load_dataset(DataSpec(name="toy", path=str(path))).splits["test"]
        assert read_all(test)[1] == [1, 2, 0, 1]
    assert read_all(load_dataset(DataSpec(name="toy:1.9.0")).splits["test"])[1] == [0] * 4


@pytest.mark.parametrize("file_format", ["array_record", "tfrecord"])
def test_damage_is_named(tmp_path, file_format):
    folder = write_tfds(tmp_path, file_format, labels=[0] * 10 + [-1] * 4)
    spec = DataSpec(path=str(folder))
    with pytest.raises(InputError, match=r"Label -1 of record 0 of the test split"):
        load_dataset(spec)
    shard = next(folder.glob("toy-train*00001-of*"))
    shard.write_bytes(shard.read_bytes()[:100])
    with pytest.raises(InputError, match=r"Cannot read record \d+ of the train split"):
        load_dataset(spec)
    (folder / "dataset_info.json").write_text("{")
    with pytest.raises(InputError, match="Cannot read the TFDS data"):
        load_dataset(spec)


@pytest.mark.thorough
def test_reading_needs_no_tensorflow_and_works_in_workers(tmp_path):
    script = tmp_path / "main.py"
    script.write_text(f"""
import functools, sys, numpy as np
class NoTensorFlow:
    def find_spec(self, name, *args):
        if name == "tensorflow":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, NoTensorFlow())
from ed_jax.data import datasets, images, loader, workers
if __name__ == "__main__":
    spec = datasets.DataSpec(path={str(write_tfds(tmp_path, "array_record"))!r})
    source = datasets.load_dataset(spec).splits["train"]
    plan = loader.Batches(source, images.ImagePipeline(4), 3, np.arange(3))
    read = functools.partial(plan.for_training, 0)
    for step, batch in enumerate(workers.prefetch(read, 3, 1)):
        print((batch["inputs"] == read(step)["inputs"]).all())
""")
    assert subprocess.check_output([sys.executable, script], timeout=300).split() == [b"True"] * 3


def write_imagenet_archives(photos, folder):
    """Writes archives laid out as ImageNet's, with every photo to train on and 13 to validate."""
    import tensorflow_datasets as tfds

    def archive(members):
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w") as tar:
            for name, content in members.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                tar.addfile(entry, io.BytesIO(content))
        return buffer.getvalue()

    train = {f"{wnid}.tar": archive({f"{wnid}_1.JPEG": data}) for wnid, data in photos.items()}
    (folder / "ILSVRC2012_img_train.tar").write_bytes(archive(train))
    # The builder labels validation images by their position in this list.
    labels = pathlib.Path(tfds.core.tfds_path()).glob("datasets/imagenet2012/*validation_labels*")
    wnids = next(labels).read_text().split()[:13]
    validation = {f"ILSVRC2012_val_{i + 1:08d}.JPEG": photos[w] for i, w in enumerate(wnids)}
    (folder / "ILSVRC2012_img_val.tar").write_bytes(archive(validation))


@pytest.mark.slow
@pytest.mark.parametrize(("form", "depth"), [("tfds", 12), ("folders", 1)])
@pytest.mark.optimized
def test_the_imagenet_recipe_trains_evaluates_and_resumes(large_data, tmp_path, form, depth):
    photos = {
        p.stem: p.read_bytes() for p in sorted(large_data("imagenet_sample").glob("images/*"))
    }
    data = tmp_path / "data"
    if form == "tfds":
        pytest.importorskip("tensorflow", reason='needs pip install "ed-jax[prepare]"')
        write_imagenet_archives(photos, tmp_path)
        arguments = ["--name=imagenet2012", f"--manual_dir={tmp_path}", f"--data_dir={data}"]
        finish(start(arguments, module="experiments.prepare"))
    else:
        for split, wnids in {"train": list(photos), "val": list(photos)[::77]}.items():
            for wnid in wnids:
                (data / split / wnid).mkdir(parents=True)
                (data / split / wnid / f"{wnid}_1.JPEG").write_bytes(photos[wnid])
    overrides = {
        "data.path": data, "data.train_split": "train[:17]", "train.batch_size": 4,
        "measure.num_paths": 2, "measure.num_nodes": 4, "measure.degree": 3, "model.depth": depth,
    }  # fmt: skip
    run = tmp_path / "run"
    arguments = ["--config=configs/imagenet_vits.py", f"--workdir={run}", *flags(overrides)]
    finish(start([*arguments, "--config.train.steps=2"]))
    assert "Resuming from step 2" in finish(start([*arguments, "--config.train.steps=3"]))

    results = json.loads((run / "results.json").read_text())
    assert logged_steps(run) == [2, 3] and results["test_examples"] == 13
    assert results["parameters"] == 22_122_472 - (12 - depth) * 1_774_464 and results["ed"] > 0
    assert json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["ed_penalty"] > 0
    before, after = training.load_run(run, 2), training.load_run(run, 3)
    assert after.class_names == tuple(photos)
    kernels = [r.params["block_0"]["query"]["kernel"] for r in (before, after)]
    assert (kernels[0] != kernels[1]).any()
