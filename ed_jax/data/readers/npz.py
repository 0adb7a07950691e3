"""Finds the inputs and labels of each split in one `.npz` file or a folder of shards."""

import collections
import contextlib
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.data import _targets
from ed_jax.data.readers import arrays
from ed_jax.data.readers._table import MISSING
from ed_jax.data.readers._tree import few, split_in, words_in
from ed_jax.data.sources import ArraySource, Catalog, standard_split_name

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
        with _open(file) as archive:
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
                    inputs, labels = arrays.check_pair(inputs, labels, where, layout)
                else:
                    labels = _targets.as_rows(labels, task, where)
                    inputs, _ = arrays.check_pair(inputs, labels[:, 0], where, layout)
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
    clean_inputs = iter(arrays.unify_inputs(all_inputs, wheres, pixel_range))
    if task == "classification":
        trained = [name == "train" for name, part in shards.items() for _ in part]
        spelt = arrays._as_in_training(all_labels, wheres, trained)
        numbers, class_names = arrays.unify_labels(spelt, wheres, num_classes)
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
def _open(file: epath.Path) -> Iterator[Any]:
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
        with _open(file) as archive:
            size += sum(entry.file_size for entry in archive.zip.infolist())
    limit = storage._memory_share()
    if size > limit:
        raise InputError(
            f"{origin} unpacks to {size / 2**30:.1f} GiB, and arrays may fill a quarter of "
            f"memory ({limit / 2**30:.1f} GiB). Use image folders or TFDS, which stream."
        )


def _role(key: str) -> str | None:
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
        if (role := _role(key)) is None:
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
