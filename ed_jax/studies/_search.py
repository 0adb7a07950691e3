"""Searches for one method's strength on a logarithmic scale, with no grid."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

FIRST_TRIALS = 3


@dataclasses.dataclass
class Search:
    """Positions count quarters of a decade from `start`, so a step of two is about 3×.

    Attributes:
      low, high: the bounds of sensible values.
      merits: of the positions that were tried. Higher is better, and −∞ first in one is a failure.
    """

    start: float
    low: float
    high: float
    merits: dict[int, tuple[float, ...]] = dataclasses.field(default_factory=dict)

    def value(self, position: int) -> float:
        return float(f"{self.start * 10 ** (position / 4):.2g}") if position else self.start

    @property
    def best(self) -> int:
        """Of equals the weakest, which is also where to go on if every trial failed."""
        return max(sorted(self.merits), key=self.merits.__getitem__)

    @property
    def failed(self) -> bool:
        return self.merits[self.best][0] == -math.inf

    @property
    def outwards(self) -> int | None:
        """The next position beyond a best value at an edge, unless that is out of bounds."""
        sides = ((min(self.merits), -2), (max(self.merits), 2))
        beyond = [edge + step for edge, step in sides if edge == self.best]
        return next(filter(self._open, beyond), None)

    def propose(self) -> int:
        """The start, then outwards while the best value is at an edge, then ever nearer to it."""
        if not self.merits:
            return 0
        if (position := self.outwards) is not None:
            return position
        near = (self.best + sign * far for far in itertools.count(1) for sign in (-1, 1))
        return next(filter(self._open, near))

    def _open(self, position: int) -> bool:
        return position not in self.merits and self.low <= self.value(position) <= self.high


def search_together(
    searches: dict[str, Search], trial: Callable[[str, float], Any], limit: Callable[[], int]
) -> None:
    """Gives all as many trials, up to `limit()`, and more while any has its best at an edge.

    `trial(name, value)` returns the merit.
    """
    while searches:
        counts = [len(search.merits) for search in searches.values()]
        if min(counts) == max(counts) > 0:
            unsettled = any(search.outwards is not None for search in searches.values())
            if counts[0] >= limit() or (counts[0] >= FIRST_TRIALS and not unsettled):
                return
        name = list(searches)[counts.index(min(counts))]
        position = searches[name].propose()
        searches[name].merits[position] = trial(name, searches[name].value(position))


def trials_and_seeds(rounds: int, most: Sequence[int]) -> tuple[int, int]:
    """Shares out each method's runs, up to the `most` of both: two seeds, three trials, and so on.

    >>> [trials_and_seeds(rounds, (7, 5)) for rounds in (3, 5, 7, 10, 99)]
    [(1, 2), (3, 2), (3, 4), (5, 5), (7, 5)]
    """
    seeds = min(max(rounds - min(FIRST_TRIALS, most[0]), 2), most[1])
    return min(max(rounds - seeds, 1), most[0]), seeds
