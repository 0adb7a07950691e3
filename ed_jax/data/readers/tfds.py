"""Prepared TensorFlow Datasets, as ArrayRecords or TFRecords, read without TensorFlow."""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import math
import os
import re
import struct
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.data.images import decode_image
from ed_jax.data.readers.rows import Row, usual_texts
from ed_jax.data.sources import ArraySource, Catalog, Source
from ed_jax.data.workers import allow_open_files

# Sets of small images, such as CIFAR's, are decoded once if a split is at most this large.
_MAX_DECODED_BYTES = 256 * 2**20


def default_data_dir() -> epath.Path:
    """Where TFDS itself would look."""
    return storage.as_path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")


def find_prepared(root: epath.Path, name: str) -> epath.Path | None:
    """The newest version's folder, given that folder, the data set's, or the data directory."""
    name, _, version = name.partition(":")
    for folder in (root / name, root) if name else (root,):
        if (folder / "dataset_info.json").exists():
            return folder
        if folder.is_dir():
            versions = [
                child
                for child in storage.visible_children(folder)
                if re.fullmatch(r"\d+\.\d+\.\d+", child.name)
                and version in ("", child.name)
                and (child / "dataset_info.json").exists()
            ]
            if versions:
                return max(versions, key=lambda child: list(map(int, child.name.split("."))))
    return None


def require_prepared(name: str) -> epath.Path:
    """A data set's folder there, or an error that says how to prepare it."""
    root = default_data_dir()
    if prepared := find_prepared(root, name):
        return prepared
    if name.startswith("imagenet2012"):
        raise InputError(
            f"ImageNet is not in {root}. To get it:\n"
            "  1. Download ILSVRC2012_img_train.tar and ILSVRC2012_img_val.tar from "
            "image-net.org into a folder DIR.\n"
            '  2. pip install "ed-jax[prepare]" && '
            "ed-jax prepare --name=imagenet2012 --manual_dir=DIR\n"
            "Or set --config.data.path to a TFDS directory, or to train/ and val/ class folders."
        )
    raise InputError(
        f'{name} is not in {root}. Run: pip install "ed-jax[prepare]" && '
        f"ed-jax prepare --name={name}, "
        "or set --config.data.path to a TFDS directory, .npz arrays or class folders."
    )


def prepare(name: str, data_dir: str | None = None, manual_dir: str | None = None) -> epath.Path:
    """Runs TFDS's own builder, unless the set is there already. Returns the version's folder."""
    root = storage.as_path(data_dir) if data_dir else default_data_dir()
    if prepared := find_prepared(root, name):
        return prepared
    if storage.is_remote(root):
        raise InputError("ArrayRecords cannot be written to a bucket; prepare locally, then copy.")
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True  # It would ask a bucket for metadata.
    try:
        builder = tfds.builder(name, data_dir=root, file_format="array_record", try_gcs=False)
        settings = tfds.download.DownloadConfig(manual_dir=manual_dir, try_download_gcs=False)
        builder.download_and_prepare(download_config=settings)
    except tfds.core.DatasetNotFoundError:
        raise InputError(f"TFDS has no data set {name!r}; check the name in its catalog.") from None
    except (AssertionError, ValueError, tfds.download.DownloadError) as error:
        raise InputError(f"Cannot prepare {name}: {' '.join(str(error).split())}") from None
    return epath.Path(builder.data_dir)


@dataclasses.dataclass(frozen=True, eq=False)
class RecordSource:
    """Serialised `tf.train.Example`s, of which one image and one label are read."""

    records: Any
    image_key: str
    label_key: str
    num_classes: int
    origin: str

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> tuple[bytes, int]:
        from google.protobuf.message import DecodeError
        from tensorflow_datasets.proto import tf_example_pb2

        try:
            record = storage.retrying(lambda: self.records[index], storage.is_remote(self.origin))
            features = tf_example_pb2.Example.FromString(record).features.feature
            image = features[self.image_key].bytes_list.value[0]
            label = features[self.label_key].int64_list.value[0]
        except (OSError, RuntimeError, ValueError, IndexError, DecodeError) as error:
            reason = " ".join(str(error).split())
            raise InputError(
                f"Cannot read {self.describe(index)} ({reason}); copy or prepare the data again."
            ) from None
        if not 0 <= label < self.num_classes:
            raise InputError(
                f"Label {label} of {self.describe(index)} is out of range; if that split has no "
                "labels, name another in data.test_split."
            )
        return image, label

    def describe(self, index: int) -> str:
        """The record's number."""
        return f"record {index} of {self.origin}"


def open_tfds(folder: epath.Path) -> Catalog:
    """Reads a prepared version's folder, in ArrayRecord or TFRecord files. Uses no network."""
    import tensorflow_datasets as tfds

    info = _read_info(folder)
    image_key = _feature(info, tfds.features.Image, 0, "image", folder)
    label_key = _feature(info, tfds.features.ClassLabel, 1, "label", folder)
    class_names = tuple(info.features[label_key].names)
    shape = info.features[image_key].shape

    def open_split(name: str) -> Source:
        records = _open_records(info.splits[name].file_instructions, info.file_format, folder)
        origin = f"the {name} split of {folder}"
        source = RecordSource(records, image_key, label_key, len(class_names), origin)
        small = None not in shape and 0 < len(source) * math.prod(shape) <= _MAX_DECODED_BYTES
        return _decode_all(source, shape[-1]) if small else source

    return Catalog(str(folder), tuple(info.splits), open_split, class_names)


