"""Chooses a catalog's training, validation and test splits, and holds out those that it lacks."""

import dataclasses
import re
from typing import NamedTuple

import numpy as np

from ed_jax.core.errors import InputError
from ed_jax.data import sources
from ed_jax.data.holdout import LinkedSplit, hold_out, hold_out_fold, separate_in_time
from ed_jax.data.links import Links, input_hashes, number_by_first_row
from ed_jax.data.sources import ArraySource, Catalog, Source, few
from ed_jax.data.spec import DataSpec

# The splits that can serve as the test set, in order of preference.
USUAL_TEST_SPLITS = ("test", "validation")
# Neighbours in time are alike, so a split that is held out by time counts as this many groups.
_TIME_BLOCKS = 10
_NAME_AND_SLICE = re.compile(r"(?P<name>[^\[]+)(?:\[(?P<start>-?\d+%?)?:(?P<stop>-?\d+%?)?\])?")


class Splits(NamedTuple):
    """The splits of a run, before they are encoded.

    Attributes:
      sources: `train`, `test`, and `validation` if there is one.
      groups: each example's group, for the held-out splits whose examples are linked.
      notes: the choices that were made on the user's behalf.
      foldable: whether the test set was held out of the training split, so that folds apply.
    """

    sources: dict[str, Source]
    groups: dict[str, np.ndarray]
    notes: list[str]
    foldable: bool


def make_splits(catalog: Catalog, spec: DataSpec) -> Splits:
    """Opens the splits that `spec` names, and holds out of training those that the data lacks."""
    train = _open_linked(catalog, spec, spec.train_split, "train_split")
    test_name, notes = _choose_test_split(catalog, spec)
    validation_name = _choose_validation_split(catalog, spec, test_name)

    train, test = _take_test_split(catalog, spec, train, test_name)
    held_out = {"test": test}
    cut_from_training = [] if test_name else ["test"]
    if validation_name:
        validation = _open_linked(catalog, spec, validation_name, "validation_split")
        held_out = {"validation": validation, "test": test}
    elif spec.validation_fraction:
        train, validation = hold_out(train, spec, "validation_fraction")
        held_out = {"validation": validation, "test": test}
        cut_from_training.append("validation")

    if cut_from_training:
        train, late = separate_in_time(train, {name: held_out[name] for name in cut_from_training})
        held_out.update(late)
        notes.append(f"The split is {train.description}.")
    if not test_name:
        notes.append(f"{len(held_out['test']):,} examples are held out of training to test on.")
    unused = _unused_splits(catalog, [spec.train_split, test_name, validation_name])
    if unused:
        notes.append(f"Splits that are not used: {few(unused)}. data.test_split can name one.")
    if len(train) < 2:
        raise InputError(f"The training split of {catalog.origin} has 1 example; it needs two.")

    chosen = {"train": sources.sample(train.source, spec.train_examples)}
    chosen.update({name: split.source for name, split in held_out.items()})
    return Splits(chosen, _groups_of(held_out), notes, foldable=not test_name)


def _choose_test_split(catalog: Catalog, spec: DataSpec) -> tuple[str, list[str]]:
    """Returns the split to test on, or "" if one must be held out, and notes on that choice."""
    is_chosen_by_user = spec.test_split not in USUAL_TEST_SPLITS  # `_locate` checks it later.
    if is_chosen_by_user or spec.test_split in catalog.splits:
        return spec.test_split, []
    absent = f"The data has no {spec.test_split} split."
    for name in USUAL_TEST_SPLITS:
        if name in catalog.splits:
            return name, [absent, f"Its {name} split is the test set."]
    return "", [absent]


def _choose_validation_split(catalog: Catalog, spec: DataSpec, test_name: str) -> str:
    """Returns the split to validate on, or "" if the data has none to spare."""
    if spec.validation_split:
        return spec.validation_split
    already_used = test_name.startswith("val") or spec.train_split.startswith("val")
    return "validation" if "validation" in catalog.splits and not already_used else ""


def _take_test_split(
    catalog: Catalog, spec: DataSpec, train: LinkedSplit, test_name: str
) -> tuple[LinkedSplit, LinkedSplit]:
    """Returns what is left to train on, and the test split, which is opened or else held out."""
    if test_name and spec.folds:
        raise InputError(f"{catalog.origin} has its own test set; unset data.folds.")
    if test_name:
        test = _open_linked(catalog, spec, test_name, "test_split")
    elif spec.folds:
        train, test = hold_out_fold(train, spec)
    else:
        train, test = hold_out(train, spec, "test_fraction")
    if 0 < spec.test_examples < len(test):
        test = test.take(sources.fixed_order(len(test))[: spec.test_examples])
    return train, test


