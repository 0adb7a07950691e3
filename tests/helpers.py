"""Small runs and small files for the tests."""

import io
import json
import os
import pathlib
import socket
import struct
import subprocess
import sys
import time

import jax
import numpy as np
from PIL import Image

from ed_jax import training
from ed_jax.runs.log import read_metrics
from ed_jax.tasks.build import build_task
from ed_jax.training import step

ROOT = pathlib.Path(__file__).parents[1]
TIMINGS = ("examples_per_second", "data_wait_fraction")
# An MLP on the digits, which compiles and trains in a moment.
TINY = {
    "model.name": "mlp", "model.width": 16, "model.depth": 1, "train.steps": 12,
    "train.batch_size": 48, "optimizer.warmup_steps": 2, "optimizer.learning_rate": 0.01,
    "ed.weight": 1.0, "measure.num_paths": 4, "measure.num_nodes": 8, "measure.degree": 3,
    "eval.every": 6, "log.every": 3, "checkpoint.every": 4,
}  # fmt: skip


def tiny_config(overrides=None):
    return training.override(training.load_config("digits_vit"), TINY | (overrides or {}))


def build_plan(config, num_classes, mesh):
    return step.build_plan(config, build_task(config, num_classes), mesh)


def flags(overrides):
    return [f"--config.{key}={value}" for key, value in overrides.items()]


def tiny_flags(overrides=None):
    return ["--config=digits_vit", *flags(TINY | (overrides or {}))]


def start(arguments, *, module="experiments.train", devices=1, env=None, **options):
    """Starts a command in its own process group, with its output in one pipe."""
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)} | (env or {})
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, arguments)],
        cwd=ROOT, env=env, text=True, start_new_session=True,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options,
    )  # fmt: skip


def start_hosts(arguments, workdirs, devices=2, envs=({}, {}), **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    cluster = [f"--coordinator={address}", "--num_processes=2"]
    return [
        start(
            [*arguments, *cluster, f"--process_id={i}", f"--workdir={workdir}"],
            devices=devices,
            env=env,
            **options,
        )
        for i, (workdir, env) in enumerate(zip(workdirs, envs, strict=True))
    ]


def finish(process, status=0, timeout=900):
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, output
    assert "Traceback" not in output, output
    return output


def wait_for(condition, *processes, timeout=600, every=0.02):
    deadline = time.monotonic() + timeout
    while not condition():
        for process in processes:
            assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(every)


def logged_steps(workdir):
    return [row["step"] for row in read_metrics(workdir)]


def log_without_timings(workdir):
    """Every line of `metrics.jsonl`, each of which must be whole."""
    rows = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    return [{k: v for k, v in row.items() if k not in TIMINGS} for row in rows]


def assert_same(first, second, atol=0.0):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=atol), first, second)


def assert_same_run(first, second):
    assert_same(training.load_run(first).variables, training.load_run(second).variables)
    assert log_without_timings(first) == log_without_timings(second)
    assert (first / "results.json").read_text() == (second / "results.json").read_text()


def snapshot(folder):
    return {p: (p.stat().st_mtime_ns, p.read_bytes()) for p in folder.rglob("*") if p.is_file()}


class Bytes:
    """A tokenizer that hides no difference between texts."""

    def encode(self, texts):
        padded = ["|".join(text).encode().ljust(2000) for text in texts]
        return np.array([list(text) for text in padded]), 0


def encode(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def write_photos(root, classes=("ant", "bee", "cat"), count=6, size=(20, 14)):
    """Noisy images whose strongest colour channel is their class's."""
    rng = np.random.default_rng(0)
    for name in classes:
        (root / name).mkdir(parents=True)
        for i in range(count):
            pixels = rng.integers(0, 100, (size[1], size[0], 3), np.uint8)
            pixels[..., "abc".index(name[0])] += 150
            Image.fromarray(pixels).save(root / name / f"{i}.png")
    return root


TFDS_PIXELS = np.random.default_rng(0).integers(0, 256, (14, 6, 6, 3), np.uint8)


def write_tfds(root, file_format, shape=(None, None, 3), version="1.0.0", labels=None):
    """A set named `toy`, with TFDS's own metadata: 10 images in two shards, and 4 to test."""
    import tensorflow_datasets as tfds
    from array_record.python.array_record_module import ArrayRecordWriter
    from tensorflow_datasets.proto import tf_example_pb2

    folder = root / "toy" / version
    folder.mkdir(parents=True)
    shards = {"train": [range(7), range(7, 10)], "test": [range(10, 14)]}
    for split, parts in shards.items():
        for number, part in enumerate(parts):
            records = []
            for i in part:
                example = tf_example_pb2.Example()
                feature = example.features.feature
                feature["photo"].bytes_list.value.append(encode(Image.fromarray(TFDS_PIXELS[i])))
                feature["kind"].int64_list.value.append(labels[i] if labels else i % 3)
                records.append(example.SerializeToString())
            path = folder / f"toy-{split}.{file_format}-{number:05d}-of-{len(parts):05d}"
            if file_format == "tfrecord":
                path.write_bytes(
                    b"".join(struct.pack("<Q4x", len(r)) + r + bytes(4) for r in records)
                )
            else:
                writer = ArrayRecordWriter(str(path), "group_size:1")
                for record in records:
                    writer.write(record)
                writer.close()
    features = {
        "photo": tfds.features.Image(shape=shape),
        "kind": tfds.features.ClassLabel(names="abc"),
    }
    tfds.features.FeaturesDict(features).save_config(str(folder))
    splits = [
        {"name": s, "shardLengths": [str(len(p)) for p in parts]} for s, parts in shards.items()
    ]
    info = {"name": "toy", "version": version, "fileFormat": file_format, "splits": splits}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    return folder
