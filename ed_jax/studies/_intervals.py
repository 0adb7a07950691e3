"""Intervals that cover both the seeds and the finite test set.

Seeds and groups of test examples are two crossed random factors. A score's variance is that of
the mean over seeds, plus what all seeds share of the test set's, which a jackknife gives.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.stats

LEVEL = 0.95


class Sample(NamedTuple):
    """One score of some runs, or the differences between two sets of runs.

    Attributes:
      values: one for each seed.
      left_out: `[seeds, groups]`, the same without each group of examples; None if unknown.
      resolution: what one example changes in a share such as accuracy, and otherwise 0.
    """

    values: np.ndarray
    left_out: np.ndarray | None = None
    resolution: float = 0.0

    @property
    def mean(self) -> float:
        return float(self.values.mean()) if len(self.values) else math.nan

    @property
    def margin(self) -> float:
        """Half the width of the interval. NaN with one seed, or if nothing varies."""
        seeds = len(self.values)
        if seeds < 2:
            return math.nan
        parts = [(float(self.values.var(ddof=1)) / seeds, seeds - 1)]
        if self.left_out is not None:
            groups = self.left_out.shape[1]
            centred = (groups - 1) * (self.left_out - self.left_out.mean(axis=1, keepdims=True))
            # The seeds' variance already holds the part in which the runs differ on an example.
            own = centred.var(axis=0, ddof=1).sum() / (groups - 1) / seeds
            parts.append((max(centred.mean(axis=0).var(ddof=1) - own, 0) / groups, groups - 1))
        return _margin(parts, self.resolution)

    @property
    def sampling_margin(self) -> float:
        """The same for the examples alone, given these seeds."""
        if self.left_out is None:
            return math.nan
        groups = self.left_out.shape[1]
        variance = (groups - 1) * self.left_out.mean(axis=0).var()
        return _margin([(variance, groups - 1)], self.resolution)

    def minus(self, other: "Sample") -> "Sample":
        """The paired differences."""
        mine, theirs = self.left_out, other.left_out
        known = mine is not None and theirs is not None and mine.shape[1] == theirs.shape[1]
        left_out = mine - theirs if known else None  # type: ignore[operator]
        return Sample(self.values - other.values, left_out, self.resolution)


def _margin(parts: Sequence[tuple[float, int]], resolution: float) -> float:
    """From variances with their degrees of freedom, each with its own t (Banerjee 1961).

    Pooling the degrees of freedom would be too bold with two or three seeds.
    """
    # Two more examples that disagree: where none of n did, 3/n is still plausible.
    variances, freedoms = np.transpose([*parts, (2 * resolution**2, math.inf)])
    margin = math.sqrt(variances @ scipy.stats.t.ppf((1 + LEVEL) / 2, freedoms) ** 2)
    return margin if margin > 1e-15 else math.nan
