"""Folders of images by class: `root/class/x.jpg`, or `root/split/class/x.jpg`."""

import dataclasses
import os
import pathlib
from collections.abc import Collection, Mapping

import numpy as np
from etils import epath

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.data._classes import outputs_for
from ed_jax.data.readers import _tree
from ed_jax.data.readers._tree import IMAGE_SUFFIXES as IMAGE_SUFFIXES
from ed_jax.data.sources import Catalog, fixed_order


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
            return storage._retrying(file.read_bytes, remote), int(self.labels[index])
        except Exception as error:  # A bucket's client has many kinds.
            raise InputError(
                f"Cannot read {path} ({' '.join(str(error).split())}). Once it can be read, the "
                "same command goes on."
            ) from None

    def describe(self, index: int) -> str:
        """The file's path."""
        return f"{self.root}/{os.fsdecode(self.files[index])}"


def open_folders(
    root: epath.Path, *, only: Collection[str] | None = None, reading: str = "auto"
) -> Catalog:
    """Lists the images. Classes are numbered by name, in the training split's sorted order.

    With `only`, the training split's other classes are left out. `reading` is `data.folders`.
    """
    tree = _tree.list_tree(root)
    splits, notes = _tree.read_shape(tree, root, reading)
    first = "train" if "train" in splits else next(iter(splits))
    splits[first] = {
        name: own for name, own in splits[first].items() if only is None or name in only
    }
    names = tuple(sorted(splits[first]))

    def open_split(split: str) -> FolderSource:
        return _source(root, splits[split], names)

    printed = tuple(map(_tree.printable, names))
    return Catalog(str(root), tuple(splits), open_split, printed, notes=(*tree.notes, *notes))


def loose_images(folder: epath.Path) -> FolderSource | None:
    """The images that lie directly in a folder, if there are any. Their labels mean nothing."""
    names = [child.name for child in storage.visible_children(folder) if _tree.is_image(child.name)]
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
