"""The speed and the memory of streaming images."""

import os
import pathlib
import time

import numpy as np
from PIL import Image

from ed_jax.benchmarks.process import Figures
from ed_jax.data.datasets import DataSpec, load_dataset
from ed_jax.data.transforms import loading
from ed_jax.data.transforms.images import ImagePipeline
from ed_jax.training import sharding

_DISTINCT, _CLASSES = 100, 10


def write_photos(root: pathlib.Path, count: int) -> pathlib.Path:
    """Class folders of 500×375 JPEGs, a usual size in ImageNet.

    They are crops of scikit-learn's two sample photos; all after the first 100 are hard links.
    """
    from sklearn.datasets import load_sample_images

    photos, rng = load_sample_images().images, np.random.default_rng(0)
    paths = [root / f"class_{i % _CLASSES}" / f"{i}.jpg" for i in range(count)]
    for i, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if i >= _DISTINCT:
            os.link(paths[i % _DISTINCT], path)
            continue
        photo = photos[i % len(photos)]
        top, left = rng.integers(np.subtract(photo.shape[:2], (375, 500)))
        Image.fromarray(photo[top : top + 375, left : left + 500]).save(path, quality=95)
    return root


def stream_epoch(root: pathlib.Path, pipeline: ImagePipeline) -> Figures:
    """Puts one epoch of a folder on the devices, with one thread reading and no model."""
    mesh = sharding.data_mesh()
    batch_size = 8 * mesh.size
    dataset = load_dataset(DataSpec(path=str(root), test_split="train", validation_fraction=0))
    train = dataset.splits["train"]
    steps = range(max(len(train) // batch_size, 2))
    batches = loading.train_batches(
        train, pipeline, sharding.by_row(mesh), batch_size=batch_size, seed=0, steps=steps
    )
    next(batches)  # Imports and the first read are not timed.
    start = time.perf_counter()
    count = sum(len(batch["labels"].block_until_ready()) for batch in batches)
    return {"images": len(train), "images_per_second": count / (time.perf_counter() - start)}
