"""The speed and the memory of streaming images, beside tf.data and torchvision."""

import dataclasses
import importlib.util
import math
import os
import pathlib
import time

import numpy as np
from PIL import Image

from ed_jax.data import loader, workers
from ed_jax.data.datasets import load_dataset
from ed_jax.data.images import ImagePipeline
from ed_jax.data.loader import Batches
from ed_jax.data.readers.folders import open_folders
from ed_jax.data.spec import DataSpec
from ed_jax.storage import as_path
from ed_jax.training import sharding

from . import pipeline_peers, timing

NUM_IMAGES = 200  # The size of the folder that `compare` reads.
PEER_PACKAGES = {"tf.data": "tensorflow", "torchvision": "torchvision"}
_BATCH_SIZE = 50
_NUM_DISTINCT_PHOTOS = 100
_NUM_CLASSES = 10


def write_photos(root: pathlib.Path, count: int) -> pathlib.Path:
    """Writes class folders of 500×375 JPEGs, a usual size in ImageNet.

    They are crops of scikit-learn's two sample photos; all after the first 100 are hard links.
    """
    from sklearn.datasets import load_sample_images

    photos = load_sample_images().images
    rng = np.random.default_rng(0)
    paths = [root / f"class_{i % _NUM_CLASSES}" / f"{i}.jpg" for i in range(count)]
    for i, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if i >= _NUM_DISTINCT_PHOTOS:
            os.link(paths[i % _NUM_DISTINCT_PHOTOS], path)
            continue
        photo = photos[i % len(photos)]
        top, left = rng.integers(np.subtract(photo.shape[:2], (375, 500)))
        Image.fromarray(photo[top : top + 375, left : left + 500]).save(path, quality=95)
    return root


def stream_epoch(root: pathlib.Path, pipeline: ImagePipeline) -> timing.Figures:
    """Puts one epoch of a folder on the devices, with one thread reading and no model."""
    mesh = sharding.data_mesh()
    batch_size = 8 * mesh.size
    dataset = load_dataset(DataSpec(path=str(root), test_split="train", validation_fraction=0))
    train = dataset.splits["train"]
    steps = range(max(len(train) // batch_size, 2))
    batches = loader.train_batches(
        train, pipeline, sharding.by_row(mesh), batch_size=batch_size, seed=0, steps=steps
    )
    next(batches)  # Imports and the first read are not timed.
    start = time.perf_counter()
    count = sum(len(batch["labels"].block_until_ready()) for batch in batches)
    return {"images": len(train), "images_per_second": count / (time.perf_counter() - start)}


def worker_memory(mib: int) -> timing.Figures:
    """Measures the private memory of a data worker that has read a whole array, on Linux."""
    array = np.ones((mib, 2**20), np.uint8)

    def private_mib_after_reading(batch_number: int) -> float:
        array.max()
        status = pathlib.Path("/proc/self/status").read_text()
        return int(status.partition("RssAnon:")[2].split()[0]) / 2**10

    readings = workers.prefetch(private_mib_after_reading, 2, workers=1)
    return {"array_mib": mib, "worker_mib": max(readings)}


def compare(root: pathlib.Path, recipe: ImagePipeline, rounds: int) -> list[timing.TimingRow]:
    """Times a pass of each contender over a folder of `NUM_IMAGES` photos.

    It pins its process to one core, so call it in a fresh one.
    """
    _pin_to_one_core()
    source = open_folders(as_path(root)).open("train")
    files = [source.describe(i) for i in range(len(source))]
    num_batches = math.ceil(len(source) / _BATCH_SIZE)

    def library_pass(pipeline: ImagePipeline) -> pipeline_peers.Pass:
        batches = Batches(source, pipeline, _BATCH_SIZE, np.arange(_BATCH_SIZE))
        return lambda: [batches.for_training(0, step) for step in range(num_batches)]

    cases = {"the recipe": recipe, "its crop alone": dataclasses.replace(recipe, randaugment_ops=0)}
    peers = {"tf.data": pipeline_peers.tf_data_pass, "torchvision": pipeline_peers.torchvision_pass}
    rows = []
    for case, pipeline in cases.items():
        contenders = {"ed_jax": timing.Contender(library_pass(pipeline))}
        for name, build_pass in peers.items():
            if importlib.util.find_spec(PEER_PACKAGES[name]):
                contenders[name] = timing.Contender(build_pass(files, pipeline, _BATCH_SIZE))
        times = timing.race(contenders, timing.RaceLength(rounds))
        rows += timing.rows(case, contenders, times)
    for row in rows:
        row["images_per_second"] = 1e3 * NUM_IMAGES / row["milliseconds"]
    return rows


def _pin_to_one_core() -> None:
    if hasattr(os, "sched_setaffinity"):
        core = min(os.sched_getaffinity(0))
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), [core])
