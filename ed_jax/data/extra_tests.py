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

_IMAGENET_CLASSES = 1000
_OBJECTNET_BORDER = 2  # In pixels.
_RESERVED_NAME = "extra_mean"  # The mean over all further test sets is reported under it.


class ExtraTest(NamedTuple):
    """A test set, whose labels number its `groups`.

    Attributes:
      source: its examples.
      groups: for each of its classes, the model's classes whose largest logit stands for it.
        Empty if it has the model's own classes.
      border: pixels to cut from each edge of its images.
    """

    source: sources.Source
    groups: Groups = ()
    border: int = 0


class _Shift(NamedTuple):
    """A published test set for ImageNet's classifiers."""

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
      class_names: the training set's classes.
      spec: the training set's spec, which says how arrays and texts are read.

    Returns:
      The sets, and what the readers of a user's own chose or left out.
    """
    tests: dict[str, ExtraTest | None] = {}
    notes = []
    for entry in listing.split(","):
        if not entry.strip():
            continue
        name, _, location = (part.strip() for part in entry.partition("="))
        is_taken = name in tests or name == _RESERVED_NAME
        if is_taken or not re.fullmatch(r"[A-Za-z]\w*", name):
            raise InputError(
                f"data.extra_tests has {entry!r}; give NAME=PATH, with a name of letters, digits "
                "and _ that no other set has."
            )
        path = _locate(name, location, root)
        if path is None:
            tests[name] = None
        elif name in SHIFTS:
            tests[name] = _open_shift(name, path, class_names)
        else:
            test_spec = dataclasses.replace(spec, name="", path=str(path))
            source, reader_notes = open_held_out(test_spec, class_names)
            tests[name] = ExtraTest(source)
            notes += [f"{name}: {note}" for note in reader_notes]
    return tests, notes


def _locate(name: str, location: str, root: str) -> epath.Path | None:
    """Finds a test set at the location that was given, or else under `root` by its usual names."""
    published_folders = SHIFTS[name].folders if name in SHIFTS else ()
    if location:
        candidates = [storage.as_path(location)]
    elif root:
        candidates = [storage.as_path(root) / folder for folder in (*published_folders, name)]
    else:
        return None
    path = next((candidate for candidate in candidates if candidate.exists()), None)
    if path is None:
        return None
    # An archive is often unpacked into a folder of its own.
    for folder in published_folders:
        if (path / folder).is_dir():
            return path / folder
    return path


def _open_shift(name: str, path: epath.Path, class_names: Sequence[str]) -> ExtraTest:
    """Opens one of the `SHIFTS`, and maps its folders to the model's classes by WordNet id."""
    wnids = sorted(class_names)  # V2 and ObjectNet number ImageNet's classes in this order.
    all_are_wnids = all(re.fullmatch(r"n\d{8}", wnid) for wnid in wnids)
    if len(wnids) != _IMAGENET_CLASSES or not all_are_wnids:
        raise InputError(
            f"{name} tests a classifier of ImageNet's 1,000 classes, named like n01440764, and "
            "the training data has others; remove it from data.extra_tests."
        )
    wnids_of_folder = _wnids_of_folders(name, path, wnids)
    if name == "objectnet":  # Most of its classes are not ImageNet's.
        catalog = folders.open_folders(path / "images", only=wnids_of_folder, reading="classes")
    else:
        catalog = folders.open_folders(path, reading="classes")

    known = [folder for folder in catalog.class_names if folder in wnids_of_folder]
    expected = SHIFTS[name].num_classes
    if len(known) != expected or len(catalog.class_names) != expected:
        raise InputError(
            f"{name} has {expected} classes, but {catalog.origin} has "
            f"{len(known)} of them among {len(catalog.class_names)} folders of images. Unpack the "
            "whole archive, and keep the folders' names."
        )
    label_of_wnid = {wnid: label for label, wnid in enumerate(class_names)}
    groups = tuple(
        tuple(label_of_wnid[wnid] for wnid in wnids_of_folder[folder]) for folder in known
    )
    border = _OBJECTNET_BORDER if name == "objectnet" else 0
    return ExtraTest(catalog.open("train"), groups, border)


def _wnids_of_folders(name: str, path: epath.Path, wnids: list[str]) -> dict[str, list[str]]:
    """Maps each folder name that a shift may have to the WordNet ids that it stands for."""
    if name == "objectnet":
        numbers_of_folder = _objectnet_classes(path / "mappings")
        return {
            folder: [wnids[number] for number in numbers]
            for folder, numbers in numbers_of_folder.items()
        }
    if name == "imagenet_v2":
        return {str(number): [wnid] for number, wnid in enumerate(wnids)}
    return {wnid: [wnid] for wnid in wnids}


def _objectnet_classes(mappings: epath.Path) -> Mapping[str, list[int]]:
    """Reads ImageNet's class numbers for each ObjectNet folder that has any, from its own files."""
    try:
        label_of_folder = storage.read_json(mappings / "folder_to_objectnet_label.json")
        imagenet_names_of_label = storage.read_json(mappings / "objectnet_to_imagenet_1k.json")
        line_of_number = storage.read_json(mappings / "pytorch_to_imagenet_2012_id.json")
        lines = storage.read_text(mappings / "imagenet_to_label_2012_v2").split("\n")
        number_of_name = {
            lines[line].strip(): int(number) for number, line in line_of_number.items()
        }
        return {
            folder: [number_of_name[name] for name in imagenet_names_of_label[label].split("; ")]
            for folder, label in label_of_folder.items()
            if label in imagenet_names_of_label
        }
    except (FileNotFoundError, LookupError) as error:
        raise InputError(
            f"Cannot use ObjectNet's files in {mappings} ({error!r}); unpack them again."
        ) from None
