"""The search for a method's strength and learning rate, on a logarithmic scale."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

Point = tuple[float, ...]
_SAME = 1.12  # Values nearer than this factor are one.


class Axis(NamedTuple):
    """A config key, its first value, its bounds, and the factor of the first steps from there."""

    key: str
    start: float
    low: float
    high: float
    step: float = 3.0
    whole: bool = False

    def moved(self, value: float, steps: float) -> float:
        if not steps:
            return value
        value = min(max(float(f"{value * self.step**steps:.2g}"), self.low), self.high)
        return round(value) if self.whole else value


@dataclasses.dataclass
class Search:
    """Over one axis, or over a strength and then a rate.

    Attributes:
      merits: of the points that were tried. Higher is better, and −∞ first in one is a failure.
      hint: a rate to try early, however far it lies: the baseline's. A method that could not
        reach it would lose for that alone.
    """

    axes: list[Axis]
    merits: dict[Point, tuple[float, ...]] = dataclasses.field(default_factory=dict)
    hint: float | None = None

    def settings(self, point: Point) -> dict[str, float]:
        return {axis.key: value for axis, value in zip(self.axes, point, strict=True)}

    @property
    def best(self) -> Point:
        """Of equals the weakest, which is also where to go on if every trial failed."""
        return max(sorted(self.merits), key=self.merits.__getitem__)

    @property
    def failed(self) -> bool:
        return self.merits[self.best][0] == -math.inf

    @property
    def edges(self) -> list[str]:
        """The keys whose best value is the lowest or the highest tried, and is no bound."""
        return [
            axis.key
            for axis, best, tried in zip(self.axes, self.best, zip(*self.merits), strict=False)  # noqa: B905
            if best in {min(tried), max(tried)} - {axis.low, axis.high}
        ]

    def propose(self) -> Point:
        """The start and both its sides; the hint; outwards on each axis; then nearer the best."""
        return next(point for point in self._candidates() if self._new(point))

    def _candidates(self) -> Iterator[Point]:
        yield (start := tuple(axis.start for axis in self.axes))
        if self.failed:
            yield self._moved(self.best, -1, -1)
        yield from (self._moved(start, sign, 0) for sign in (1, -1))
        if self.hint and not any(_near(self.hint, rate) for _, rate in self.merits):
            yield self.best[0], self.hint
        for i, sign in itertools.product(range(len(self.axes)), (1, -1)):
            point = self._moved(self.best, *((0, sign) if i else (sign, 0)))
            if not any(_near(point[i], tried[i]) for tried in self.merits):
                yield point
        # A higher rate wants a lower strength.
        near = ((0.5, 0), (-0.5, 1), (0, 0.5), (0, 1), (0.25, 0), (1, 0))
        for centre in sorted(self.merits, key=self.merits.__getitem__, reverse=True):
            for (strength, rate), sign in itertools.product(near, (1, -1)):
                yield self._moved(centre, sign * strength, sign * rate)

    def _moved(self, point: Point, *steps: float) -> Point:
        return tuple(map(Axis.moved, self.axes, point, steps))

    def _new(self, point: Point) -> bool:
        return not any(all(map(_near, point, tried)) for tried in self.merits)


def _near(value: float, other: float) -> bool:
    return 1 / _SAME < value / other < _SAME
