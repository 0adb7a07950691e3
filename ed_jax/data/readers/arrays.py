"""Arrays and `.npz` files as users save them: brought into one form, or refused as ambiguous."""

import collections
import contextlib
import itertools
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath

from ed_jax import storage
from ed_jax.core.errors import InputError, check_choice
from ed_jax.data import targets
from ed_jax.data.classes import outputs_for
from ed_jax.data.readers.folders import split_in, words_in
from ed_jax.data.sources import ArraySource, Catalog, few, standard_split_name
from ed_jax.data.tables.table import MISSING

_CHANNELS = (1, 3, 4)
_MAX_CLASSES = 1_000_000


def check_pair(
    inputs: np.ndarray, labels: np.ndarray, where: str, layout: str = "auto"
) -> tuple[np.ndarray, np.ndarray]:
    """Returns inputs `[n, features]` or `[n, height, width, channels]`, and labels `[n]`."""
    if inputs.dtype.kind not in "biuf" or inputs.ndim not in (2, 3, 4) or not inputs.size:
        raise InputError(
            f"{where}: the inputs are {inputs.dtype}{list(inputs.shape)}; they must be numbers, "
            "as [n, height, width, channels], [n, height, width] or [n, features]."
        )
    labels = _flat_labels(labels, len(inputs), where)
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
    if inputs.ndim < 4:
        return inputs[..., None] if inputs.ndim == 3 else inputs
    if layout == "auto":
        first, last = inputs.shape[1] in _CHANNELS, inputs.shape[3] in _CHANNELS
        if first == last:
            raise InputError(
                f"{where}: cannot tell which axis of {list(inputs.shape)} holds the channels; "
                "set data.layout to NHWC or NCHW."
            )
        layout = "NCHW" if first else "NHWC"
    return inputs.transpose(0, 2, 3, 1) if layout == "NCHW" else inputs


def _flat_labels(labels: np.ndarray, count: int, where: str) -> np.ndarray:
    if labels.ndim == 2 and labels.shape in ((count, 1), (1, count)):
        return labels.ravel()
    rows = labels.ndim == 2 and labels.dtype.kind in "biuf"
    if rows and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        return labels.argmax(axis=1)
    if labels.ndim != 1 or labels.dtype.kind in "cV":
        raise InputError(
            f"{where}: the labels have shape {list(labels.shape)}; give one class for each "
            "example, as [n], [n, 1] or one-hot rows. Or set task=regression or task=multilabel."
        )
    return labels


