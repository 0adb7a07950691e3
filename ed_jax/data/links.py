"""What links examples, so that they are held out together: ids, identical inputs and time."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import scipy.sparse

from ed_jax.core.errors import InputError
from ed_jax.data.images import decode_image
from ed_jax.data.sources import ArraySource, Source
from ed_jax.data.targets import MAX_READ

MIN_GROUPS = 8  # Fewer are too few to split by, unless the user asks for it.
_MAX_SHARE = 0.8  # Of the rows, in one group.


@dataclasses.dataclass(frozen=True, eq=False)
class Links:
    """What is known of one split's rows.

    Attributes:
      groups: each row's group.
      by: the names of what made the groups.
      times: each row's, if the last rows are to be held out. `clock` names them.
    """

    groups: np.ndarray
    by: tuple[str, ...] = ()
    times: np.ndarray | None = None
    clock: str = ""

    def joined(self, keys: np.ndarray | None, name: str, asked: bool = False) -> "Links":
        """Rows with equal keys share a group too, if that leaves enough groups to split by."""
        if keys is None or (keys := numbered(keys)).max() + 1 == len(keys):
            return self
        size = len(keys)
        edges = np.ones(size, bool), (self.groups, size + keys)
        graph = scipy.sparse.coo_array(edges, shape=(2 * size, 2 * size))
        groups = numbered(scipy.sparse.csgraph.connected_components(graph, False)[1][self.groups])
        counts = np.bincount(groups)
        if not asked and (len(counts) < MIN_GROUPS or counts.max() > _MAX_SHARE * size):
            return self
        return dataclasses.replace(self, groups=groups, by=(*self.by, name))

    def units(self) -> tuple[np.ndarray, bool]:
        """Numbers what is held out whole, and says whether the numbers are in order of time."""
        if self.times is not None:
            starts = np.full(len(self.groups), np.inf)
            np.minimum.at(starts, self.groups, self.times)
            ranks = np.unique(starts[self.groups], return_inverse=True)[1]
            if ranks.max() + 1 >= MIN_GROUPS or not self.by:
                return ranks, True
        return self.groups, False


def numbered(keys: np.ndarray) -> np.ndarray:
    """Numbers equal keys alike, in the order of their first rows."""
    _, first, codes = np.unique(keys, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[codes]


def by_ids(count: int, ids: Mapping[str, np.ndarray], asked: bool = False) -> Links:
    """The finest ids come first, as another may join all rows."""
    links = Links(np.arange(count))
    for name in sorted(ids, key=lambda name: -len(np.unique(ids[name]))):
        links = links.joined(ids[name], name, asked)
    return links


def column_hashes(columns: Callable[[], Iterable[np.ndarray]]) -> np.ndarray | None:
    """A hash of each row. None if a few categories make most of their combinations anyway."""
    hashes: Any = np.uint64(0)
    for column in columns():
        values = np.where(np.isnan(column := column + np.float64(0)), np.nan, column)
        hashes = (hashes ^ values.view(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    combinations, count = 1, len(np.unique(hashes))
    for column in columns():
        combinations *= (own := len(np.unique(column)))
        if own > 10 or combinations > 2 * count:
            return hashes
    return None


def input_hashes(source: Source) -> np.ndarray | None:
    """The same for a source's inputs. None also if they are too many to read."""
    if isinstance(source, ArraySource) and source.inputs.ndim == 2 and source.inputs.shape[1] < 99:
        return column_hashes(lambda: source.inputs.T)
    if len(source) > MAX_READ and not isinstance(source, ArraySource):
        return None
    hashes = np.arange(len(source))
    for index in source.suspects() if hasattr(source, "suspects") else range(len(source)):
        content = source[index][0]
        hashes[index] = hash(content if isinstance(content, bytes) else (content + 0).tobytes())
    for index in np.flatnonzero(np.bincount(codes := numbered(hashes))[codes] > 1).tolist():
        if isinstance(content := source[index][0], bytes):
            try:
                decode_image(content, "")
            except InputError:  # Mending such a file must not change the split.
                hashes[index] = index
    return hashes
