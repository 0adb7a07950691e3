"""The search for a method's strength and learning rate, on a logarithmic scale.

One run's score is noisy, so the search never follows the best run. It fits a smooth surface to all
trials, by Gaussian process regression. The next trial goes where the surface may be highest, and
the choice is the trial at which it is highest. The baseline's trials help to shape the surface
along the rate, as a method mostly likes the rates that the baseline likes.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

Point = tuple[float, ...]
# Higher is better. The first number is the validation score, or −∞ for a run that diverged, and
# the others break ties.
Merit = tuple[float, ...]

_SAME_WITHIN = 1.12  # Values that differ by less than this factor count as one.
# The surface's prior. Lengths are in steps of an `Axis`, and variances in units of
# `_standardized_scores`.
_STRENGTH_LENGTH = 0.7
_RATE_LENGTH = 0.7
_SHARED_VARIANCE = 0.5  # Of the profile along the rate, which a method shares with the baseline.
_METHOD_VARIANCE = 0.5
_NOISE_VARIANCE = 0.05
_OPTIMISM = 1.0  # In standard deviations of the surface.
_FAR = 1e3  # A strength's coordinate that no trial comes near.
_DECIMALS = 9  # Heights that agree to so many decimals tie.


class Axis(NamedTuple):
    """A config key to search along.

    Attributes:
      key: the config key.
      start: its first value.
      low: its least value.
      high: its greatest value.
      step: the factor of one step along it.
      whole: whether its values are integers.
    """

    key: str
    start: float
    low: float
    high: float
    step: float = 3.0
    whole: bool = False

    def moved(self, value: float, steps: float) -> float:
        """Returns the value so many steps away, within the bounds and rounded to two digits."""
        if not steps:
            return value
        rounded = float(f"{value * self.step**steps:.2g}")
        bounded = min(max(rounded, self.low), self.high)
        return round(bounded) if self.whole else bounded


@dataclasses.dataclass
class Search:
    """A search over one axis, or over a strength and then a rate.

    Attributes:
      axes: the keys to search along. A point has one value for each.
      merits: the merit of each point that has been tried.
      baseline: the merit of each rate that was tried without the method.
    """

    axes: list[Axis]
    merits: dict[Point, Merit] = dataclasses.field(default_factory=dict)
    baseline: Mapping[float, Merit] = dataclasses.field(default_factory=dict)

    def settings(self, point: Point) -> dict[str, float]:
        """Turns a point into config keys with their values."""
        return {axis.key: value for axis, value in zip(self.axes, point, strict=True)}

    @property
    def failed(self) -> bool:
        """Whether every trial has diverged."""
        return not self._finished()

    @property
    def best(self) -> Point:
        """The finished trial at which the surface is highest. If all diverged, the weakest."""
        finished = self._finished()
        if len(finished) < 2:
            return min(finished or self.merits)
        heights, _ = self._surface(finished)
        merits = [self.merits[point] for point in finished]  # They break ties of height.
        _, _, best = max(zip(heights.round(_DECIMALS), merits, finished, strict=True))
        return best

    @property
    def edges(self) -> list[str]:
        """The keys whose best value is the lowest or the highest tried, and is no bound."""
        best = self.best
        edges = []
        for i, axis in enumerate(self.axes):
            tried = [point[i] for point in self.merits]
            if i == 1:  # The second axis is the rate, which the baseline has tried too.
                tried.extend(self.baseline)
            is_outermost = best[i] in (min(tried), max(tried))
            if is_outermost and best[i] not in (axis.low, axis.high):
                edges.append(axis.key)
        return edges

    def propose(self) -> Point:
        """Picks the start, a step to either side, and then the most promising untried neighbour."""
        start = tuple(axis.start for axis in self.axes)
        if not self.merits:
            return start
        opening = [self._moved(start, 1, 0), self._moved(start, -1, 0)]
        if self.failed:  # Retreat to a weaker strength and a lower rate.
            opening.insert(0, self._moved(self.best, -1, -1))
        for point in opening:
            if self._is_new(point):
                return point
        candidates = self._neighbours((-1, -0.5, 0, 0.5, 1)) or self._neighbours((-0.25, 0, 0.25))
        heights, deviations = self._surface(candidates)
        upper_bounds = heights + _OPTIMISM * deviations
        return candidates[np.argmax(upper_bounds.round(_DECIMALS))]

    def _finished(self) -> list[Point]:
        return [point for point, merit in self.merits.items() if math.isfinite(merit[0])]

    def _neighbours(self, steps: Sequence[float]) -> list[Point]:
        """Lists the untried points that lie any of these `steps` from a trial, along each axis."""
        moves = list(itertools.product(steps, repeat=len(self.axes)))
        points = {self._moved(point, *move) for point in self.merits for move in moves}
        return sorted(filter(self._is_new, points))

    def _surface(self, points: Sequence[Point]) -> tuple[np.ndarray, np.ndarray]:
        """Fits the surface, and returns its mean and its standard deviation at these points."""
        from sklearn.gaussian_process import GaussianProcessRegressor
        from sklearn.gaussian_process.kernels import RBF

        coordinates = [self._coordinates(point) for point in self.merits]
        merits = list(self.merits.values())
        if len(self.axes) == 2:
            # The baseline lies far off in strength, so it shares only the first kernel's profile.
            rate_step = self.axes[1].step
            coordinates += [[_FAR, math.log(rate, rate_step)] for rate in self.baseline]
            merits += self.baseline.values()
            kernel = _SHARED_VARIANCE * RBF([_FAR**2, _RATE_LENGTH])
            kernel += _METHOD_VARIANCE * RBF([_STRENGTH_LENGTH, _RATE_LENGTH])
        else:
            kernel = RBF(_RATE_LENGTH)
        process = GaussianProcessRegressor(kernel, alpha=_NOISE_VARIANCE, optimizer=None)
        process.fit(coordinates, _standardized_scores(merits))
        return process.predict([self._coordinates(point) for point in points], return_std=True)

    def _coordinates(self, point: Point) -> list[float]:
        """Measures a point in steps of each axis."""
        return [math.log(value, axis.step) for axis, value in zip(self.axes, point, strict=True)]

    def _moved(self, point: Point, *steps: float) -> Point:
        """Moves a point by so many steps along each axis. It ignores steps that have no axis."""
        moves = zip(self.axes, point, steps, strict=False)
        return tuple(axis.moved(value, count) for axis, value, count in moves)

    def _is_new(self, point: Point) -> bool:
        return not any(_are_same(point, tried) for tried in self.merits)


def _standardized_scores(merits: Sequence[Merit]) -> np.ndarray:
    """Compresses the low validation scores, and rescales all to a mean of 0 and a variance of 1.

    A collapsed or diverged run would bend the surface far around it. So a shortfall from the best
    counts by its logarithm, and only up to twice the median shortfall. A diverged run counts as
    three times the median.
    """
    scores = np.array([merit[0] for merit in merits])
    finite = np.isfinite(scores)
    shortfalls = scores[finite].max() - scores[finite] if finite.any() else np.zeros(0)
    usual = np.median(shortfalls[shortfalls > 0]) if shortfalls.any() else 1.0
    scores[finite] = -np.log1p(np.minimum(shortfalls / usual, 2))
    scores[~finite] = -np.log1p(3)
    return (scores - scores.mean()) / (scores.std() or 1)


def _are_same(point: Point, other: Point) -> bool:
    ratios = (mine / theirs for mine, theirs in zip(point, other, strict=True))
    return all(1 / _SAME_WITHIN < ratio < _SAME_WITHIN for ratio in ratios)
