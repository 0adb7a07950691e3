"""Folders of images by class: `root/class/x.jpg`, or `root/split/class/x.jpg`."""

import dataclasses
import os
import pathlib
import re
from collections.abc import Collection, Iterator

import numpy as np
from etils import epath

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.data import sources
from ed_jax.data.classes import outputs_for
from ed_jax.data.readers.folder_tree import Classes, Tree, make_tree
from ed_jax.data.sources import Catalog, few, fixed_order, standard_split_name
from ed_jax.data.tables.files import table_suffix

# HEIC is listed so that such photos are reported as unreadable, and not left out in silence.
_JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")
_OTHER_SUFFIXES = (".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
IMAGE_SUFFIXES = (*_JPEG_SUFFIXES, *_OTHER_SUFFIXES, ".heic")
_SYSTEM_FILES = ("thumbs.db", "desktop.ini")
_HELD_OUT_NAMES = ("eval", "evaluation", "holdout", "heldout")


@dataclasses.dataclass(frozen=True, eq=False)
class FolderSource:
    """Image files, read as bytes when they are asked for."""

    root: str
    files: np.ndarray  # Relative paths, as bytes: an array copies quickly to each worker.
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[bytes, int]:
        path = self.describe(index)
        remote = storage.is_remote(self.root)
        file = epath.Path(path) if remote else pathlib.Path(path)
        try:
            return storage.retrying(file.read_bytes, remote), int(self.labels[index])
        except Exception as error:  # A bucket's client has many kinds.
            raise InputError(
                f"Cannot read {path} ({' '.join(str(error).split())}). Once it can be read, the "
                "same command goes on."
            ) from None

    def describe(self, index: int) -> str:
        """Returns the file's path."""
        return f"{self.root}/{os.fsdecode(self.files[index])}"

    def suspects(self) -> np.ndarray:
        """Returns the indices of the local files that have another's size, and so may be copies."""
        if storage.is_remote(self.root):
            return np.array([], np.intp)
        sizes = []
        for index in range(len(self)):
            path = self.describe(index)
            # An unreadable file gets a size that no other has.
            sizes.append(os.path.getsize(path) if os.access(path, os.R_OK) else -index)
        _, codes, counts = np.unique(sizes, return_inverse=True, return_counts=True)
        return np.flatnonzero(counts[codes] > 1)


def open_folders(
    root: epath.Path, *, only: Collection[str] | None = None, reading: str = "auto"
) -> Catalog:
    """Lists the images. Classes are numbered by name, in the training split's sorted order.

    Args:
      root: the folder that holds the class folders, or the splits' folders.
      only: if given, the training split's other classes are left out.
      reading: the value of `data.folders`, which says what the top folders stand for.
    """
    tree = _list_tree(root)
    splits, layout_notes = _read_layout(tree, root, reading)
    train = "train" if "train" in splits else next(iter(splits))
    if only is not None:
        splits[train] = {name: files for name, files in splits[train].items() if name in only}
    class_names = tuple(sorted(splits[train]))

    def open_split(split: str) -> FolderSource:
        return _make_source(root, splits[split], class_names)

    printable_names = tuple(map(sources.printable, class_names))
    notes = (*tree.notes, *layout_notes)
    return Catalog(str(root), tuple(splits), open_split, printable_names, notes=notes)


def loose_images(folder: epath.Path) -> FolderSource | None:
    """Opens the images that lie directly in a folder, if any do. Their labels mean nothing."""
    names = [child.name for child in storage.visible_children(folder) if is_image(child.name)]
    return _make_source(folder, {"": names}, ("",)) if names else None


def _make_source(root: epath.Path, classes: Classes, class_names: tuple[str, ...]) -> FolderSource:
    """Labels one split's files by the place of their class among the training `class_names`."""
    names = sorted(classes)
    class_labels = outputs_for(names, class_names, by_number=False)
    if None in class_labels:
        name = names[class_labels.index(None)]
        raise InputError(
            f"{(root / classes[name][0]).parent} has the class {name!r}, which the training split "
            "lacks; rename or remove its folder."
        )
    files = np.array([os.fsencode(file) for name in names for file in sorted(classes[name])])
    labels = np.repeat(np.array(class_labels, np.int32), [len(classes[name]) for name in names])
    order = fixed_order(len(files))  # So that a slice of a split holds every class.
    return FolderSource(str(root), files[order], labels[order])


def is_image(name: str) -> bool:
    """Tells whether a file's name is that of a visible image."""
    return name.lower().endswith(IMAGE_SUFFIXES) and not storage.is_hidden(name)


def walk(root: epath.Path, passed: list[str]) -> Iterator[str]:
    """Yields every visible file in the order of the names, as a path relative to `root`.

    The folders that are passed over, as empty, unreadable or circular, are added to `passed`, each
    with its reason.
    """

    def note_unreadable(error: OSError) -> None:
        passed.append(f"{os.path.relpath(error.filename, root)}/ ({error.strerror})")

    remote = storage.is_remote(root)
    prefix = str(root).removeprefix("gs://")
    listing = root.walk() if remote else os.walk(root, onerror=note_unreadable, followlinks=True)
    # For each folder, its own real path and those of the folders through which it was reached.
    real_paths: dict[str, tuple[str, ...]] = {}
    for folder, subfolders, files in listing:
        below_root = os.fspath(folder).split(prefix, 1)[1]
        parts = below_root.split("/")[1:]
        relative = "/".join(parts)
        subfolders[:] = sorted(name for name in subfolders if not storage.is_hidden(name))
        if not remote:
            real_path = os.path.join(os.path.realpath(folder), "")  # It ends in a slash.
            ancestors = real_paths.get("/".join(parts[:-1]), ()) if parts else ()
            if any(ancestor.startswith(real_path) for ancestor in ancestors):
                passed.append(f"{relative}/ (a link to a folder above it)")
                subfolders.clear()
                continue
            real_paths[relative] = (*ancestors, real_path)
        if any(map(storage.is_hidden, parts)):
            continue
        visible_files = sorted(name for name in files if not storage.is_hidden(name))
        if parts and not subfolders and not visible_files:
            passed.append(f"{relative}/ (empty)")
        for name in visible_files:
            if name.lower() not in _SYSTEM_FILES:
                yield "/".join([*parts, name])


def _list_tree(root: epath.Path) -> Tree:
    passed: list[str] = []
    images = []
    other_files = []
    for file in walk(root, passed):
        if is_image(file):
            images.append(file)
        else:
            other_files.append(file)
    return make_tree(images, other_files, passed)


def words_in(name: str) -> list[str]:
    """Splits a name into lower-case words, at other characters than letters and in camel case."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def split_in(name: str) -> str | None:
    """Returns the one split that a name mentions, as `Training Set`, `x_test` or `valSet` do."""
    stems = [re.sub(r"(?<=.)(set|data)$", "", word) for word in words_in(name)]
    splits = set(map(standard_split_name, stems)) - {None}
    return splits.pop() if len(splits) == 1 else None


def _read_layout(
    tree: Tree, root: epath.Path, reading: str
) -> tuple[dict[str, Classes], list[str]]:
    """Returns each split's classes, and notes on the images that belong to none.

    `reading` is the value of `data.folders`: `classes`, `splits`, `class/split` or `auto`.
    """
    if not tree.top_folders:
        raise InputError(
            f"{root} holds no images in class folders. Expected {root}/CLASS/photo.jpg, .npz "
            f"arrays, a table, or a prepared TFDS data set. {' '.join(tree.notes)}".strip()
        )
    loose = tree.images.get("", {}).get("", [])
    notes = [f"Images in no class folder are not used: {few(loose, 3)}."] if loose else []
    if reading == "auto":
        reading = _guess_reading(tree, root)
    if reading == "classes":
        return {"train": {top: tree.all_images(top) for top in tree.top_folders}}, notes

    splits: dict[str, Classes] = {}
    for top in tree.top_folders:
        for subfolder, files in tree.images[top].items():
            if not subfolder:
                notes.append(
                    f"{len(files):,} images in {few([top])}/ have no class, and are not used."
                )
            elif reading == "class/split":
                splits.setdefault(subfolder, {})[top] = files
            else:
                splits.setdefault(top, {})[subfolder] = files
    return _with_standard_names(splits, root), notes


def _with_standard_names(splits: dict[str, Classes], root: epath.Path) -> dict[str, Classes]:
    """Renames the splits whose folders stand for `train`, `validation` or `test`."""
    # Beside a plain `train`, a name such as `train_extra` is a split of its own.
    has_plain_train = any(standard_split_name(folder) == "train" for folder in splits)
    standardize = standard_split_name if has_plain_train else split_in
    folder_of_split: dict[str, str] = {}
    for folder in splits:
        split = standardize(folder) or folder
        if split in folder_of_split:
            raise InputError(
                f"In {root}, both {folder_of_split[split]} and {folder} would be the {split} "
                "split; merge them, or rename one."
            )
        folder_of_split[split] = folder
    return {split: splits[folder] for split, folder in folder_of_split.items()}


def _guess_reading(tree: Tree, root: epath.Path) -> str:
    """Guesses from their names whether the top folders are classes or splits, or asks the user."""
    tops = tree.top_folders
    split_like = [top for top in tops if split_in(top) or top.lower() in _HELD_OUT_NAMES]
    others = [top for top in tops if top not in split_like]
    nested = [top for top in tops if tree.subfolders(top)]
    if not nested:
        _check_flat_folders_are_classes(root, tops, split_like)
        return "classes"

    subfolders = [tree.subfolders(top) for top in tops]
    all_subfolders = set.union(*subfolders)
    if any(split_in(top) == "train" for top in nested):
        # A lone class may be called `train` too, so the other folders must bear it out.
        has_plain_train = "train" in map(standard_split_name, nested)
        if len(split_like) > 1 or not others or (len(others) == 1 and has_plain_train):
            return "splits"
    elif not others:
        return "splits"
    elif all(subfolders) and all(map(standard_split_name, all_subfolders)):
        return "class/split" if len(all_subfolders) > 1 else "classes"
    else:
        # Splits would each hold the same classes, and at least two of them.
        same_subfolders = all(names == all_subfolders for names in subfolders)
        if len(tops) < 2 or len(all_subfolders) < 2 or not same_subfolders:
            return "classes"
    raise InputError(
        f"In {root}, the folders {few(tops, 4)} could be classes, or splits that hold the classes "
        f"{few(sorted(all_subfolders), 4)}. Set data.folders to classes or splits."
    )


def _check_flat_folders_are_classes(
    root: epath.Path, tops: list[str], split_like: list[str]
) -> None:
    """Refuses folders that hold their images directly, but are named as several splits."""
    has_table = any(map(table_suffix, storage.visible_children(root)))  # It may list the labels.
    num_splits = len({split_in(top) or top for top in split_like})
    all_split_like = len(split_like) == len(tops)
    if num_splits >= 2 and (all_split_like or has_table):
        raise InputError(
            f"{root} has the folders {few(tops)}, which look like splits, but no class folders in "
            "them. Sort the images by class, or if those are the classes set data.folders=classes."
        )