def _unused_splits(catalog: Catalog, selections: list[str]) -> list[str]:
    names = [selection.partition("[")[0].strip() for selection in selections]
    used = {*names, *map(sources.standard_split_name, names)}
    return [name for name in catalog.splits if name not in used]


def _groups_of(held_out: dict[str, LinkedSplit]) -> dict[str, np.ndarray]:
    """Numbers each example's group, in the splits whose examples are not independent."""
    groups = {}
    for name, split in held_out.items():
        units, unit_of_row = np.unique(split.units, return_inverse=True)
        if split.ordered_by_time:
            groups[name] = number_by_first_row(unit_of_row * _TIME_BLOCKS // len(units))
        elif len(units) < len(unit_of_row):
            groups[name] = number_by_first_row(unit_of_row)
    return groups


def _open_linked(catalog: Catalog, spec: DataSpec, selection: str, key: str) -> LinkedSplit:
    """Opens a split or a slice of one, and finds out which of its examples must stay together."""
    name, source, rows = _locate(catalog, selection, key)
    split = _link_examples(catalog, spec, name, source, training=key == "train_split")
    return split if rows is None else split.take(rows)


def _link_examples(
    catalog: Catalog, spec: DataSpec, name: str, source: Source, training: bool
) -> LinkedSplit:
    """Ties a split's examples together by ids, time and equal inputs, as `data.split` asks."""
    rows = np.arange(len(source))
    links = catalog.links(name) if catalog.links else Links(rows)
    if not catalog.links and (spec.group_column or spec.time_column):
        raise InputError(
            f"{catalog.origin} is no table, so unset data.group_column and data.time_column. In "
            "Python, pass groups=; data.split=time holds out the last rows."
        )
    if spec.split == "random":
        return LinkedSplit(source, rows, ordered_by_time=False, description="random, by data.split")
    if spec.split == "group" and training and not (links.by or spec.group_column):
        raise InputError(
            f"data.split=group, but no id repeats in {catalog.origin}; set data.group_column, or "
            "in Python pass groups=."
        )
    if spec.split == "time" and links.times is None:
        links = dataclasses.replace(links, times=rows, clock="the rows' order")
    # Only groups by id can share a trend, so this is decided before equal inputs are joined.
    times = links.times if links.by and spec.split != "group" else None

    # Reading a streamed test set to find its copies would only narrow or widen an interval.
    worth_hashing = training or isinstance(source, ArraySource)
    if worth_hashing and spec.synthetic is None:
        hashes = catalog.hashes(name) if catalog.hashes else input_hashes(source)
        links = links.joined(hashes, "inputs")
    units, ordered_by_time = links.units()
    return LinkedSplit(source, units, ordered_by_time, _describe(links, ordered_by_time), times)


def _describe(links: Links, ordered_by_time: bool) -> str:
    """Says how a split with these links is cut, in words that follow "The split is"."""
    together = f"examples with the same {' or '.join(links.by)} stay together"
    if ordered_by_time:
        by_time = f"by time: the last by {links.clock} are held out"
        return f"{by_time}, and {together}" if links.by else by_time
    return f"by group: {together}" if links.by else "random, as nothing links the examples"


def open_split(catalog: Catalog, selection: str, key: str) -> Source:
    """Opens a split by its name, or a slice in TFDS's notation, such as `train[90%:]`.

    `key` is the `data.*` key that holds the selection, for error messages.
    """
    _, source, rows = _locate(catalog, selection, key)
    return source if rows is None else sources.select(source, rows)


def _locate(catalog: Catalog, selection: str, key: str) -> tuple[str, Source, np.ndarray | None]:
    """Returns a selection's split name, that whole split, and its rows if it is a slice."""
    match = _NAME_AND_SLICE.fullmatch(selection.strip())
    name = match["name"] if match else ""
    if name not in catalog.splits:
        name = sources.standard_split_name(name) or name
    if not match or name not in catalog.splits:
        raise InputError(
            f"data.{key} is {selection!r}, but {catalog.origin} has the splits "
            f"{', '.join(catalog.splits)}. Name one, or a slice such as train[:80%]."
        )
    source = catalog.open(name)
    start = _slice_bound(match["start"], len(source))
    stop = _slice_bound(match["stop"], len(source))
    rows = np.arange(len(source))[start:stop]
    if len(rows) == 0:
        raise InputError(
            f"data.{key}={selection!r} holds no examples; choose another split or slice."
        )
    is_whole = start is None and stop is None
    return name, source, None if is_whole else rows


def _slice_bound(text: str | None, size: int) -> int | None:
    """Converts one end of a slice, such as `500` or `90%`, to a row number."""
    if text is None:
        return None
    if text.endswith("%"):
        return round(int(text[:-1]) * size / 100)
    return int(text)
