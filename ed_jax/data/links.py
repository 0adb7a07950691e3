"""What links examples, so that they are held out together: ids, identical inputs and time."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import scipy.sparse

from ed_jax.core.errors import InputError
from ed_jax.data.images import decode_image
from ed_jax.data.sources import ArraySource, Source
from ed_jax.data.targets import MAX_READ

# Unless the user asks for them, groups are used only if there are at least this many, and none
# holds more than this share of the rows.
MIN_GROUPS = 8
_MAX_GROUP_SHARE = 0.8
# A column with more distinct values than this is no category.
_MAX_CATEGORIES = 10
# Arrays with more features than this are hashed row by row.
_MAX_HASHED_COLUMNS = 98


@dataclasses.dataclass(frozen=True, eq=False)
class Links:
    """What ties the rows of one split to one another.

    Attributes:
      groups: the number of each row's group.
      by: the names of what made the groups, such as id columns. It is empty if no rows are linked.
      times: each row's time, if the last rows are to be held out.
      clock: the name of what gives the times, for notes.
    """

    groups: np.ndarray
    by: tuple[str, ...] = ()
    times: np.ndarray | None = None
    clock: str = ""

    def joined(self, keys: np.ndarray | None, name: str, asked: bool = False) -> "Links":
        """Merges the groups of rows with equal keys, if that leaves enough groups to split by.

        Args:
          keys: one key for each row, or None to change nothing.
          name: what the keys are, for `by`.
          asked: whether the user named these keys, in which case any number of groups will do.
        """
        if keys is None:
            return self
        keys = number_by_first_row(keys)
        all_distinct = keys.max() + 1 == len(keys)
        if all_distinct:
            return self
        groups = _merge_groups(self.groups, keys)
        sizes = np.bincount(groups)
        too_coarse = len(sizes) < MIN_GROUPS or sizes.max() > _MAX_GROUP_SHARE * len(keys)
        if too_coarse and not asked:
            return self
        return dataclasses.replace(self, groups=groups, by=(*self.by, name))

    def units(self) -> tuple[np.ndarray, bool]:
        """Numbers the units, which are the sets of rows that are held out whole.

        With times, the groups that begin at the same time form one unit. Without times, or if
        that would leave too few units, each group is a unit.

        Returns:
          Each row's unit, and whether the units are numbered in order of time.
        """
        if self.times is not None:
            group_starts = np.full(len(self.groups), np.inf)
            np.minimum.at(group_starts, self.groups, self.times)
            _, ranks = np.unique(group_starts[self.groups], return_inverse=True)
            if ranks.max() + 1 >= MIN_GROUPS or not self.by:
                return ranks, True
        return self.groups, False


def _merge_groups(groups: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Numbers the sets of rows that are connected by sharing a group or a key."""
    # The graph has a node for each group, then one for each key. Each row is an edge.
    num_rows = len(keys)
    edges = (groups, num_rows + keys)
    shape = (2 * num_rows, 2 * num_rows)
    graph = scipy.sparse.coo_array((np.ones(num_rows, bool), edges), shape=shape)
    _, component_of_node = scipy.sparse.csgraph.connected_components(graph, directed=False)
    return number_by_first_row(component_of_node[groups])


def number_by_first_row(keys: np.ndarray) -> np.ndarray:
    """Replaces each key by a number from 0, in the order in which the keys first appear."""
    _, first_rows, codes = np.unique(keys, return_index=True, return_inverse=True)
    ranks = np.argsort(np.argsort(first_rows))
    return ranks[codes]


def by_ids(count: int, ids: Mapping[str, np.ndarray], asked: bool = False) -> Links:
    """Links those of `count` rows that share a value in any of the named columns of ids."""
    links = Links(np.arange(count))
    # The finest ids come first, as a coarser one may join all rows, and is then passed over.
    for name in sorted(ids, key=lambda name: -len(np.unique(ids[name]))):
        links = links.joined(ids[name], name, asked)
    return links


def column_hashes(columns: Callable[[], Iterable[np.ndarray]]) -> np.ndarray | None:
    """Hashes each row of the numeric columns that `columns()` yields.

    Returns None if the columns are a few categories and the rows cover most of their combinations,
    as equal rows are then to be expected, and are no copies.
    """
    hashes = np.zeros((), np.uint64)
    for column in columns():
        # Equal values need equal bits: adding zero turns −0 into 0, and all NaNs become one.
        values = column + np.float64(0)
        bits = np.where(np.isnan(values), np.nan, values).view(np.uint64)
        hashes = (hashes ^ bits) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)

    num_distinct_rows = len(np.unique(hashes))
    num_combinations = 1
    for column in columns():
        num_values = len(np.unique(column))
        num_combinations *= num_values
        if num_values > _MAX_CATEGORIES or num_combinations > 2 * num_distinct_rows:
            return hashes
    return None


def input_hashes(source: Source) -> np.ndarray | None:
    """Hashes each of a source's inputs, so that copies can be kept together.

    Returns None if the inputs are too many to read, or are categories that repeat by nature.
    """
    if isinstance(source, ArraySource):
        inputs = source.inputs
        if inputs.ndim == 2 and inputs.shape[1] <= _MAX_HASHED_COLUMNS:
            return column_hashes(lambda: inputs.T)
    elif len(source) > MAX_READ:
        return None

    hashes = np.arange(len(source))  # An input that is not hashed equals no other.
    candidates = source.suspects() if hasattr(source, "suspects") else range(len(source))
    for index in candidates:
        content = source[index][0]
        if not isinstance(content, bytes):
            content = (content + 0).tobytes()  # Adding zero turns −0 into 0.
        hashes[index] = hash(content)

    codes = number_by_first_row(hashes)
    has_copy = np.bincount(codes)[codes] > 1
    for index in np.flatnonzero(has_copy).tolist():
        if _is_unreadable_image(source[index][0]):  # Mending such a file must not change the split.
            hashes[index] = index
    return hashes


def _is_unreadable_image(content: np.ndarray | bytes) -> bool:
    if not isinstance(content, bytes):
        return False
    try:
        decode_image(content, "")
    except InputError:
        return True
    return False
