"""Data that is passed in Python: pairs of arrays or of data frames, and random-access sources."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ed_jax.core.errors import InputError
from ed_jax.data.links import Links, by_ids
from ed_jax.data.readers.conversions import (
    as_inputs,
    as_targets,
    by_name,
    check_same_row_order,
    columns_of,
)
from ed_jax.data.sources import ArraySource, Catalog, Source, sample, standard_split_name
from ed_jax.data.spec import DataSpec
from ed_jax.data.targets import as_float32

# At most this many of a source's examples are read at the start, for its targets and fingerprint.
MAX_SCANNED = 50_000
_EXAMPLES_FOR_RANGE = 100


@dataclasses.dataclass(frozen=True, eq=False)
class _CheckedSource:
    """A user's source, whose examples are checked as they are read.

    Attributes:
      items: anything with a length that gives `(x, y)` for an index.
      origin: its name in messages.
      shape: the shape that every input must have, once it is known.
      encode: converts an array of the user's targets to the task's.
    """

    items: Any
    origin: str
    shape: tuple[int, ...] | None = None
    encode: Callable[[np.ndarray], np.ndarray] = np.asarray

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> tuple[np.ndarray, Any]:
        item = self.items[index]
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise InputError(
                f"{self.describe(index)} is a {type(item).__name__}; pass (x, y), or a source "
                "that yields such pairs."
            )
        x = as_inputs(item[0], self.describe(index), feature_ndim=1)
        if self.shape is not None and x.shape != self.shape:
            raise InputError(
                f"{self.describe(index)} has shape {list(x.shape)}, and the first has "
                f"{list(self.shape)}; crop or pad all examples to one shape."
            )
        targets = as_targets([item[1]], self.describe(index))
        return x, self.encode(targets)[0]

    def describe(self, index: int) -> str:
        return f"example {index} of {self.origin}"


class _ColumnNames(NamedTuple):
    """The columns of the training split's `x` and `y`. Each is empty unless it is a data frame."""

    inputs: list[str]
    targets: list[str]


class _OpenedSplit(NamedTuple):
    """One split, with the targets that were read from it."""

    source: ArraySource | _CheckedSource
    targets: np.ndarray
    input_hash: bytes  # It is empty for arrays, all of which `sources.fingerprint` hashes.

    def encoded(self, encode: Callable[[np.ndarray], np.ndarray]) -> Source:
        """Returns the source with its targets converted by `encode`."""
        if isinstance(self.source, ArraySource):
            return dataclasses.replace(self.source, labels=encode(self.source.labels))
        return dataclasses.replace(self.source, encode=encode)


def open_objects(
    data: Any, read_targets: Callable[..., Any], spec: DataSpec, groups: Any = None
) -> tuple[Catalog, int, str, dict[str, Any]]:
    """Checks the data that a user passed in Python, and makes a catalog of it.

    Args:
      data: a pair `(x, y)` or a source of such pairs, or a dict of either by split.
      read_targets: the task's `Task.read_targets`.
      spec: the config's `data.*` keys.
      groups: an id for each training example, or a dict of such ids by split.

    Returns:
      The catalog, the number of outputs, a hash of what was read, and entries for the
      `Dataset.encoding`.
    """
    data_by_split = _name_splits(data)
    columns = _training_columns(data_by_split["train"], spec)
    opened = {
        name: _open_split(data_by_split[name], f"the {name} data", spec.num_classes, columns)
        for name in sorted(data_by_split)
    }
    first_inputs = {name: as_float32(split.source[0][0]) for name, split in opened.items()}
    _check_splits_alike(first_inputs, [split.targets for split in opened.values()])
    content_hash = _hash_content(opened.values())

    all_targets = np.concatenate([split.targets for split in opened.values()])
    num_outputs, encode, class_names = read_targets(all_targets, spec.num_classes)
    splits = {name: split.encoded(encode) for name, split in opened.items()}
    encoding = _describe_inputs(opened["train"].source, first_inputs["train"], columns)
    links = None if groups is None else _links_by_groups(groups, data_by_split, splits)
    catalog = Catalog("data", tuple(splits), splits.__getitem__, class_names, links=links)
    return catalog, num_outputs, content_hash, encoding


def _is_pair(split: Any) -> bool:
    """Tells `(x, y)` from a source, even from a list of two examples."""
    return isinstance(split, tuple | list) and len(split) == 2 and not isinstance(split[0], tuple)


def _name_splits(data: Any) -> dict[str, Any]:
    """Returns the user's data by split, under the names `train`, `validation` and `test`."""
    # A short list holds arrays, as `train_test_split` returns them, and not examples.
    if isinstance(data, tuple | list) and len(data) <= 4 and not _is_pair(data):
        raise InputError(
            f"data has {len(data)} parts; pass (x, y), or name the splits, as in "
            "{'train': (x, y), 'test': (x, y)}."
        )
    if not isinstance(data, Mapping):
        return {"train": data}
    names = [standard_split_name(str(key)) for key in data]
    has_repeats = len(set(names)) < len(names)
    if "train" not in names or None in names or has_repeats:
        raise InputError(
            f"data has the keys {list(data)}; pass (x, y), or a dict of such pairs under train "
            "and, if you have them, validation and test."
        )
    return dict(zip(map(str, names), data.values(), strict=True))


