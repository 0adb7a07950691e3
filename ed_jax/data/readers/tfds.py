"""Prepared TensorFlow Datasets, as ArrayRecords or TFRecords, read without TensorFlow."""

import dataclasses
import math
import os
import re
from typing import Any

import numpy as np
from etils import epath

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.data.images import decode_image
from ed_jax.data.readers.rows import Row, usual_texts
from ed_jax.data.readers.tfrecords import TFRecordFiles
from ed_jax.data.sources import ArraySource, Catalog, Source
from ed_jax.data.workers import allow_open_files

# Sets of small images, such as CIFAR's, are decoded once if a split is at most this large.
_MAX_DECODED_BYTES = 256 * 2**20
# The places of the input and of the label in a data set's `supervised_keys`.
_INPUT = 0
_LABEL = 1


def default_data_dir() -> epath.Path:
    """Returns the directory in which TFDS itself would look for data."""
    return storage.as_path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")


def find_prepared(root: epath.Path, name: str) -> epath.Path | None:
    """Finds a prepared version's folder, given that folder, the data set's, or the data directory.

    The newest version is taken, unless `name` ends in one, as `cifar10:3.0.2` does.
    """
    name, _, version = name.partition(":")
    candidates = [root / name, root] if name else [root]
    for folder in candidates:
        if _is_prepared(folder):
            return folder
        if not folder.is_dir():
            continue
        versions = [
            child
            for child in storage.visible_children(folder)
            if re.fullmatch(r"\d+\.\d+\.\d+", child.name)
            and version in ("", child.name)
            and _is_prepared(child)
        ]
        if versions:
            return max(versions, key=_version_numbers)
    return None


def _is_prepared(folder: epath.Path) -> bool:
    return (folder / "dataset_info.json").exists()


def _version_numbers(folder: epath.Path) -> list[int]:
    return [int(number) for number in folder.name.split(".")]


def require_prepared(name: str) -> epath.Path:
    """Finds a data set in TFDS's default directory, or raises an error on how to prepare it."""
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
        """Names an example by its record's number."""
        return f"record {index} of {self.origin}"


def open_tfds(folder: epath.Path) -> Catalog:
    """Reads a prepared version's folder, in ArrayRecord or TFRecord files. Uses no network."""
    import tensorflow_datasets as tfds

    info = _read_info(folder)
    image_key = _find_feature(info, tfds.features.Image, _INPUT, "image", folder)
    label_key = _find_feature(info, tfds.features.ClassLabel, _LABEL, "label", folder)
    class_names = tuple(info.features[label_key].names)
    shape = info.features[image_key].shape

    def open_split(name: str) -> Source:
        records = _open_records(info.splits[name].file_instructions, info.file_format, folder)
        origin = f"the {name} split of {folder}"
        source = RecordSource(records, image_key, label_key, len(class_names), origin)
        has_fixed_shape = None not in shape
        if has_fixed_shape and 0 < len(source) * math.prod(shape) <= _MAX_DECODED_BYTES:
            return _decode_all(source, channels=shape[-1])
        return source

    return Catalog(str(folder), tuple(info.splits), open_split, class_names)


def read_texts(folder: epath.Path) -> tuple[dict[str, list[Row]], tuple[str, ...]]:
    """Reads the rows of each labelled split of a text set, and its class names."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.proto import tf_example_pb2

    info = _read_info(folder)
    label_key = _find_feature(info, tfds.features.ClassLabel, _LABEL, "label", folder)
    class_names = tuple(info.features[label_key].names)
    text_keys = usual_texts(info.features)
    if not text_keys:
        text_keys = (_find_feature(info, tfds.features.Text, _INPUT, "text", folder),)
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
            texts = tuple(features[key].bytes_list.value[0].decode().strip() for key in text_keys)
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


def _find_feature(info: Any, kind: type, position: int, usual: str, folder: epath.Path) -> str:
    """Returns the key of a feature of this kind: the supervised one, the usual one or the only one.

    `position` is its place in the data set's `supervised_keys`.
    """
    keys = [key for key, feature in info.features.items() if isinstance(feature, kind)]
    supervised = info.supervised_keys[position] if info.supervised_keys else None
    for key in (supervised, usual):
        if key in keys:
            return str(key)
    if len(keys) == 1:
        return str(keys[0])
    raise InputError(
        f"{folder} has no single {usual} among its features ({', '.join(info.features)}); "
        "use an image classification set, or a text one with a BERT as model.pretrained."
    )


def _open_records(files: list[Any], file_format: Any, folder: epath.Path) -> Any:
    """Opens a split's shards as one sequence of serialised records."""
    name = file_format.value if file_format else "tfrecord"
    if name == "array_record":
        from array_record.python.array_record_data_source import ArrayRecordDataSource

        # A reader keeps every shard open.
        files_per_shard = 3 if storage.is_remote(folder) else 1
        allow_open_files(files_per_shard * len(files), f"The {len(files):,} shards of {folder}")
        return ArrayRecordDataSource(files)
    if name == "tfrecord" and not storage.is_remote(folder):
        return TFRecordFiles([file.filename for file in files], [file.take for file in files])
    raise InputError(
        f"{folder} holds {name} files, which have no random access there. Copy TFRecords to a "
        "local disk, or prepare the set as ArrayRecords with ed-jax prepare."
    )


def _decode_all(source: RecordSource, channels: int) -> ArraySource:
    images = []
    labels = []
    for index in range(len(source)):
        content, label = source[index]
        rgb = np.asarray(decode_image(content, source.describe(index)))
        images.append(rgb[..., :channels])
        labels.append(label)
    return ArraySource(np.stack(images), np.array(labels, np.int32), source.origin)
