"""Folders of images by class: `root/class/x.jpg`, or `root/split/class/x.jpg`."""

import collections
import dataclasses
import os
import pathlib
import posixpath
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from etils import epath

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.data import sources
from ed_jax.data.classes import outputs_for
from ed_jax.data.sources import Catalog, few, fixed_order, standard_split_name
from ed_jax.data.tables.files import table_suffix


@dataclasses.dataclass(frozen=True, eq=False)
class FolderSource:
    """Image files, read as bytes when they are asked for."""

    root: str
    files: np.ndarray  # Relative paths, as bytes: an array copies quickly to each worker.
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[bytes, int]:
        path, remote = self.describe(index), storage.is_remote(self.root)
        file = epath.Path(path) if remote else pathlib.Path(path)
        try:
            return storage.retrying(file.read_bytes, remote), int(self.labels[index])
        except Exception as error:  # A bucket's client has many kinds.
            raise InputError(
                f"Cannot read {path} ({' '.join(str(error).split())}). Once it can be read, the "
                "same command goes on."
            ) from None

    def describe(self, index: int) -> str:
        """The file's path."""
        return f"{self.root}/{os.fsdecode(self.files[index])}"

    def suspects(self) -> np.ndarray:
        """The local files that have another's size, and so may be copies."""
        paths = [] if storage.is_remote(self.root) else map(self.describe, range(len(self)))
        sizes = [
            os.path.getsize(path) if os.access(path, os.R_OK) else -i
            for i, path in enumerate(paths)
        ]
        _, codes, counts = np.unique(sizes, return_inverse=True, return_counts=True)
        return np.flatnonzero(counts[codes] > 1)


def open_folders(
    root: epath.Path, *, only: Collection[str] | None = None, reading: str = "auto"
) -> Catalog:
    """Lists the images. Classes are numbered by name, in the training split's sorted order.

    With `only`, the training split's other classes are left out. `reading` is `data.folders`.
    """
    tree = list_tree(root)
    splits, notes = read_shape(tree, root, reading)
    first = "train" if "train" in splits else next(iter(splits))
    splits[first] = {
        name: own for name, own in splits[first].items() if only is None or name in only
    }
    names = tuple(sorted(splits[first]))

    def open_split(split: str) -> FolderSource:
        return _source(root, splits[split], names)

    printed = tuple(map(sources.printable, names))
    return Catalog(str(root), tuple(splits), open_split, printed, notes=(*tree.notes, *notes))


def loose_images(folder: epath.Path) -> FolderSource | None:
    """The images that lie directly in a folder, if there are any. Their labels mean nothing."""
    names = [child.name for child in storage.visible_children(folder) if is_image(child.name)]
    return _source(folder, {"": names}, ("",)) if names else None


def _source(
    root: epath.Path, classes: Mapping[str, list[str]], class_names: tuple[str, ...]
) -> FolderSource:
    names = sorted(classes)
    numbers = outputs_for(names, class_names, by_number=False)
    if None in numbers:
        name = names[numbers.index(None)]
        raise InputError(
            f"{(root / classes[name][0]).parent} has the class {name!r}, which the training split "
            "lacks; rename or remove its folder."
        )
    files = np.array([os.fsencode(file) for name in names for file in sorted(classes[name])])
    labels = np.repeat(np.array(numbers, np.int32), [len(classes[name]) for name in names])
    order = fixed_order(len(files))  # So that a slice of a split holds every class.
    return FolderSource(str(root), files[order], labels[order])