def read_texts(folder: epath.Path) -> tuple[dict[str, list[Row]], tuple[str, ...]]:
    """The rows of each labelled split of a text set, and its class names."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.proto import tf_example_pb2

    info = _read_info(folder)
    label_key = _feature(info, tfds.features.ClassLabel, 1, "label", folder)
    class_names = tuple(info.features[label_key].names)
    keys = usual_texts(info.features) or (_feature(info, tfds.features.Text, 0, "text", folder),)
    splits = {}
    for name, split in info.splits.items():
        records = _open_records(split.file_instructions, info.file_format, folder)
        rows: list[Row] = []
        for index in range(len(records)):
            features = tf_example_pb2.Example.FromString(records[index]).features.feature
            label = features[label_key].int64_list.value[0]
            if label < 0 and not rows:  # Such as GLUE's test sets, whose labels are secret.
                break
            if not 0 <= label < len(class_names):
                raise InputError(f"Record {index} of {name} in {folder} has no label; remove it.")
            number = features["idx"].int64_list.value[0] if "idx" in features else index
            texts = tuple(features[key].bytes_list.value[0].decode().strip() for key in keys)
            rows.append(Row(number, texts, class_names[label]))
        if rows:
            splits[name] = sorted(rows)  # TFDS shuffles; `idx` gives the original order.
    return splits, class_names


def _read_info(folder: epath.Path) -> Any:
    import tensorflow_datasets as tfds

    try:
        return tfds.builder_from_directory(os.fspath(folder)).info
    except Exception as error:  # TFDS raises many types for damaged metadata.
        reason = " ".join(str(error).split())[:200]
        raise InputError(
            f"Cannot read the TFDS data in {folder} ({reason}); prepare it again."
        ) from None


def _feature(info: Any, kind: type, position: int, usual: str, folder: epath.Path) -> str:
    keys = [key for key, feature in info.features.items() if isinstance(feature, kind)]
    supervised = info.supervised_keys[position] if info.supervised_keys else None
    for key in (supervised, usual, *(keys if len(keys) == 1 else ())):
        if key in keys:
            return str(key)
    raise InputError(
        f"{folder} has no single {usual} among its features ({', '.join(info.features)}); "
        "use an image classification set, or a text one with a BERT as model.pretrained."
    )


def _open_records(files: list[Any], file_format: Any, folder: epath.Path) -> Any:
    name = file_format.value if file_format else "tfrecord"
    if name == "array_record":
        from array_record.python.array_record_data_source import ArrayRecordDataSource

        each = 3 if storage.is_remote(folder) else 1  # A reader keeps every shard open.
        allow_open_files(each * len(files), f"The {len(files):,} shards of {folder}")
        return ArrayRecordDataSource(files)
    if name == "tfrecord" and not storage.is_remote(folder):
        return TFRecordFiles([file.filename for file in files], [file.take for file in files])
    raise InputError(
        f"{folder} holds {name} files, which have no random access there. Copy TFRecords to a "
        "local disk, or prepare the set as ArrayRecords with ed-jax prepare."
    )


def _decode_all(source: RecordSource, channels: int) -> ArraySource:
    images, labels = [], []
    for index in range(len(source)):
        content, label = source[index]
        images.append(np.asarray(decode_image(content, source.describe(index)))[..., :channels])
        labels.append(label)
    return ArraySource(np.stack(images), np.array(labels, np.int32), source.origin)


# A record is its length (8 bytes), a checksum (4), its data, and a checksum (4).
_HEADER, _FOOTER = 12, 4
_INDEXING = threading.Lock()  # Workers are started from several threads at once.


class TFRecordFiles:
    """The records of several files in order. Each file is indexed once.

    That is when it is first read, or before the records are copied to worker processes.
    """

    def __init__(self, paths: Sequence[str], counts: Sequence[int]) -> None:
        self._paths, self._counts = list(paths), list(counts)
        self._starts = np.array([0, *itertools.accumulate(counts)])
        self._offsets: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> bytes:
        shard = int(np.searchsorted(self._starts, index, side="right")) - 1
        row = index - int(self._starts[shard])
        with open(self._paths[shard], "rb", buffering=0) as file:
            if shard not in self._offsets:
                self._offsets[shard] = self._index(file.fileno(), shard)
            start, end = self._offsets[shard][row : row + 2].tolist()
            return os.pread(file.fileno(), end - start - _HEADER - _FOOTER, start + _HEADER)

    def __getstate__(self) -> dict[str, Any]:
        def first_record(shard: int) -> None:
            with contextlib.suppress(OSError, ValueError):  # The worker that meets it says so.
                self[int(self._starts[shard])]

        with _INDEXING, concurrent.futures.ThreadPoolExecutor(32) as pool:
            unread = [i for i, count in enumerate(self._counts) if count and i not in self._offsets]
            list(pool.map(first_record, unread))
        return vars(self)

    def _index(self, descriptor: int, shard: int) -> np.ndarray:
        size, offsets = os.fstat(descriptor).st_size, [0]
        while offsets[-1] + _HEADER <= size:
            (length,) = struct.unpack("<Q", os.pread(descriptor, 8, offsets[-1]))
            offsets.append(offsets[-1] + _HEADER + length + _FOOTER)
        if offsets[-1] != size or len(offsets) - 1 != self._counts[shard]:
            raise ValueError(f"{self._paths[shard]} is cut short or damaged")
        return np.array(offsets)
