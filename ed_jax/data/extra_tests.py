"""Further test sets: ImageNet's five shifts as their makers publish them, or a user's own."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from etils import epath

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.data import sources
from ed_jax.data.datasets import open_held_out
from ed_jax.data.readers import folders
from ed_jax.data.spec import DataSpec

Groups = tuple[tuple[int, ...], ...]


class ExtraTest(NamedTuple):
    """A test set, whose labels number its `groups`.

    Attributes:
      groups: for each of its classes, the model's classes whose largest logit stands for it.
        Empty if it has the model's own classes.
      border: pixels to cut from each edge of its images.
    """

    source: sources.Source
    groups: Groups = ()
    border: int = 0


class _Shift(NamedTuple):
    folders: tuple[str, ...]  # What its archives unpack to.
    num_classes: int


SHIFTS = {
    "imagenet_v2": _Shift(
        ("imagenetv2-matched-frequency-format-val", "imagenetv2-matched-frequency"), 1000
    ),
    "imagenet_r": _Shift(("imagenet-r",), 200),
    "imagenet_a": _Shift(("imagenet-a",), 200),
    "imagenet_sketch": _Shift(("sketch", "imagenet-sketch"), 1000),
    "objectnet": _Shift(("objectnet-1.0",), 113),
}


def open_extra_tests(
    listing: str, root: str, class_names: Sequence[str], spec: DataSpec
) -> tuple[dict[str, ExtraTest | None], list[str]]:
    """Opens the sets of a listing such as `imagenet_r,night=DIR`. An absent one is None.

    Args:
      listing: names, each with or without its location.
      root: the folder in which those without one are looked for.
      class_names: the training set's.
      spec: the training set's, which says how arrays and texts are read.

    Returns:
      The sets, and what the readers of a user's own chose or left out.
    """
    found, notes = dict[str, ExtraTest | None](), []
    for entry in filter(str.strip, listing.split(",")):
        name, _, given = (part.strip() for part in entry.partition("="))
        if not re.fullmatch(r"[A-Za-z]\w*", name) or name in (*found, "extra_mean"):
            raise InputError(
                f"data.extra_tests has {entry!r}; give NAME=PATH, with a name of letters, digits "
                "and _ that no other set has."
            )
        path = _locate(name, given, root)
        if path is None:
            found[name] = None
        elif name in SHIFTS:
            found[name] = _open_shift(name, path, class_names)
        else:
            own = dataclasses.replace(spec, name="", path=str(path))
            source, said = open_held_out(own, class_names)
            found[name] = ExtraTest(source)
            notes += [f"{name}: {note}" for note in said]
    return found, notes


def _locate(name: str, given: str, root: str) -> epath.Path | None:
    published = SHIFTS[name].folders if name in SHIFTS else ()
    if given:
        options = [storage.as_path(given)]
    else:
        options = [storage.as_path(root) / folder for folder in (*published, name) if root]
    path = next((path for path in options if path.exists()), None)
    # An archive is often unpacked into a folder of its own.
    return path and next((path / f for f in published if (path / f).is_dir()), path)


def _open_shift(name: str, path: epath.Path, class_names: Sequence[str]) -> ExtraTest:
    wnids = sorted(class_names)  # V2 and ObjectNet number ImageNet's classes in this order.
    if len(wnids) != 1000 or not all(re.fullmatch(r"n\d{8}", wnid) for wnid in wnids):
        raise InputError(
            f"{name} tests a classifier of ImageNet's 1,000 classes, named like n01440764, and "
            "the training data has others; remove it from data.extra_tests."
        )
    if name == "objectnet":
        indices = _objectnet_classes(path / "mappings")
        meanings = {folder: [wnids[i] for i in indices[folder]] for folder in indices}
        catalog = folders.open_folders(path / "images", only=meanings, reading="classes")
    else:
        keys = map(str, range(1000)) if name == "imagenet_v2" else wnids
        meanings = {key: [wnid] for key, wnid in zip(keys, wnids, strict=True)}
        catalog = folders.open_folders(path, reading="classes")
    known = [folder for folder in catalog.class_names if folder in meanings]
    if not len(known) == len(catalog.class_names) == SHIFTS[name].num_classes:
        raise InputError(
            f"{name} has {SHIFTS[name].num_classes} classes, but {catalog.origin} has "
            f"{len(known)} of them among {len(catalog.class_names)} folders of images. Unpack the "
            "whole archive, and keep the folders' names."
        )
    numbers = {wnid: number for number, wnid in enumerate(class_names)}
    groups = tuple(tuple(numbers[wnid] for wnid in meanings[folder]) for folder in known)
    return ExtraTest(catalog.open("train"), groups, border=2 if name == "objectnet" else 0)


def _objectnet_classes(mappings: epath.Path) -> Mapping[str, list[int]]:
    """ImageNet's class numbers for each ObjectNet folder that has any, by ObjectNet's own files."""
    try:
        labels, overlap, lines = (
            storage.read_json(mappings / f"{name}.json")
            for name in (
                "folder_to_objectnet_label",
                "objectnet_to_imagenet_1k",
                "pytorch_to_imagenet_2012_id",
            )
        )
        names = storage.read_text(mappings / "imagenet_to_label_2012_v2").split("\n")
        numbers = {names[line].strip(): int(number) for number, line in lines.items()}
        return {
            folder: [numbers[name] for name in overlap[label].split("; ")]
            for folder, label in labels.items()
            if label in overlap
        }
    except (FileNotFoundError, LookupError) as error:
        raise InputError(
            f"Cannot use ObjectNet's files in {mappings} ({error!r}); unpack them again."
        ) from None
