"""Holds splits out of a catalog, and encodes them by the training split."""

import dataclasses
import re
from typing import Any, NamedTuple

import numpy as np

from ed_jax.core.errors import InputError
from ed_jax.data import sources
from ed_jax.data.links import Links, input_hashes, numbered
from ed_jax.data.sources import ArraySource, Catalog, Source, few
from ed_jax.data.spec import DataSpec
from ed_jax.data.targets import MAX_READ, Scaling, by_label, labels_of, scaled, stratified

_TIME_BLOCKS = 10


class Splits(NamedTuple):
    """The sources, and for those whose examples are linked each one's group."""

    sources: dict[str, Source]
    groups: dict[str, np.ndarray]
    notes: list[str]
    foldable: bool  # Whether the test set was held out here.


class _Part(NamedTuple):
    source: Source
    units: np.ndarray  # Examples with the same one stay together.
    in_time: bool
    how: str  # For the note.
    times: np.ndarray | None = None  # If groups may share no period either.

    def take(self, rows: np.ndarray) -> "_Part":
        source, times = sources.select(self.source, rows), self.times
        return _Part(source, self.units[rows], *self[2:4], None if times is None else times[rows])


def make_splits(catalog: Catalog, spec: DataSpec) -> Splits:
    """Opens the named splits, and holds out of training those that the data lacks."""
    notes = []

    def part(text: str, key: str) -> _Part:
        name, whole, rows = _locate(catalog, text, key)
        found = _linked(catalog, name, whole, spec, training=key == "train_split")
        return found if rows is None else found.take(rows)

    train = part(spec.train_split, "train_split")
    test_name = spec.test_split
    held_out_names = ("test", "validation")
    if test_name in held_out_names and test_name not in catalog.splits:
        test_name = next((name for name in held_out_names if name in catalog.splits), "")
        notes.append(f"The data has no {spec.test_split} split.")
        if test_name:
            notes.append(f"Its {test_name} split is the test set.")
    if test_name and spec.folds:
        raise InputError(f"{catalog.origin} has its own test set; unset data.folds.")
    if test_name:
        test = part(test_name, "test_split")
    else:
        train, test = _fold(train, spec) if spec.folds else _hold_out(train, spec, "test_fraction")
    if 0 < spec.test_examples < len(test.source):
        test = test.take(sources.fixed_order(len(test.source))[: spec.test_examples])

    held_out, own = {"test": test}, [] if test_name else ["test"]
    taken = any(name.startswith("val") for name in (test_name, spec.train_split))
    if spec.validation_split or ("validation" in catalog.splits and not taken):
        name = spec.validation_split or "validation"
        held_out = {"validation": part(name, "validation_split"), **held_out}
    elif spec.validation_fraction:
        train, validation = _hold_out(train, spec, "validation_fraction")
        held_out, own = {"validation": validation, **held_out}, [*own, "validation"]
    if own:
        train, later = _apart_in_time(train, {name: held_out[name] for name in own})
        held_out |= later
        notes.append(f"The split is {train.how}.")
    if not test_name:
        notes.append(
            f"{len(held_out['test'].source):,} examples are held out of training to test on."
        )
    third = spec.validation_split or ("" if taken else "validation")
    names = [name.partition("[")[0].strip() for name in (spec.train_split, test_name, third)]
    used = {*names, *map(sources.standard_split_name, names)}
    if unused := [name for name in catalog.splits if name not in used]:
        notes.append(f"Splits that are not used: {few(unused)}. data.test_split can name one.")
    if len(train.source) < 2:
        raise InputError(f"The training split of {catalog.origin} has 1 example; it needs two.")
    found, groups = {"train": sources.sample(train.source, spec.train_examples)}, {}
    for name, (source, units, in_time, *_) in held_out.items():
        found[name] = source
        values, codes = np.unique(units, return_inverse=True)
        if in_time or len(values) < len(units):  # Neighbours in time are alike too.
            groups[name] = numbered(codes * _TIME_BLOCKS // len(values) if in_time else codes)
    return Splits(found, groups, notes, not test_name)


def _linked(catalog: Catalog, name: str, source: Source, spec: DataSpec, training: bool) -> _Part:
    """A split with its `Links.units`, and why they are so."""
    rows = np.arange(len(source))
    links = catalog.links(name) if catalog.links else Links(rows)
    if not catalog.links and (spec.group_column or spec.time_column):
        raise InputError(
            f"{catalog.origin} is no table, so unset data.group_column and data.time_column. In "
            "Python, pass groups=; data.split=time holds out the last rows."
        )
    if spec.split == "random":
        return _Part(source, rows, False, "random, by data.split")
    if spec.split == "group" and training and not (links.by or spec.group_column):
        raise InputError(
            f"data.split=group, but no id repeats in {catalog.origin}; set data.group_column, or "
            "in Python pass groups=."
        )
    if spec.split == "time" and links.times is None:
        links = dataclasses.replace(links, times=rows, clock="the rows' order")
    timed = spec.split != "group" and links.by and links.times is not None
    # Reading a streamed test set would only narrow or widen an interval.
    if spec.synthetic is None and (training or isinstance(source, ArraySource)):
        hashes = catalog.hashes(name) if catalog.hashes else input_hashes(source)
        links = links.joined(hashes, "inputs")
    units, in_time = links.units()
    together = f"examples with the same {' or '.join(links.by)} stay together"
    if in_time:
        why = f"by time: the last by {links.clock} are held out" + f", and {together}" * bool(
            links.by
        )
    else:
        why = f"by group: {together}" if links.by else "random, as nothing links the examples"
    return _Part(source, units, in_time, why, links.times if timed else None)


def _apart_in_time(train: _Part, held: dict[str, _Part]) -> tuple[_Part, dict[str, _Part]]:
    """If groups share a trend, a training row gives away other groups' rows of its time."""
    if train.times is None:
        return train, held
    times: Any = {name: part.times for name, part in held.items()}
    start = max(np.quantile(train.times, 2 / 3, method="higher"), min(map(min, times.values())))
    start = min(start, *map(max, times.values()))
    if len(early := np.flatnonzero(train.times < start)) < 2:
        raise InputError(
            "The table has both ids and times, and no period is left to train on before the "
            "held-out ids' rows. Set data.split=group to test on new ids, or time on later rows."
        )
    late = {name: part.take(np.flatnonzero(times[name] >= start)) for name, part in held.items()}
    lost = len(train.times) - len(early) + sum(len(times[k]) - len(late[k].units) for k in held)
    how = (
        f"{train.how}. As they may share a trend, training also ends before the held-out rows "
        f"begin, and {lost:,} rows are not used; data.split=group or time uses them"
    )
    return train.take(early)._replace(how=how), late


def _hold_out(part: _Part, spec: DataSpec, key: str) -> tuple[_Part, _Part]:
    source, fraction = part.source, getattr(spec, key)
    count = max(round(fraction * len(source)), 1)
    _, first, units, sizes = np.unique(part.units, True, True, True)
    if part.in_time:
        held = np.arange(len(sizes))[np.abs(sizes[::-1].cumsum()[::-1] - count).argmin() :]
    else:
        small = np.flatnonzero(sizes <= max(count, np.median(sizes)))  # No giant fills the split.
        number = min(max(round(count / sizes[small].mean()), 1), len(small))
        held = small[sources.fixed_order(len(small))[-number:]]
        if spec.stratify and (len(source) <= MAX_READ or isinstance(source, ArraySource)):
            held = small[stratified(labels_of(source)[first[small]], number)]
    chosen = np.isin(units, held)
    if (~chosen).sum() < 2:
        groups = f" in {len(sizes)} group(s)" * (len(sizes) < len(source))
        raise InputError(
            f"{len(source)} examples{groups} are too few to hold out data.{key}={fraction:g} and "
            "train on the rest; add data, or lower it."
        )
    return part.take(np.flatnonzero(~chosen)), part.take(np.flatnonzero(chosen))


def _fold(part: _Part, spec: DataSpec) -> tuple[_Part, _Part]:
    """Units are dealt out. In time, the folds cut up the later half, and train on what precedes."""
    _, first, units, sizes = np.unique(part.units, True, True, True)
    if part.in_time:
        shares = (sizes.cumsum() - sizes / 2) / sizes.sum()
        folds = np.floor((2 * shares - 1) * spec.folds)[units]
        kept = folds < spec.fold
    else:
        order = sources.fixed_order(len(sizes))
        if spec.stratify and (len(units) <= MAX_READ or isinstance(part.source, ArraySource)):
            order = by_label(labels_of(part.source)[first], order)
        folds = np.argsort(order)[units] % spec.folds
        kept = folds != spec.fold
    if kept.sum() < 2 or spec.fold not in folds:
        raise InputError(f"{len(sizes)} examples or groups are too few for {spec.folds} folds.")
    return part.take(np.flatnonzero(kept)), part.take(np.flatnonzero(folds == spec.fold))


def open_split(catalog: Catalog, text: str, key: str) -> Source:
    """Opens `name`, or a slice of it in TFDS's notation: `name[:500]`, `name[90%:]`."""
    _, source, rows = _locate(catalog, text, key)
    return source if rows is None else sources.select(source, rows)


def _locate(catalog: Catalog, text: str, key: str) -> tuple[str, Source, np.ndarray | None]:
    match = re.fullmatch(r"([^\[]+)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?", text.strip())
    name = match and match[1]
    if name and name not in catalog.splits:
        name = sources.standard_split_name(name)
    if not match or name not in catalog.splits:
        raise InputError(
            f"data.{key} is {text!r}, but {catalog.origin} has the splits "
            f"{', '.join(catalog.splits)}. Name one, or a slice such as train[:80%]."
        )
    size = len(source := catalog.open(str(name)))
    start, stop = (
        None if end is None else round(int(end[:-1]) * size / 100) if "%" in end else int(end)
        for end in (match[2], match[3])
    )
    if not len(rows := np.arange(size)[start:stop]):
        raise InputError(f"data.{key}={text!r} holds no examples; choose another split or slice.")
    return str(name), source, rows if match[2] or match[3] else None


def encode_splits(
    catalog: Catalog, splits: dict[str, Source], spec: DataSpec
) -> tuple[dict[str, Source], dict[str, Any], list[str]]:
    """Applies whatever must be learnt from the training split alone."""
    stored = spec.stored
    table = bool(catalog.encode) and not spec.tokenizer
    if spec.encoding and table != ("columns" in stored):  # Their features are encoded otherwise.
        raise InputError(
            f"{catalog.origin} is {'a' if table else 'no'} table, and the model was "
            f"{'not ' * table}trained on a table's file; give data in the form that it was."
        )
    splits, encoding, notes = catalog.encode(splits) if catalog.encode else (splits, {}, [])
    train: Any = next(iter(splits.values()))
    whole = isinstance(train, ArraySource)
    train = train if whole else sources.sample(train, MAX_READ)
    inputs, targets = (Scaling.stored(stored, name) for name in ("inputs", "targets"))
    if inputs and np.shape(train[0][0]) != (len(inputs.mean),):
        raise InputError(
            f"The model takes {len(inputs.mean)} features, but {catalog.origin} has inputs of "
            f"shape {list(np.shape(train[0][0]))}; use data like that it was trained on."
        )
    if spec.task == "regression":
        fits = targets and np.shape(train[0][1]) == (len(targets.mean),)
        targets = targets if fits else Scaling.of(labels_of(train))
    if spec.standardize and not (catalog.encode or spec.encoding) and _are_features(train[0][0]):
        rows = train.inputs if whole else np.stack([train[i][0] for i in range(len(train))])
        inputs = Scaling.of(Scaling.of(rows).narrowed(rows))
        notes = ["The features are standardised."]
    scalings = {"inputs": inputs, "targets": targets}
    encoding |= {name: scaling._asdict() for name, scaling in scalings.items() if scaling}
    return {k: scaled(x, inputs, targets) for k, x in splits.items()}, encoding, notes


def _are_features(example: Any) -> bool:
    return isinstance(example, np.ndarray) and example.ndim == 1
