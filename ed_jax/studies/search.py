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

_SAME = 1.12  # Values nearer than this factor are one.
# The surface's prior. Lengths are in steps of an `Axis`, and variances in units of `_scores`.
_STRENGTH_LENGTH, _RATE_LENGTH = 0.7, 0.7
_SHARED_VARIANCE, _METHOD_VARIANCE, _NOISE_VARIANCE = 0.5, 0.5, 0.05
_OPTIMISM = 1.0  # In standard deviations of the surface.
_FAR = 1e3


class Axis(NamedTuple):
    """A config key, its first value, its bounds, and the factor of one step along it."""

    key: str
    start: float
    low: float
    high: float
    step: float = 3.0
    whole: bool = False

    def moved(self, value: float, steps: float) -> float:
        """The value so many steps away, within the bounds and rounded to two digits."""
        if not steps:
            return value
        value = min(max(float(f"{value * self.step**steps:.2g}"), self.low), self.high)
        return round(value) if self.whole else value


@dataclasses.dataclass
class Search:
    """A search over one axis, or over a strength and then a rate.

    Attributes:
      merits: of the points that have been tried.
      baseline: the merit of each rate that was tried without the method.
    """

    axes: list[Axis]
    merits: dict[Point, Merit] = dataclasses.field(default_factory=dict)
    baseline: Mapping[float, Merit] = dataclasses.field(default_factory=dict)

    def settings(self, point: Point) -> dict[str, float]:
        """The config keys of a point."""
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
        return max(zip(heights.round(9), map(self.merits.get, finished), finished, strict=True))[2]

    @property
    def edges(self) -> list[str]:
        """The keys whose best value is the lowest or the highest tried, and is no bound."""
        best, edges = self.best, []
        for i, axis in enumerate(self.axes):
            tried = [point[i] for point in self.merits]
            tried += list(self.baseline) if i == 1 else []
            if best[i] in {min(tried), max(tried)} - {axis.low, axis.high}:
                edges.append(axis.key)
        return edges

    def propose(self) -> Point:
        """The start, a step to either side, and then the most promising point near a trial."""
        start = tuple(axis.start for axis in self.axes)
        if not self.merits:
            return start
        opening = [self._moved(start, 1, 0), self._moved(start, -1, 0)]
        if self.failed:
            opening.insert(0, self._moved(self.best, -1, -1))
        if point := next(filter(self._is_new, opening), None):
            return point
        candidates = self._neighbours((-1, -0.5, 0, 0.5, 1)) or self._neighbours((-0.25, 0, 0.25))
        heights, doubts = self._surface(candidates)
        return candidates[np.argmax((heights + _OPTIMISM * doubts).round(9))]

    def _finished(self) -> list[Point]:
        return [point for point, merit in self.merits.items() if math.isfinite(merit[0])]

    def _neighbours(self, steps: Sequence[float]) -> list[Point]:
        moves = list(itertools.product(steps, repeat=len(self.axes)))
        points = {self._moved(point, *move) for point in self.merits for move in moves}
        return sorted(filter(self._is_new, points))

    def _surface(self, points: Sequence[Point]) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation of the fitted surface at these points."""
        from sklearn.gaussian_process import GaussianProcessRegressor
        from sklearn.gaussian_process.kernels import RBF

        places = [self._place(point) for point in self.merits]
        if len(self.axes) == 2:
            # The baseline lies far off in strength, so it shares only the first kernel's profile.
            places += [[_FAR, self._place((1, rate))[1]] for rate in self.baseline]
            kernel = _SHARED_VARIANCE * RBF([_FAR**2, _RATE_LENGTH])
            kernel += _METHOD_VARIANCE * RBF([_STRENGTH_LENGTH, _RATE_LENGTH])
        else:
            kernel = RBF(_RATE_LENGTH)
        scores = _scores([*self.merits.values(), *self.baseline.values()][: len(places)])
        process = GaussianProcessRegressor(kernel, alpha=_NOISE_VARIANCE, optimizer=None)
        process.fit(places, scores)
        return process.predict([self._place(point) for point in points], return_std=True)

    def _place(self, point: Point) -> list[float]:
        return [math.log(x, axis.step) for axis, x in zip(self.axes, point, strict=True)]

    def _moved(self, point: Point, *steps: float) -> Point:
        return tuple(map(Axis.moved, self.axes, point, steps))

    def _is_new(self, point: Point) -> bool:
        return not any(all(map(_near, point, tried)) for tried in self.merits)


def _scores(merits: Sequence[Merit]) -> np.ndarray:
    """Validation scores, with a mean of 0 and a variance of 1.

    A collapsed or diverged run would bend the surface far around it. So a shortfall from the best
    counts by its logarithm, and only up to twice the usual one.
    """
    scores = np.array([merit[0] for merit in merits])
    finite = np.isfinite(scores)
    shortfalls = scores[finite].max() - scores[finite] if finite.any() else np.zeros(0)
    usual = np.median(shortfalls[shortfalls > 0]) if shortfalls.any() else 1.0
    scores[finite] = -np.log1p(np.minimum(shortfalls / usual, 2))
    scores[~finite] = -np.log1p(3)
    return (scores - scores.mean()) / (scores.std() or 1)


def _near(value: float, other: float) -> bool:
    return 1 / _SAME < value / other < _SAME
