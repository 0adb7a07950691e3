"""What every kind of data is read into: random-access sources of labelled examples."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

_FINGERPRINTED_EXAMPLES = 16


class Source(Protocol):
    """The examples of one split, as `(input, label)` by index.

    An input is an array, or the bytes of an image file.
    """

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> tuple[np.ndarray | bytes, int]: ...

    def describe(self, index: int, /) -> str:
        """Says where an example comes from, for error messages."""


@dataclasses.dataclass(frozen=True, eq=False)
class ArraySource:
    """Examples in memory. Images are `[n, height, width, channels]`, uint8 or floats in [0, 1]."""

    inputs: np.ndarray
    labels: np.ndarray
    origin: str

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, Any]:
        label = self.labels[index]
        if isinstance(label, np.integer):
            label = int(label)
        return self.inputs[index], label

    def describe(self, index: int) -> str:
        """Names an example by its number."""
        return f"example {index} of {self.origin}"


@dataclasses.dataclass(frozen=True, eq=False)
class Subset:
    """The examples of another source that lie at `indices`."""

    source: Source
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> tuple[np.ndarray | bytes, int]:
        return self.source[int(self.indices[index])]

    def describe(self, index: int) -> str:
        """Names an example by its place in the whole source."""
        return self.source.describe(int(self.indices[index]))


@dataclasses.dataclass(frozen=True, eq=False)
class Relabelled:
    """A source with its classes numbered anew."""

    source: Source
    labels: tuple[int, ...]  # The new label for each old one.

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> tuple[np.ndarray | bytes, int]:
        content, label = self.source[index]
        return content, self.labels[label]

    def describe(self, index: int) -> str:
        """Names an example as the underlying source does."""
        return self.source.describe(index)


@dataclasses.dataclass(frozen=True)
class Catalog:
    """The splits and classes that a reader found at one location.

    Attributes:
      origin: the location, for messages.
      splits: the names of its splits. Data that is not split has only `train`.
      open: reads a split, given its name.
      class_names: the classes' names, in the order of their labels.
      main_score: the score by which its makers judge a model.
      notes: what its reader chose or changed, to be shown.
      encode: present if the inputs depend on the training split, as a table's do.
        `encode(splits)` returns the final splits, their `Dataset.encoding`, and further notes.
      links: returns a split's `Links` by ids and time, if the reader knows of any.
      hashes: returns a hash of each of a split's inputs, if those are not encoded yet.
    """

    origin: str
    splits: tuple[str, ...]
    open: Callable[[str], Source]
    class_names: tuple[str, ...]
    main_score: str = "accuracy"
    notes: tuple[str, ...] = ()
    encode: Callable[..., Any] | None = None
    links: Callable[[str], Any] | None = None
    hashes: Callable[[str], np.ndarray | None] | None = None


_SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "validation": "validation",
    "val": "validation",
    "valid": "validation",
    "dev": "validation",
    "test": "test",
    "testing": "test",
}


def standard_split_name(name: str) -> str | None:
    """Returns `train`, `validation` or `test` for their usual spellings, and otherwise None."""
    return _SPLIT_NAMES.get(name.lower())


def select(source: Source, indices: np.ndarray) -> Source:
    """Returns the examples at `indices`. An `ArraySource` stays one."""
    if isinstance(source, ArraySource):
        return ArraySource(source.inputs[indices], source.labels[indices], source.origin)
    return Subset(source, indices)


def fixed_order(size: int) -> np.ndarray:
    """Returns one shuffle for all seeds and hosts, from the generator that NumPy keeps frozen."""
    return np.random.RandomState(0).permutation(size)


def sample(source: Source, count: int) -> Source:
    """Picks `count` examples, the same every time, or all of them if `count` is 0 or too large."""
    if not 0 < count < len(source):
        return source
    return select(source, fixed_order(len(source))[:count])


def fingerprinted(source: Source) -> list[int]:
    """Returns the indices of the examples that stand for a streamed split in its `fingerprint`."""
    return np.linspace(0, len(source) - 1, _FINGERPRINTED_EXAMPLES).astype(int).tolist()


def fingerprint(source: Source) -> str:
    """Hashes a split's content, wherever it lies: all of an array, or else 16 spaced examples."""
    digest = hashlib.sha256(str(len(source)).encode())
    if isinstance(source, ArraySource):
        digest.update(np.ascontiguousarray(source.inputs).data)
        label_dtype = "<f4" if source.labels.dtype.kind == "f" else "<i4"
        digest.update(source.labels.astype(label_dtype).tobytes())
    else:
        for index in fingerprinted(source):
            content, label = source[index]
            label_text = str(np.asarray(label).tolist())
            digest.update(bytes(content) + label_text.encode())
    return digest.hexdigest()[:16]


def few(names: Sequence[str], most: int = 10) -> str:
    """Lists the first few names for a message, and says how many more there are."""
    more = f", and {len(names) - most:,} more" if len(names) > most else ""
    return printable(", ".join(names[:most])) + more


def printable(name: str) -> str:
    """Escapes the bytes of a name that are not UTF-8, such as an old archive leaves behind."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