def unify_inputs(
    shards: Sequence[np.ndarray], wheres: Sequence[str], pixel_range: tuple[float, ...] = ()
) -> list[np.ndarray]:
    """Images become uint8 where that loses nothing, and otherwise float32 with white at 1.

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
    scaled = []
    for shard, (black, white) in zip(
        shards, pixel_ranges(shards, wheres, pixel_range), strict=True
    ):
        scaled.append((shard.astype(np.float32) - black) / (white - black))
    # The tolerance is float16's rounding, in units of 1/255.
    if all(np.abs(255 * x - np.clip(np.round(255 * x), 0, 255)).max() < 0.07 for x in scaled):
        return [np.round(255 * x).astype(np.uint8) for x in scaled]
    return scaled


def pixel_ranges(
    shards: Sequence[np.ndarray], wheres: Sequence[str], pixel_range: tuple[float, ...]
) -> list[tuple[float, ...]]:
    """The values of black and white in each shard."""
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


def unify_labels(
    shards: Sequence[np.ndarray], wheres: Sequence[str], num_classes: int = 0
) -> tuple[list[np.ndarray], tuple[str, ...]]:
    """Returns int32 labels and the class names. Words are numbered alphabetically."""
    if any(shard.dtype.kind in "USMm" for shard in shards):
        words = [np.char.strip(_text(shard)) for shard in shards]
        for shard, where in zip(words, wheres, strict=True):
            targets.refuse_marks(shard, where)
        names = np.unique(np.concatenate(words))
        if not np.char.isdecimal(names).all():
            numbers = [np.searchsorted(names, shard).astype(np.int32) for shard in words]
            return numbers, tuple(names.tolist())
        shards = [shard.astype(float) for shard in words]
    limit = num_classes or _MAX_CLASSES
    if not num_classes and np.isfinite(everything := np.concatenate(shards).astype(float)).all():
        targets.refuse_measurements(everything, wheres[0])
    for shard, where in zip(shards, wheres, strict=True):
        values = shard.astype(float)
        bad = ~((values >= 0) & (values < limit) & (values == np.round(values)))
        if bad.any():
            raise InputError(
                f"{where}: label {shard[bad.argmax()]} of example {bad.argmax()} is out of range; "
                f"labels must be whole numbers in 0..{limit - 1}. Mend it, or set "
                "data.num_classes or task=regression."
            )
    count = max(int(shard.max()) for shard in shards) + 1
    return [shard.astype(np.int32) for shard in shards], tuple(map(str, range(count)))


def _as_in_training(
    shards: Sequence[np.ndarray], wheres: Sequence[str], trained: Sequence[bool]
) -> list[np.ndarray]:
    """Spells held-out words as the training shards do, and refuses any that those lack."""
    if not any(trained) or not all(shard.dtype.kind in "US" for shard in shards):
        return list(shards)
    words = [np.char.strip(_text(shard)) for shard in shards]
    names = np.unique(np.concatenate(list(itertools.compress(words, trained))))
    for i in range(len(words)) if not np.char.isdecimal(names).all() else ():
        targets.refuse_marks(words[i], wheres[i])
        own, rows = np.unique(words[i], return_inverse=True)
        numbers = outputs_for(own.tolist(), names.tolist(), by_number=False)
        if None in numbers:
            raise InputError(
                f"{wheres[i]}: the training split has no label {str(own[numbers.index(None)])!r}; "
                "mend or remove those examples."
            )
        words[i] = names[np.array(numbers)][rows]
    return words


def _text(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind == "S":
        return np.char.decode(labels, "utf-8", "replace")
    return labels.astype(str)


_ROLES = {
    **dict.fromkeys(
        ("images", "image", "imgs", "img", "x", "inputs", "data", "features"), "inputs"
    ),
    **dict.fromkeys(("labels", "label", "y", "targets", "target"), "labels"),
}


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
    shards: dict[str | None, list[tuple[str, np.ndarray, np.ndarray]]] = collections.defaultdict(
        list
    )
    unused: list[str] = []
    for file in sorted(files, key=_natural_order):
        with open_archive(file) as archive:
            found = _find_keys(file, archive.files)
            used = {key for keys in found.values() for key in keys.values()}
            unused += [key for key in archive.files if key not in (*used, *unused)]
            for split, keys in found.items():
                inputs, labels = archive[keys["inputs"]], archive[keys["labels"]]
                if split in ("validation", "test") and task == "classification" and _hidden(labels):
                    unused.append(f"{keys['inputs']} of {file.name}, which has no labels")
                    continue
                where = f"{file} ({keys['inputs']}, {keys['labels']})"
                if task == "classification":
                    inputs, labels = check_pair(inputs, labels, where, layout)
                else:
                    labels = targets.as_rows(labels, task, where)
                    inputs, _ = check_pair(inputs, labels[:, 0], where, layout)
                shards[split].append((where, inputs, labels))
    if not shards:
        raise InputError(f"{origin} has no labels, only marks for none; give labelled data.")
    if len(files) == 1 and len(shards) == 1:  # A lone file is all the data, whatever its name.
        shards = {"train": shards.popitem()[1]}
    if None in shards:
        if len(shards) > 1:
            raise InputError(
                f"{shards[None][0][0]} belongs to no split; put train, val or test in its name."
            )
        shards = {"train": shards[None]}

    wheres, all_inputs, all_labels = zip(
        *(s for part in shards.values() for s in part), strict=True
    )
    clean_inputs = iter(unify_inputs(all_inputs, wheres, pixel_range))
    if task == "classification":
        trained = [name == "train" for name, part in shards.items() for _ in part]
        spelt = _as_in_training(all_labels, wheres, trained)
        numbers, class_names = unify_labels(spelt, wheres, num_classes)
    elif len(widths := {labels.shape[1] for labels in all_labels}) == 1:
        numbers, class_names = list(all_labels), tuple(map(str, range(widths.pop())))
    else:
        raise InputError(f"The splits of {origin} differ in their number of targets; mend them.")
    clean_labels = iter(numbers)
    splits = {
        str(name): ArraySource(
            np.concatenate([next(clean_inputs) for _ in part]),
            np.concatenate([next(clean_labels) for _ in part]),
            f"the {name} split of {origin}",
        )
        for name, part in shards.items()
    }
    notes = (f"Arrays that are not used: {few(unused)}.",) if unused else ()
    return Catalog(origin, tuple(splits), splits.__getitem__, class_names, notes=notes)


def _hidden(labels: np.ndarray) -> bool:
    marks = {*MISSING, "-1", "-1.0", "-100"}
    return bool(labels.size) and {str(x).casefold() for x in np.unique(labels).tolist()} <= marks


@contextlib.contextmanager
def open_archive(file: epath.Path) -> Iterator[Any]:
    """An `.npz` file, or an error that names it."""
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
    limit = storage.memory_share()
    if size > limit:
        raise InputError(
            f"{origin} unpacks to {size / 2**30:.1f} GiB, and arrays may fill a quarter of "
            f"memory ({limit / 2**30:.1f} GiB). Use image folders or TFDS, which stream."
        )


def role_of(key: str) -> str | None:
    """Whether an array's key names `inputs` or `labels`."""
    return _ROLES.get("".join(word for word in words_in(key) if not standard_split_name(word)))


def _natural_order(file: epath.Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(file))]


def _find_keys(file: epath.Path, keys: Sequence[str]) -> dict[str | None, dict[str, str]]:
    """For each split in a file, the keys of its inputs and of its labels."""
    default = split_in(file.stem) or standard_split_name(file.parent.name)
    if sorted(keys) == ["arr_0", "arr_1"]:  # From `np.savez(file, x, y)`.
        return {default: {"inputs": "arr_0", "labels": "arr_1"}}
    found: dict[str | None, dict[str, str]] = collections.defaultdict(dict)
    for key in keys:
        if (role := role_of(key)) is None:
            continue
        roles = found[split_in(key) or default]
        if role in roles:
            raise InputError(f"{file}: both {roles[role]} and {key} could be the {role}; keep one.")
        roles[role] = key
    for split in ("validation", "test"):  # One without labels is not scored.
        if len(found) > 1 and set(found.get(split, ())) == {"inputs"}:
            del found[split]
    if not found or any(len(roles) < 2 for roles in found.values()):
        raise InputError(
            f"{file} has the arrays [{', '.join(keys)}], but each split needs inputs and labels. "
            "Name them images and labels, or x_train, y_train, x_test and y_test."
        )
    return found
