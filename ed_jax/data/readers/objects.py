"""Data that is passed in Python: pairs of arrays or of data frames, and random-access sources."""

import collections
import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ed_jax.core.errors import InputError
from ed_jax.data.links import Links, by_ids
from ed_jax.data.sources import ArraySource, Catalog, sample, standard_split_name
from ed_jax.data.spec import DataSpec
from ed_jax.data.targets import as_float32


def columns_of(frame: Any) -> list[Any]:
    """The keys of a data frame or of a dict of columns. Anything else has none."""
    if isinstance(frame, Mapping):
        return list(frame)
    return list(getattr(frame, "column_names", getattr(frame, "columns", ())))


def by_name(frame: Any, names: Sequence[str], origin: str) -> Any:
    """The named columns as one array `[n, names]`. Without names on either side, `frame` itself."""
    keys = columns_of(frame)
    if not keys or not names:
        return frame
    counts, named = collections.Counter(map(str, keys)), {str(key): key for key in keys}
    for name in names:
        if counts[name] != 1:
            raise InputError(
                f"Training has the column {name!r}, and {origin} has {counts[name]} of that "
                "name; give it exactly one."
            )
    columns = [np.asarray(frame[named[name]]) for name in names]
    if len({x.shape for x in columns}) > 1 or columns[0].ndim != 1:
        raise InputError(f"Pass {origin} as one array, or as columns with one value for each row.")
    numbers = all(x.dtype.kind in "biuf" for x in columns)
    return np.stack(columns if numbers else [x.astype(object) for x in columns], axis=1)


# So many of a source's examples are read at the start, for its targets and its fingerprint.
MAX_SCANNED = 50_000


@dataclasses.dataclass(frozen=True, eq=False)
class _Items:
    """A user's source, whose examples are checked as they are read."""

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
        x = as_inputs(item[0], self.describe(index), features=1)
        if self.shape is not None and x.shape != self.shape:
            raise InputError(
                f"{self.describe(index)} has shape {list(x.shape)}, and the first has "
                f"{list(self.shape)}; crop or pad all examples to one shape."
            )
        return x, self.encode(_targets([item[1]], self.describe(index)))[0]

    def describe(self, index: int) -> str:
        return f"example {index} of {self.origin}"


def open_objects(
    data: Any, read_targets: Callable[..., Any], spec: DataSpec, groups: Any = None
) -> tuple[Catalog, int, str, dict[str, Any]]:
    """The splits, the number of outputs, a hash of what was read, and its `Dataset.encoding`.

    See `Task.read_targets`, and `train_and_evaluate` for `groups`.
    """
    num_outputs = spec.num_classes
    if isinstance(data, tuple | list) and len(data) <= 4 and not _is_pair(data):
        raise InputError(
            f"data has {len(data)} parts; pass (x, y), or name the splits, as in "
            "{'train': (x, y), 'test': (x, y)}."
        )
    given = data if isinstance(data, Mapping) else {"train": data}
    names = [standard_split_name(str(name)) for name in given]
    if "train" not in names or None in names or len(set(names)) < len(names):
        raise InputError(
            f"data has the keys {list(given)}; pass (x, y), or a dict of such pairs under train "
            "and, if you have them, validation and test."
        )
    given = dict(zip(map(str, names), given.values(), strict=True))
    pair = given["train"] if _is_pair(given["train"]) else (None, None)
    columns = [list(map(str, columns_of(part))) for part in pair]
    columns[0] = columns[0] and spec.stored.get("input_names", columns[0])
    digest, opened, targets = hashlib.sha256(), {}, []
    for name in sorted(given):
        opened[name], found, content = _open(given[name], f"the {name} data", num_outputs, columns)
        targets.append(found)
        digest.update(content + found.tobytes())
    first = {name: as_float32(source[0][0]) for name, source in opened.items()}
    kinds = {name: f"{x.dtype}{list(x.shape)}" for name, x in first.items()}
    labels = {(y.shape[1:], y.dtype.kind == "U") for y in targets}
    if len(set(kinds.values())) > 1 or len(labels) > 1:
        raise InputError(
            f"The splits' inputs ({kinds}) or targets differ in kind; make them alike."
        )
    width, encode, class_names = read_targets(np.concatenate(targets), num_outputs)
    splits = {
        name: dataclasses.replace(source, labels=encode(source.labels))
        if isinstance(source, ArraySource)
        else dataclasses.replace(source, encode=encode)
        for name, source in opened.items()
    }
    encoding: dict[str, Any] = {"input_names": columns[0]} if columns[0] else {}
    if first["train"].ndim > 1 and first["train"].dtype != np.uint8:
        some: Any = sample(opened["train"], 100)
        values = np.stack([some[i][0] for i in range(len(some))])
        encoding["input_range"] = [values.min().item(), values.max().item()]
    each = groups if isinstance(groups, Mapping) else {"train": groups}
    each = {standard_split_name(str(name)): own for name, own in each.items()}
    if not set(each) <= set(splits):
        raise InputError("groups= has a key that data= lacks; name the same splits in both.")

    def links(split: str) -> Links:
        if (own := each.get(split)) is None:
            return by_ids(len(splits[split]), {})
        _check_order(given[split][0] if _is_pair(given[split]) else None, own, "groups=")
        if np.shape(own) != (len(splits[split]),):
            raise InputError(
                f"groups= needs one id for each of the {len(splits[split]):,} {split} examples."
            )
        return by_ids(len(own), {"value of groups=": np.asarray(own).astype(str)}, asked=True)

    linked = None if groups is None else links
    catalog = Catalog("data", tuple(splits), splits.__getitem__, class_names, links=linked)
    return catalog, width, digest.hexdigest()[:16], encoding