# HEIC is listed so that such photos are reported as unreadable, and not left out in silence.
_JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")
_OTHER_SUFFIXES = (".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
IMAGE_SUFFIXES = (*_JPEG_SUFFIXES, *_OTHER_SUFFIXES, ".heic")
_LITTER = ("thumbs.db", "desktop.ini")
_HELD_OUT = ("eval", "evaluation", "holdout", "heldout")

Classes = dict[str, list[str]]  # Each class's files, relative to the root.


class Tree(NamedTuple):
    """The images under each top folder and each of its subfolders; `""` stands for neither."""

    images: dict[str, Classes]
    notes: list[str]

    def subfolders(self, top: str) -> set[str]:
        return set(filter(None, self.images[top]))


def walk(root: epath.Path, passed: list[str]) -> Iterator[str]:
    """Every visible file in the order of the names, relative to `root`.

    Folders that give none are added to `passed`, with the reason.
    """

    def unreadable(error: OSError) -> None:
        passed.append(f"{os.path.relpath(error.filename, root)}/ ({error.strerror})")

    remote, prefix = storage.is_remote(root), str(root).removeprefix("gs://")
    above: dict[str, tuple[str, ...]] = {}
    for parent, subfolders, files in (
        root.walk() if remote else os.walk(root, onerror=unreadable, followlinks=True)
    ):
        parts = os.fspath(parent).split(prefix, 1)[1].split("/")[1:]
        subfolders[:] = sorted(name for name in subfolders if not storage.is_hidden(name))
        if not remote:
            real = os.path.join(os.path.realpath(parent), "")
            ancestors = above.get("/".join(parts[:-1]), ()) if parts else ()
            if any(path.startswith(real) for path in ancestors):
                passed.append(f"{'/'.join(parts)}/ (a link to a folder above it)")
                subfolders.clear()
                continue
            above["/".join(parts)] = (*ancestors, real)
        if not any(map(storage.is_hidden, parts)):
            if parts and not subfolders and all(map(storage.is_hidden, files)):
                passed.append(f"{'/'.join(parts)}/ (empty)")
            visible = (
                n for n in sorted(files) if not storage.is_hidden(n) and n.lower() not in _LITTER
            )
            yield from ("/".join([*parts, name]) for name in visible)


def is_image(name: str) -> bool:
    """Whether a file's name is that of a visible image."""
    return name.lower().endswith(IMAGE_SUFFIXES) and not storage.is_hidden(name)


def list_tree(root: epath.Path) -> Tree:
    """With a note on whatever is no image."""
    images: dict[str, Classes] = {}
    others: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    passed: list[str] = []
    for file in walk(root, passed):
        # macOS spells accents in file names in another form than Linux does.
        top, below = (unicodedata.normalize("NFC", x) for x in [*file.split("/")[:-1], "", ""][:2])
        if is_image(file):
            images.setdefault(top, {}).setdefault(below, []).append(file)
        else:
            others[posixpath.join(top, below).rstrip("/")][posixpath.splitext(file)[1].lower()] += 1
    # First the folders that have no images at all, each of which may be a lost class.
    order = sorted(
        others, key=lambda f: f.partition("/")[2] in images.get(f.partition("/")[0], ()) or not f
    )
    counts = ((f, [f"{n:,} {s}".strip() for s, n in others[f].most_common()]) for f in order)
    kinds = [f"{folder or '.'}/ ({few(own, 3)})" for folder, own in counts]
    notes = [f"Files that are not read as images: {few(kinds)}."] if kinds else []
    return Tree(images, notes + [f"Folders that give nothing: {few(passed)}."] * bool(passed))


def words_in(name: str) -> list[str]:
    """The words of a name, also in camel case, in lower case."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def split_in(name: str) -> str | None:
    """The split that one word of a name stands for, as in `Training Set`, `x_test` or `valSet`."""
    words = words_in(name)
    splits = {standard_split_name(re.sub(r"(?<=.)(set|data)$", "", word)) for word in words} - {
        None
    }
    return splits.pop() if len(splits) == 1 else None


def read_shape(tree: Tree, root: epath.Path, reading: str) -> tuple[dict[str, Classes], list[str]]:
    """Each split's classes, and notes. `reading` is `data.folders`."""
    tops = sorted(filter(None, tree.images))
    nested = [top for top in tops if tree.subfolders(top)]
    loose = tree.images.get("", {}).get("", [])
    notes = [f"Images in no class folder are not used: {few(loose, 3)}."] if loose else []
    if not tops:
        raise InputError(
            f"{root} holds no images in class folders. Expected {root}/CLASS/photo.jpg, .npz "
            f"arrays, a table, or a prepared TFDS data set. {' '.join(tree.notes)}".strip()
        )
    reading = _reading(tree, tops, nested, root) if reading == "auto" else reading
    if reading == "classes":
        return {
            "train": {t: [f for own in tree.images[t].values() for f in own] for t in tops}
        }, notes
    folders: dict[str, Classes] = {}
    for top in tops:
        for below, files in tree.images[top].items():
            if not below:
                notes.append(
                    f"{len(files):,} images in {few([top])}/ have no class, and are not used."
                )
            else:
                split, name = (below, top) if reading == "class/split" else (top, below)
                folders.setdefault(split, {})[name] = files
    exact = any(standard_split_name(name) == "train" for name in folders)
    splits: dict[str, str] = {}
    for name in folders:
        split = (standard_split_name if exact else split_in)(name) or name
        if split in splits:
            raise InputError(
                f"In {root}, both {splits[split]} and {name} would be the {split} split; merge "
                "them, or rename one."
            )
        splits[split] = name
    return {split: folders[name] for split, name in splits.items()}, notes


def _reading(tree: Tree, tops: list[str], nested: list[str], root: epath.Path) -> str:
    named = [top for top in tops if split_in(top) or top.lower() in _HELD_OUT]
    foreign = [top for top in tops if top not in named]
    below = [tree.subfolders(top) for top in tops]
    if not nested:
        listing = any(map(table_suffix, storage.visible_children(root)))
        if len({split_in(top) or top for top in named}) < 2 or (foreign and not listing):
            return "classes"
        raise InputError(
            f"{root} has the folders {few(tops)}, which look like splits, but no class folders in "
            "them. Sort the images by class, or if those are the classes set data.folders=classes."
        )
    if any(split_in(top) == "train" for top in nested):
        if (
            len(named) > 1
            or not foreign
            or (len(foreign) == 1 and "train" in map(standard_split_name, nested))
        ):
            return "splits"
    elif named and not foreign:
        return "splits"
    elif all(below) and all(standard_split_name(name) for own in below for name in own):
        return "class/split" if len(set.union(*below)) > 1 else "classes"
    elif len(tops) < 2 or len(below[0]) < 2 or any(own != below[0] for own in below):
        return "classes"
    raise InputError(
        f"In {root}, the folders {few(tops, 4)} could be classes, or splits that hold the classes "
        f"{few(sorted(set.union(*below)), 4)}. Set data.folders to classes or splits."
    )
