"""Arrays and `.npz` files as users save them: brought into one form, or refused as ambiguous."""

import collections
import contextlib
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from ed_jax import storage
from ed_jax.core.errors import InputError, check_choice
from ed_jax.data import targets
from ed_jax.data.readers.array_labels import are_withheld, flatten_labels, number_labels
from ed_jax.data.readers.folders import split_in, words_in
from ed_jax.data.sources import ArraySource, Catalog, few, standard_split_name

_CHANNELS = (1, 3, 4)
_INPUT_KEYS = ("images", "image", "imgs", "img", "x", "inputs", "data", "features")
_LABEL_KEYS = ("labels", "label", "y", "targets", "target")
_HELD_OUT = ("validation", "test")


class _Shard(NamedTuple):
    """The part of a split that one file holds. `where` names it in messages."""

    where: str
    inputs: np.ndarray
    labels: np.ndarray


def check_pair(
    inputs: np.ndarray, labels: np.ndarray, where: str, layout: str = "auto"
) -> tuple[np.ndarray, np.ndarray]:
    """Returns inputs `[n, features]` or `[n, height, width, channels]`, and labels `[n]`."""
    if inputs.dtype.kind not in "biuf" or inputs.ndim not in (2, 3, 4) or not inputs.size:
        raise InputError(
            f"{where}: the inputs are {inputs.dtype}{list(inputs.shape)}; they must be numbers, "
            "as [n, height, width, channels], [n, height, width] or [n, features]."
        )
    labels = flatten_labels(labels, len(inputs), where)
    if len(labels) != len(inputs):
        raise InputError(
            f"{where}: {len(inputs)} inputs but {len(labels)} labels; they must match."
        )
    if inputs.dtype.kind == "f":
        finite = np.isfinite(inputs).reshape(len(inputs), -1).all(axis=1)
        if not finite.all():
            raise InputError(
                f"{where}: input {finite.argmin()} holds NaN or infinite values "
                f"({(~finite).sum()} in all do); mend or remove them."
            )
    return _channels_last(inputs, where, layout), labels


def _channels_last(inputs: np.ndarray, where: str, layout: str) -> np.ndarray:
    check_choice("data.layout", layout, ("auto", "NHWC", "NCHW"))
    if inputs.ndim == 2:
        return inputs
    if inputs.ndim == 3:
        return inputs[..., None]
    if layout == "auto":
        could_be_first = inputs.shape[1] in _CHANNELS
        could_be_last = inputs.shape[3] in _CHANNELS
        if could_be_first == could_be_last:
            raise InputError(
                f"{where}: cannot tell which axis of {list(inputs.shape)} holds the channels; "
                "set data.layout to NHWC or NCHW."
            )
        layout = "NCHW" if could_be_first else "NHWC"
    return inputs.transpose(0, 2, 3, 1) if layout == "NCHW" else inputs


def unify_inputs(
    shards: Sequence[np.ndarray], wheres: Sequence[str], pixel_range: tuple[float, ...] = ()
) -> list[np.ndarray]:
    """Brings the inputs of all shards to one type and scale.

    Images become uint8 where that loses nothing, and otherwise float32 with white at 1.
    Rows of features are not pixels, and keep their values.
    """
    for shard, where in zip(shards, wheres, strict=True):
        if shard.shape[1:] != shards[0].shape[1:]:
            raise InputError(
                f"{where} has inputs of shape {list(shard.shape[1:])}, but {wheres[0]} has "
                f"{list(shards[0].shape[1:])}; all must be alike."
            )
    if shards[0].ndim == 2:
        return [shard.astype(np.promote_types(shard.dtype, np.float32)) for shard in shards]
    if not pixel_range and all(shard.dtype == np.uint8 for shard in shards):
        return list(shards)
    ranges = pixel_ranges(shards, wheres, pixel_range)
    scaled = [
        (shard.astype(np.float32) - black) / (white - black)
        for shard, (black, white) in zip(shards, ranges, strict=True)
    ]
    if all(_fits_uint8(images) for images in scaled):
        return [np.round(255 * images).astype(np.uint8) for images in scaled]
    return scaled


