"""Folders of images by class: `root/class/x.jpg`, or `root/split/class/x.jpg`."""

import dataclasses
import os
import unicodedata
from collections.abc import Collection, Mapping

import numpy as np
from etils import epath

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.data.sources import Catalog, fixed_order, standard_split_name

# HEIC is listed so that such photos are reported as unreadable, and not left out in silence.
_JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")
_OTHER_SUFFIXES = (".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
IMAGE_SUFFIXES = (*_JPEG_SUFFIXES, *_OTHER_SUFFIXES, ".heic")


@dataclasses.dataclass(frozen=True, eq=False)
class FolderSource:
    """Image files, read as bytes when they are asked for."""

    root: str
    files: np.ndarray  # Relative paths, as bytes: an array copies quickly to each worker.
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[bytes, int]:
        return epath.Path(self.describe(index)).read_bytes(), int(self.labels[index])

    def describe(self, index: int) -> str:
        """The file's path."""
        return f"{self.root}/{os.fsdecode(self.files[index])}"


def open_folders(root: epath.Path, *, only: Collection[str] | None = None) -> Catalog:
    """Lists the images. Classes are numbered by name, in the training split's sorted order.

    With `only`, the training split's other classes are left out.
    """
    children = [child for child in storage.visible_children(root) if child.is_dir()]
    if any(standard_split_name(child.name) == "train" for child in children):
        folders = {standard_split_name(child.name) or child.name: child for child in children}
    else:
        folders = {"train": root}
    train = _list_classes(folders["train"])
    train = {name: files for name, files in train.items() if only is None or name in only}
    class_names = tuple(sorted(train))

    def open_split(name: str) -> FolderSource:
        classes = train if name == "train" else _list_classes(folders[name])
        return _source(folders[name], classes, class_names)

    return Catalog(str(root), tuple(folders), open_split, class_names)


def loose_images(folder: epath.Path) -> FolderSource | None:
    """The images that lie directly in a folder, if there are any. Their labels mean nothing."""
    names = [child.name for child in storage.visible_children(folder) if _is_image(child.name)]
    return _source(folder, {"": names}, ("",)) if names else None


def _source(
    folder: epath.Path, classes: Mapping[str, list[str]], class_names: tuple[str, ...]
) -> FolderSource:
    numbers = {name: number for number, name in enumerate(class_names)}
    if unknown := sorted(set(classes) - set(numbers)):
        raise InputError(
            f"{folder} has the class {unknown[0]!r}, which the training split lacks; "
            "rename or remove its folder."
        )
    names = sorted(classes)
    files = np.array([os.fsencode(file) for name in names for file in classes[name]])
    labels = np.repeat([numbers[name] for name in names], [len(classes[name]) for name in names])
    order = fixed_order(len(files))  # So that a slice of a split holds every class.
    return FolderSource(str(folder), files[order], labels[order].astype(np.int32))


def _list_classes(folder: epath.Path) -> dict[str, list[str]]:
    """The images under each class folder, at any depth, relative to `folder`."""
    classes: dict[str, list[str]] = {}
    prefix = str(folder).removeprefix("gs://")
    walk = folder.walk() if storage.is_remote(folder) else os.walk(folder, followlinks=True)
    for parent, subfolders, files in walk:
        subfolders[:] = [name for name in subfolders if not storage.is_hidden(name)]
        parts = os.fspath(parent).split(prefix, 1)[1].split("/")[1:]
        if parts and not any(map(storage.is_hidden, parts)):
            images = ["/".join([*parts, name]) for name in files if _is_image(name)]
            if images:  # macOS spells accents in file names in another form than Linux does.
                classes.setdefault(unicodedata.normalize("NFC", parts[0]), []).extend(images)
    if not classes:
        raise InputError(
            f"{folder} holds no images in class folders. Expected {folder}/CLASS/photo.jpg, "
            ".npz arrays, or a prepared TFDS data set."
        )
    return {name: sorted(files) for name, files in classes.items()}


def _is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES) and not storage.is_hidden(name)