def _check_order(x: Any, y: Any, origin: str) -> None:
    """Either the index or the position could be meant."""
    indices = [own.index for own in (x, y) if hasattr(getattr(own, "index", ()), "equals")]
    if len(indices) == 2 and not indices[0].equals(indices[1]) and {*indices[0]} == {*indices[1]}:
        raise InputError(
            f"x and {origin} have the same index in another order. To pair them by it, pass "
            "y.loc[x.index]; to pair them by position, y.to_numpy()."
        )


def _is_pair(split: Any) -> bool:
    return isinstance(split, tuple | list) and len(split) == 2 and not isinstance(split[0], tuple)


def _open(
    split: Any, origin: str, num_outputs: int, columns: list[list[str]]
) -> tuple[Any, np.ndarray, bytes]:
    """The source, its targets, and a hash of the inputs if `sources.fingerprint` misses some.

    `columns` names those of `x` and of `y`, if training has data frames.
    """
    if not (hasattr(split, "__len__") and hasattr(split, "__getitem__") and len(split)):
        raise InputError(f"{origin} must be (x, y), or a source with len and [i], and not empty.")
    if isinstance(split, str):
        raise InputError("data= takes arrays or a source; for a location, set config.data.path.")
    if hasattr(split, "shape") and columns_of(split):
        raise InputError(
            f"{origin} has named columns; pass (x, y), such as (frame[features], frame[label]). "
            "Or save it as a table, and set data.path and data.label_column."
        )
    if _is_pair(split):
        _check_order(split[0], split[1], f"y of {origin}")
        x, y = (by_name(*part, origin) for part in zip(split, columns, strict=True))
        x, y = as_inputs(x, origin, features=2), _targets(y, origin)
        if x.ndim < 2 or y.shape[:1] != x.shape[:1] or not len(x):
            raise InputError(
                f"In {origin}, x has shape {list(x.shape)} and y {list(y.shape)}. They need the "
                "same length, with one row for each example; for one feature, pass x[:, None]."
            )
        return ArraySource(x, y, origin), y, b""
    if len(split) > MAX_SCANNED and not num_outputs:
        raise InputError(
            f"{origin} has over {MAX_SCANNED:,} examples, too many to search for its classes; "
            "set data.num_classes to the number of outputs."
        )
    source = _Items(split, origin, _Items(split, origin)[0][0].shape)
    digest, targets = hashlib.sha256(), []
    for index in np.linspace(0, len(split) - 1, min(len(split), MAX_SCANNED)).round().astype(int):
        x, y = source[int(index)]
        digest.update(as_float32(x).tobytes())
        targets.append(y)
    return source, _targets(targets, origin), digest.digest()


def _array(values: Any, origin: str) -> np.ndarray:
    if np.ma.isMaskedArray(values) and np.ma.is_masked(values):
        raise InputError(f"Some values of {origin} are masked; fill them in, or drop those rows.")
    try:
        return np.asarray(values)
    except ValueError:
        raise InputError(f"The rows of {origin} differ in shape; crop or pad them alike.") from None


def as_inputs(values: Any, origin: str, features: int = 0) -> np.ndarray:
    """Integers that may be pixels or token ids are kept, and all other numbers become float32.

    With so many axes they are `features`, which keep their precision until they are standardised.
    """
    x = _array(values, origin)
    if x.dtype == np.uint8:
        return x
    if x.dtype.kind in "OSUMc":
        raise InputError(
            f"The inputs of {origin} must be one array of numbers, not {x.dtype}. Encode the "
            "others, or train on a table's file, whose categories and missing values are encoded."
        )
    if x.dtype.kind in "iu" and -(2**31) <= int(x.min(initial=0)) <= int(x.max(initial=0)) < 2**31:
        return x.astype(np.int32, copy=False)
    x = x.astype(np.float64 if x.ndim == features and x.itemsize > 4 else np.float32, copy=False)
    if x.size and not max(-x.min(), x.max()) <= np.finfo(np.float32).max:
        raise InputError(f"The inputs of {origin} hold NaN or infinite values; mend or drop them.")
    return x


def _targets(values: Any, origin: str) -> np.ndarray:
    y = _array(values, origin)
    if y.dtype.kind == "O":  # As pandas holds text.
        texts = {isinstance(value, str) for value in y.flat}
        y = np.asarray(y.tolist()) if len(texts) == 1 else y
    y = y.astype(str) if y.dtype.kind in "SM" else y
    if y.dtype.kind == "O" or (y.dtype.kind == "f" and not np.isfinite(y).all()):
        raise InputError(f"Some targets of {origin} are missing or infinite; mend or drop them.")
    return y