def _fits_uint8(images: np.ndarray) -> bool:
    error = np.abs(255 * images - np.clip(np.round(255 * images), 0, 255)).max()
    return bool(error < 0.07)  # This is float16's rounding, in units of 1/255.


def pixel_ranges(
    shards: Sequence[np.ndarray], wheres: Sequence[str], pixel_range: tuple[float, ...]
) -> list[tuple[float, ...]]:
    """Returns the values of black and white in each shard: `pixel_range`, if that is set."""
    if pixel_range:
        if len(pixel_range) != 2 or not pixel_range[0] < pixel_range[1]:
            raise InputError(f"data.pixel_range must be (black, white), not {pixel_range}.")
        return [pixel_range] * len(shards)
    ranges: list[tuple[float, ...]] = []
    for shard, where in zip(shards, wheres, strict=True):
        low, high = float(shard.min()), float(shard.max())
        if shard.dtype.kind in "bf" and low >= 0 and high <= 1 + 1e-6:
            ranges.append((0, 1))
        elif low >= 0 and high <= 255 and (shard == np.round(shard)).all():
            ranges.append((0, 255))
        else:
            raise InputError(
                f"{where}: pixels run from {low:.4g} to {high:.4g}, which is neither 0..1 nor "
                "whole numbers in 0..255. Set data.pixel_range to the values of black and white, "
                'such as "(-1,1)".'
            )
    return ranges


def open_npz(
    files: Sequence[epath.Path],
    origin: str,
    *,
    num_classes: int = 0,
    layout: str = "auto",
    pixel_range: tuple[float, ...] = (),
    task: str = "classification",
) -> Catalog:
    """Reads arrays into memory. A key, or else a file's name, says which split it belongs to."""
    _check_memory(files, origin)
    shards_by_name, unused = _read_shards(files, layout, task)
    if not shards_by_name:
        raise InputError(f"{origin} has no labels, only marks for none; give labelled data.")
    shards_by_split = _assign_splits(shards_by_name, len(files))
    split_of_shard = [split for split, shards in shards_by_split.items() for _ in shards]
    shards = [shard for group in shards_by_split.values() for shard in group]

    wheres = [shard.where for shard in shards]
    inputs = unify_inputs([shard.inputs for shard in shards], wheres, pixel_range)
    labels = [shard.labels for shard in shards]
    if task == "classification":
        in_training = [split == "train" for split in split_of_shard]
        labels, class_names = number_labels(labels, wheres, in_training, num_classes)
    else:
        class_names = _output_names(labels, origin)

    sources = {}
    for split in shards_by_split:
        members = [i for i, name in enumerate(split_of_shard) if name == split]
        sources[split] = ArraySource(
            np.concatenate([inputs[i] for i in members]),
            np.concatenate([labels[i] for i in members]),
            f"the {split} split of {origin}",
        )
    notes = (f"Arrays that are not used: {few(unused)}.",) if unused else ()
    return Catalog(origin, tuple(sources), sources.__getitem__, class_names, notes=notes)


def _read_shards(
    files: Sequence[epath.Path], layout: str, task: str
) -> tuple[dict[str | None, list[_Shard]], list[str]]:
    """Returns the shards by the split that they name, or None, and the arrays that go unused."""
    shards: dict[str | None, list[_Shard]] = {}
    unused: list[str] = []
    for file in sorted(files, key=_natural_order):
        with open_archive(file) as archive:
            keys_by_split = _find_keys(file, archive.files)
            used = {key for keys in keys_by_split.values() for key in keys.values()}
            unused += [key for key in archive.files if key not in used and key not in unused]
            for split, keys in keys_by_split.items():
                where = f"{file} ({keys['inputs']}, {keys['labels']})"
                shard = _Shard(where, archive[keys["inputs"]], archive[keys["labels"]])
                if split in _HELD_OUT and task == "classification" and are_withheld(shard.labels):
                    unused.append(f"{keys['inputs']} of {file.name}, which has no labels")
                else:
                    shards.setdefault(split, []).append(_checked(shard, layout, task))
    return shards, unused