def _training_columns(train: Any, spec: DataSpec) -> _ColumnNames:
    """Names the columns to read from every split. A stored run's inputs keep their order."""
    if not _is_pair(train):
        return _ColumnNames([], [])
    x, y = train
    input_names = [str(key) for key in columns_of(x)]
    if input_names:
        input_names = spec.stored.get("input_names", input_names)
    return _ColumnNames(input_names, [str(key) for key in columns_of(y)])


def _open_split(split: Any, origin: str, num_outputs: int, columns: _ColumnNames) -> _OpenedSplit:
    is_sequence = hasattr(split, "__len__") and hasattr(split, "__getitem__")
    if not is_sequence or len(split) == 0:
        raise InputError(f"{origin} must be (x, y), or a source with len and [i], and not empty.")
    if isinstance(split, str):
        raise InputError("data= takes arrays or a source; for a location, set config.data.path.")
    if hasattr(split, "shape") and columns_of(split):
        raise InputError(
            f"{origin} has named columns; pass (x, y), such as (frame[features], frame[label]). "
            "Or save it as a table, and set data.path and data.label_column."
        )
    if _is_pair(split):
        return _open_pair(split[0], split[1], origin, columns)
    return _open_source(split, origin, num_outputs)


def _open_pair(x: Any, y: Any, origin: str, columns: _ColumnNames) -> _OpenedSplit:
    check_same_row_order(x, y, f"y of {origin}")
    x = by_name(x, columns.inputs, origin)
    y = by_name(y, columns.targets, origin)
    x = as_inputs(x, origin, feature_ndim=2)
    y = as_targets(y, origin)
    if x.ndim < 2 or y.shape[:1] != x.shape[:1] or len(x) == 0:
        raise InputError(
            f"In {origin}, x has shape {list(x.shape)} and y {list(y.shape)}. They need the "
            "same length, with one row for each example; for one feature, pass x[:, None]."
        )
    return _OpenedSplit(ArraySource(x, y, origin), y, input_hash=b"")


def _open_source(items: Any, origin: str, num_outputs: int) -> _OpenedSplit:
    """Wraps a random-access source, and reads up to `MAX_SCANNED` evenly spaced examples."""
    if len(items) > MAX_SCANNED and not num_outputs:
        raise InputError(
            f"{origin} has over {MAX_SCANNED:,} examples, too many to search for its classes; "
            "set data.num_classes to the number of outputs."
        )
    first_input, _ = _CheckedSource(items, origin)[0]
    source = _CheckedSource(items, origin, first_input.shape)
    scanned = np.linspace(0, len(items) - 1, min(len(items), MAX_SCANNED)).round().astype(int)
    digest = hashlib.sha256()
    targets = []
    for index in scanned.tolist():
        x, y = source[index]
        digest.update(as_float32(x).tobytes())
        targets.append(y)
    return _OpenedSplit(source, as_targets(targets, origin), digest.digest())


def _check_splits_alike(first_inputs: Mapping[str, np.ndarray], targets: list[np.ndarray]) -> None:
    input_kinds = {name: f"{x.dtype}{list(x.shape)}" for name, x in first_inputs.items()}
    # Targets must agree in shape, and in whether they are texts.
    target_kinds = {(y.shape[1:], y.dtype.kind == "U") for y in targets}
    if len(set(input_kinds.values())) > 1 or len(target_kinds) > 1:
        raise InputError(
            f"The splits' inputs ({input_kinds}) or targets differ in kind; make them alike."
        )


def _hash_content(splits: Iterable[_OpenedSplit]) -> str:
    digest = hashlib.sha256()
    for split in splits:
        digest.update(split.input_hash + split.targets.tobytes())
    return digest.hexdigest()[:16]


def _describe_inputs(
    train: Source, first_input: np.ndarray, columns: _ColumnNames
) -> dict[str, Any]:
    """Records a frame's `input_names`, or the `input_range` of arrays that are no 8-bit pixels."""
    encoding: dict[str, Any] = {}
    if columns.inputs:
        encoding["input_names"] = columns.inputs
    if first_input.ndim > 1 and first_input.dtype != np.uint8:
        examples = sample(train, _EXAMPLES_FOR_RANGE)
        values = np.stack([np.asarray(examples[i][0]) for i in range(len(examples))])
        encoding["input_range"] = [values.min().item(), values.max().item()]
    return encoding


def _links_by_groups(
    groups: Any, data_by_split: Mapping[str, Any], splits: Mapping[str, Source]
) -> Callable[[str], Links]:
    """Makes a `Catalog.links` that keeps examples with the same id in `groups` together."""
    if not isinstance(groups, Mapping):
        groups = {"train": groups}
    ids_by_split = {standard_split_name(str(key)): ids for key, ids in groups.items()}
    if not set(ids_by_split) <= set(splits):
        raise InputError("groups= has a key that data= lacks; name the same splits in both.")

    def links(split: str) -> Links:
        count = len(splits[split])
        ids = ids_by_split.get(split)
        if ids is None:
            return by_ids(count, {})
        if _is_pair(data_by_split[split]):
            check_same_row_order(data_by_split[split][0], ids, "groups=")
        if np.shape(ids) != (count,):
            raise InputError(f"groups= needs one id for each of the {count:,} {split} examples.")
        return by_ids(count, {"value of groups=": np.asarray(ids).astype(str)}, asked=True)

    return links
