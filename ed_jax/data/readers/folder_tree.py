"""A listing of image files by their first two folders, which may be classes or splits."""

import collections
import posixpath
import unicodedata
from collections.abc import Mapping
from typing import NamedTuple

from ed_jax.data.sources import few

Classes = dict[str, list[str]]  # Each class's files, relative to the root.


class Tree(NamedTuple):
    """The images under a root folder.

    Attributes:
      images: the files by top folder, and then by subfolder. The key `""` stands for no folder.
      notes: what was left out, for the user.
    """

    images: dict[str, Classes]
    notes: list[str]

    @property
    def top_folders(self) -> list[str]:
        """The sorted names of the top folders that hold images."""
        return sorted(top for top in self.images if top)

    def subfolders(self, top: str) -> set[str]:
        """Returns the names of a top folder's subfolders that hold images."""
        return {name for name in self.images[top] if name}

    def all_images(self, top: str) -> list[str]:
        """Returns the images in a top folder, with those in its subfolders."""
        return [file for files in self.images[top].values() for file in files]


def make_tree(image_files: list[str], other_files: list[str], passed_folders: list[str]) -> Tree:
    """Sorts images by their first two folders, with notes on the files and folders left out."""
    images: dict[str, Classes] = {}
    for file in image_files:
        top, subfolder = _first_two_folders(file)
        images.setdefault(top, {}).setdefault(subfolder, []).append(file)
    notes = []
    if other_files:
        notes.append(_note_on_other_files(other_files, images))
    if passed_folders:
        notes.append(f"Folders that give nothing: {few(passed_folders)}.")
    return Tree(images, notes)


def _first_two_folders(file: str) -> tuple[str, str]:
    """Returns a relative path's top folder and subfolder, with "" for one that it lacks."""
    folders = file.split("/")[:-1]
    top, subfolder = [*folders, "", ""][:2]
    # macOS spells accents in file names in another form than Linux does.
    return unicodedata.normalize("NFC", top), unicodedata.normalize("NFC", subfolder)


def _note_on_other_files(other_files: list[str], images: Mapping[str, Classes]) -> str:
    """Says how many files with each suffix are left out of each folder."""
    suffixes: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for file in other_files:
        folder = posixpath.join(*_first_two_folders(file)).rstrip("/")
        suffix = posixpath.splitext(file)[1].lower()
        suffixes[folder][suffix] += 1

    def is_root_or_has_images(folder: str) -> bool:
        top, _, subfolder = folder.partition("/")
        return not folder or subfolder in images.get(top, {})

    entries = []
    # The folders without any image come first, as each of them may be a lost class.
    for folder in sorted(suffixes, key=is_root_or_has_images):
        kinds = [f"{count:,} {suffix}".strip() for suffix, count in suffixes[folder].most_common()]
        entries.append(f"{folder or '.'}/ ({few(kinds, 3)})")
    return f"Files that are not read as images: {few(entries)}."
