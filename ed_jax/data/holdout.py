"""Cuts one split in two, by a fraction or by folds, without parting linked examples.

Stored runs depend on which rows are chosen here, and on their order.
"""

import dataclasses

import numpy as np

from ed_jax.core.errors import InputError
from ed_jax.data import sources
from ed_jax.data.sources import ArraySource, Source
from ed_jax.data.spec import DataSpec
from ed_jax.data.targets import MAX_READ, by_label, labels_of, stratified


@dataclasses.dataclass(frozen=True, eq=False)
class LinkedSplit:
    """A split's examples, with what ties them to one another.

    Attributes:
      source: the examples.
      units: a number for each example. Examples with the same number stay on one side of a cut.
      ordered_by_time: whether the units are numbered in order of time, so that the last ones are
        held out.
      description: how it is cut, in words that follow "The split is".
      times: each example's time, if the two sides of a cut may share neither a group nor a period.
    """

    source: Source
    units: np.ndarray
    ordered_by_time: bool
    description: str
    times: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.source)

    def take(self, rows: np.ndarray) -> "LinkedSplit":
        """Returns the examples with these row numbers."""
        return dataclasses.replace(
            self,
            source=sources.select(self.source, rows),
            units=self.units[rows],
            times=None if self.times is None else self.times[rows],
        )

    def where(self, mask: np.ndarray) -> "LinkedSplit":
        """Returns the examples for which `mask` is true."""
        return self.take(np.flatnonzero(mask))


def hold_out(split: LinkedSplit, spec: DataSpec, key: str) -> tuple[LinkedSplit, LinkedSplit]:
    """Holds out whole units, with about the fraction of the examples that `data.<key>` gives.

    Returns:
      The examples that are left to train on, and those that are held out.
    """
    fraction = getattr(spec, key)
    num_examples = max(round(fraction * len(split)), 1)
    first_rows, unit_of_row, unit_sizes = _index_units(split)
    if split.ordered_by_time:
        examples_from_unit_on = unit_sizes[::-1].cumsum()[::-1]
        first_held_unit = np.abs(examples_from_unit_on - num_examples).argmin()
        held_units = np.arange(first_held_unit, len(unit_sizes))
    else:
        # One giant unit must not fill the held-out split alone.
        eligible = np.flatnonzero(unit_sizes <= max(num_examples, np.median(unit_sizes)))
        num_units = round(num_examples / unit_sizes[eligible].mean())
        num_units = min(max(num_units, 1), len(eligible))
        if _should_stratify(split.source, spec):
            unit_labels = labels_of(split.source)[first_rows[eligible]]
            held_units = eligible[stratified(unit_labels, num_units)]
        else:
            held_units = eligible[sources.fixed_order(len(eligible))[-num_units:]]

    is_held = np.isin(unit_of_row, held_units)
    if (~is_held).sum() < 2:
        in_groups = f" in {len(unit_sizes)} group(s)" if len(unit_sizes) < len(split) else ""
        raise InputError(
            f"{len(split)} examples{in_groups} are too few to hold out data.{key}={fraction:g} and "
            "train on the rest; add data, or lower it."
        )
    return split.where(~is_held), split.where(is_held)


def hold_out_fold(split: LinkedSplit, spec: DataSpec) -> tuple[LinkedSplit, LinkedSplit]:
    """Holds out the fold numbered `data.fold`, of `data.folds`.

    The units go to the folds in turn. If they are ordered by time, the folds instead divide the
    later half of the examples, and each fold is trained on all that precedes it.

    Returns:
      The examples that are left to train on, and those that are held out.
    """
    first_rows, unit_of_row, unit_sizes = _index_units(split)
    if split.ordered_by_time:
        # The middle of each unit, from 0 at the start to 1. The first half gets negative folds.
        midpoints = (unit_sizes.cumsum() - unit_sizes / 2) / unit_sizes.sum()
        fold_of_row = np.floor((2 * midpoints - 1) * spec.folds)[unit_of_row]
        is_training = fold_of_row < spec.fold
    else:
        order = sources.fixed_order(len(unit_sizes))
        if _should_stratify(split.source, spec):
            order = by_label(labels_of(split.source)[first_rows], order)
        fold_of_row = np.argsort(order)[unit_of_row] % spec.folds
        is_training = fold_of_row != spec.fold

    is_held = fold_of_row == spec.fold
    if is_training.sum() < 2 or not is_held.any():
        raise InputError(
            f"{len(unit_sizes)} examples or groups are too few for {spec.folds} folds."
        )
    return split.where(is_training), split.where(is_held)


def separate_in_time(
    train: LinkedSplit, held_out: dict[str, LinkedSplit]
) -> tuple[LinkedSplit, dict[str, LinkedSplit]]:
    """Drops late training rows and early held-out rows, so that the two share no period.

    If groups share a trend, a training row gives away other groups' rows of the same time.
    `held_out` has the splits that were cut from `train`, so they have times if it does.
    """
    if train.times is None:
        return train, held_out
    held_times = {name: split.times for name, split in held_out.items() if split.times is not None}
    # The cut is after two thirds of the training rows, or else where the held-out rows begin.
    cut = np.quantile(train.times, 2 / 3, method="higher")
    cut = max(cut, min(min(times) for times in held_times.values()))
    # Every held-out split must keep a row.
    cut = min(cut, *(max(times) for times in held_times.values()))

    is_early = train.times < cut
    if is_early.sum() < 2:
        raise InputError(
            "The table has both ids and times, and no period is left to train on before the "
            "held-out ids' rows. Set data.split=group to test on new ids, or time on later rows."
        )
    early = train.where(is_early)
    late = {name: split.where(held_times[name] >= cut) for name, split in held_out.items()}
    rows_before = len(train) + sum(map(len, held_out.values()))
    rows_after = len(early) + sum(map(len, late.values()))
    description = (
        f"{train.description}. As they may share a trend, training also ends before the held-out "
        f"rows begin, and {rows_before - rows_after:,} rows are not used; data.split=group or time "
        "uses them"
    )
    return dataclasses.replace(early, description=description), late


def _index_units(split: LinkedSplit) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each unit's first row, each row's unit counted from 0, and each unit's size."""
    _, first_rows, unit_of_row, unit_sizes = np.unique(
        split.units, return_index=True, return_inverse=True, return_counts=True
    )
    return first_rows, unit_of_row, unit_sizes


def _should_stratify(source: Source, spec: DataSpec) -> bool:
    can_read_all_labels = len(source) <= MAX_READ or isinstance(source, ArraySource)
    return spec.stratify and can_read_all_labels
