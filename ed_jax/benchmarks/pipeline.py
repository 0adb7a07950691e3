"""The speed and the memory of streaming images, beside tf.data and torchvision."""

import dataclasses
import importlib.util
import os
import pathlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from ed_jax.benchmarks import timing
from ed_jax.benchmarks.timing import Figures
from ed_jax.data import loader, workers
from ed_jax.data.datasets import load_dataset
from ed_jax.data.images import ImagePipeline
from ed_jax.data.loader import Batches
from ed_jax.data.readers.folders import open_folders
from ed_jax.data.spec import DataSpec
from ed_jax.storage import as_path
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
    batches = loader.train_batches(
        train, pipeline, sharding.by_row(mesh), batch_size=batch_size, seed=0, steps=steps
    )
    next(batches)  # Imports and the first read are not timed.
    start = time.perf_counter()
    count = sum(len(batch["labels"].block_until_ready()) for batch in batches)
    return {"images": len(train), "images_per_second": count / (time.perf_counter() - start)}


def worker_memory(mib: int) -> Figures:
    """The private memory of a data worker that has read all of an array of this size, on Linux."""
    array = np.ones((mib, 2**20), np.uint8)

    def read(number: int) -> float:
        array.max()
        status = pathlib.Path("/proc/self/status").read_text()
        return int(status.partition("RssAnon:")[2].split()[0]) / 2**10

    return {"array_mib": mib, "worker_mib": max(workers.prefetch(read, 2, workers=1))}


IMAGES, _BATCH = 200, 50
PEERS = {"tf.data": "tensorflow", "torchvision": "torchvision"}
Pass = Callable[[], Any]


def compare(root: pathlib.Path, recipe: ImagePipeline, rounds: int) -> dict[str, Any]:
    """Each contender's time for a pass over a folder of `IMAGES`. It pins its process to a core."""
    if hasattr(os, "sched_setaffinity"):
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), [min(os.sched_getaffinity(0))])
    source = open_folders(as_path(root)).open("train")
    files, rows = [source.describe(i) for i in range(len(source))], []

    def ours(pipeline: ImagePipeline) -> Pass:
        batches = Batches(source, pipeline, _BATCH, np.arange(_BATCH))
        return lambda: [batches.for_training(0, step) for step in range(-(-len(source) // _BATCH))]

    cases = {"the recipe": recipe, "its crop alone": dataclasses.replace(recipe, randaugment_ops=0)}
    for case, pipeline in cases.items():
        passes = {"ed_jax": ours(pipeline)}
        for name, build in (("tf.data", _tf_data), ("torchvision", _torchvision)):
            if importlib.util.find_spec(PEERS[name]):
                passes[name] = build(files, pipeline)
        contenders = {name: timing.Contender(run) for name, run in passes.items()}
        rows += timing.rows(case, contenders, timing.race(contenders, timing.Budget(rounds)))
    return {
        "rows": [row | {"images_per_second": 1e3 * IMAGES / row["milliseconds"]} for row in rows]
    }


def _torchvision(files: list[str], pipeline: ImagePipeline) -> Pass:
    """Its fastest form: uint8 tensors to crop, and Pillow's images for its own RandAugment."""
    import torch
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    torch.set_num_threads(1)
    augment, rng = v2.RandAugment(pipeline.randaugment_ops, magnitude=30), np.random.default_rng(0)

    def read(file: str) -> Any:
        image = decode_image(file, "RGB")
        left, top, right, bottom = map(int, pipeline.random_box(image.shape[:0:-1], rng))
        image = v2.functional.resize(image[:, top:bottom, left:right], [pipeline.size] * 2)
        if pipeline.randaugment_ops:
            image = v2.functional.pil_to_tensor(augment(v2.functional.to_pil_image(image)))
        return image

    starts = range(0, len(files), _BATCH)
    return lambda: [torch.stack([read(x) for x in files[i : i + _BATCH]]) for i in starts]


def _tf_data(files: list[str], pipeline: ImagePipeline) -> Pass:
    """It decodes only the crop, and resizes without antialiasing, as big_vision does."""
    import tensorflow as tf

    operations = _tf_operations(tf, pipeline.size)

    def read(file: Any) -> Any:
        content = tf.io.read_file(file)
        corner, size, _ = tf.image.sample_distorted_bounding_box(
            tf.image.extract_jpeg_shape(content),
            tf.zeros((0, 0, 4)),
            area_range=(pipeline.min_area, 1),
            min_object_covered=0.0,
            use_image_if_no_bounding_boxes=True,
        )
        crop = tf.image.decode_and_crop_jpeg(content, tf.concat([corner[:2], size[:2]], 0), 3)
        image = tf.cast(tf.image.resize(crop, [pipeline.size] * 2), tf.uint8)
        for _ in range(pipeline.randaugment_ops):
            choice = tf.random.uniform((), 0, len(operations), tf.int32)
            branches = [lambda f=f, x=image: tf.saturate_cast(f(x), tf.uint8) for f in operations]
            image = tf.ensure_shape(tf.switch_case(choice, branches), image.shape)
        return image

    data = tf.data.Dataset.from_tensor_slices(files).map(read).batch(_BATCH)
    return lambda: list(data.as_numpy_iterator())


def _tf_operations(tf: Any, side: int) -> list[Callable[[Any], Any]]:
    """The work of `randaugment.OPERATIONS` at magnitude 10, in TensorFlow's own operations."""

    def real(x: Any) -> Any:
        return tf.cast(x, tf.float32)

    def away_from(other: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda x: 1.9 * real(x) - 0.9 * other(real(x))

    def warp(*matrix: float) -> Callable[[Any], Any]:
        options = {"output_shape": (side, side), "fill_value": 128.0, "interpolation": "NEAREST"}
        return lambda x: tf.raw_ops.ImageProjectiveTransformV3(
            images=x[None], transforms=tf.constant([[*matrix, 0, 0]], tf.float32), **options
        )[0]

    def autocontrast(x: Any) -> Any:
        low, high = real(tf.reduce_min(x, (0, 1))), real(tf.reduce_max(x, (0, 1)))
        return (real(x) - low) * (255 / tf.maximum(high - low, 1))

    def equalize(x: Any) -> Any:
        channels = tf.unstack(tf.cast(x, tf.int32), axis=-1)
        tables = (255 * tf.cumsum(tf.math.bincount(c, minlength=256)) // side**2 for c in channels)
        return tf.stack(list(map(tf.gather, tables, channels)), axis=-1)

    smooth = np.tile(np.array([1, 1, 1, 1, 5, 1, 1, 1, 1], "f4").reshape(3, 3, 1, 1) / 13, (3, 1))
    hole = np.zeros((side, side, 1), bool)
    hole[:80, :80] = True
    return [
        autocontrast,
        equalize,
        lambda x: 255 - x,
        warp(0.87, -0.5, 70, 0.5, 0.87, -41),
        lambda x: tf.bitwise.bitwise_and(x, 0xF0),
        lambda x: tf.where(x <= 255, x, 255 - x),
        lambda x: tf.where(x < 128, x + 110, x),
        away_from(tf.image.rgb_to_grayscale),
        away_from(tf.reduce_mean),
        lambda x: 1.9 * real(x),
        away_from(lambda x: tf.nn.depthwise_conv2d(x[None], smooth, (1,) * 4, "SAME")[0]),
        warp(1, 0.3, 0, 0, 1, 0),
        warp(1, 0, 0, 0.3, 1, 0),
        warp(1, 0, 100, 0, 1, 0),
        warp(1, 0, 0, 0, 1, 100),
        lambda x: tf.where(hole, np.uint8(128), x),
    ]