def _checked(shard: _Shard, layout: str, task: str) -> _Shard:
    if task == "classification":
        inputs, labels = check_pair(shard.inputs, shard.labels, shard.where, layout)
    else:
        labels = targets.as_rows(shard.labels, task, shard.where)
        inputs, _ = check_pair(shard.inputs, labels[:, 0], shard.where, layout)
    return _Shard(shard.where, inputs, labels)


def _assign_splits(
    shards: dict[str | None, list[_Shard]], num_files: int
) -> dict[str, list[_Shard]]:
    """Makes data that is not split the training split, and refuses a shard without a split."""
    # A lone file is all the data, whatever its name.
    if len(shards) == 1 and (num_files == 1 or None in shards):
        return {"train": next(iter(shards.values()))}
    if None in shards:
        raise InputError(
            f"{shards[None][0].where} belongs to no split; put train, val or test in its name."
        )
    return {str(split): group for split, group in shards.items()}


def _output_names(labels: Sequence[np.ndarray], origin: str) -> tuple[str, ...]:
    """Names each column of targets by its number."""
    widths = {rows.shape[1] for rows in labels}
    if len(widths) != 1:
        raise InputError(f"The splits of {origin} differ in their number of targets; mend them.")
    return tuple(str(column) for column in range(widths.pop()))


@contextlib.contextmanager
def open_archive(file: epath.Path) -> Iterator[Any]:
    """Opens an `.npz` file. A fault while it is read becomes an error that names the file."""
    with file.open("rb") as stream:
        try:
            with np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
                yield archive
        except InputError:
            raise
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, NotImplementedError) as error:
            if "allow_pickle" in str(error):
                raise InputError(
                    f"{file} holds Python objects, which are unsafe to load; save arrays of "
                    "numbers or of strings, with all images of one size."
                ) from None
            raise InputError(
                f"{file} is not a readable .npz file ({error}); write it again with numpy.savez."
            ) from None


def _check_memory(files: Sequence[epath.Path], origin: str) -> None:
    size = 0
    for file in files:
        with open_archive(file) as archive:
            size += sum(entry.file_size for entry in archive.zip.infolist())
    limit = storage.max_data_bytes()
    if size > limit:
        raise InputError(
            f"{origin} unpacks to {size / 2**30:.1f} GiB, and arrays may fill a quarter of "
            f"memory ({limit / 2**30:.1f} GiB). Use image folders or TFDS, which stream."
        )


def role_of(key: str) -> str | None:
    """Returns `inputs` or `labels` for a key such as `x_train` or `testLabels`, or else None."""
    name = "".join(word for word in words_in(key) if not standard_split_name(word))
    if name in _INPUT_KEYS:
        return "inputs"
    if name in _LABEL_KEYS:
        return "labels"
    return None


def _natural_order(file: epath.Path) -> list[str]:
    """Returns a key that sorts `train_2` before `train_10`."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(file))]


def _find_keys(file: epath.Path, keys: Sequence[str]) -> dict[str | None, dict[str, str]]:
    """Finds, for each split in a file, the keys of its `inputs` and of its `labels`."""
    file_split = split_in(file.stem) or standard_split_name(file.parent.name)
    if sorted(keys) == ["arr_0", "arr_1"]:  # `np.savez(file, x, y)` writes these.
        return {file_split: {"inputs": "arr_0", "labels": "arr_1"}}
    splits: dict[str | None, dict[str, str]] = collections.defaultdict(dict)
    for key in keys:
        role = role_of(key)
        if role is None:
            continue
        roles = splits[split_in(key) or file_split]
        if role in roles:
            raise InputError(f"{file}: both {roles[role]} and {key} could be the {role}; keep one.")
        roles[role] = key
    for split in _HELD_OUT:  # A held-out split without labels is not scored.
        if len(splits) > 1 and set(splits.get(split, ())) == {"inputs"}:
            del splits[split]
    if not splits or any(len(roles) < 2 for roles in splits.values()):
        raise InputError(
            f"{file} has the arrays [{', '.join(keys)}], but each split needs inputs and labels. "
            "Name them images and labels, or x_train, y_train, x_test and y_test."
        )
    return splits
