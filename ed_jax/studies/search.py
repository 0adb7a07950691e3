"""The adaptive search for a method's strength, and the budget of runs that it has."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ed_jax.core.errors import InputError, check_integer, check_number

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


_LEAST_ROUNDS = 3  # One trial and two seeds.


class Budget:
    """A round is one run of each method. `costs` are their times beside the baseline's.

    Runs count with the time that they took at first, so a resumed comparison decides alike.
    """

    def __init__(
        self,
        costs: Mapping[str, float],
        trials: int,
        seeds: int,
        runs: int | None,
        minutes: float | None,
    ) -> None:
        check_integer("trials", trials, 1)
        check_integer("seeds", seeds, 2)
        if trials > 12:
            raise InputError(f"trials can be at most 12, not {trials}.")
        if runs is not None:
            check_integer(f"With {len(costs)} methods, runs", runs, _LEAST_ROUNDS * len(costs))
        if minutes is not None:
            check_number("minutes", minutes, minimum=1e-9)
        self._costs, self._most, self._minutes = costs, (trials, seeds), minutes
        self._runs = runs or math.inf
        self._rounds = runs // len(costs) if runs else trials + seeds
        self._seconds: dict[str, list[float]] = collections.defaultdict(list)
        self._typical: dict[str, float] = {}

    def spend(self, method: str, seconds: float, whole: bool = True) -> None:
        """Counts a run. Only a `whole` one tells how long the next will take."""
        self._seconds[method].append(seconds)
        if whole:  # A method's first run includes its compilation, which the next spares.
            self._typical[method] = min(seconds, self._typical.get(method, math.inf))

    def count(self, method: str) -> int:
        """A method's runs so far."""
        return len(self._seconds[method])

    def seconds_until(self, runs: Mapping[str, int]) -> float:
        """An estimate of the time until each method has had so many runs."""
        times = self._typical
        unit = min((time / self._costs[name] for name, time in times.items()), default=0)
        return sum(
            max(count - self.count(name), 0) * times.get(name, unit * self._costs[name])
            for name, count in runs.items()
        )

    @property
    def _left(self) -> float:
        return 60 * (self._minutes or math.inf) - sum(map(sum, self._seconds.values()))

    def plan(self) -> tuple[int, int]:
        """The most trials and seeds for each method, by what is known so far."""
        fitting = (
            n for n in range(self._rounds, 0, -1) if self.allows(dict.fromkeys(self._costs, n))
        )
        return trials_and_seeds(next(fitting, 0), self._most)

    def allows(self, runs: Mapping[str, int]) -> bool:
        """Whether there is time until each method has had so many runs."""
        return max(runs.values()) <= self._rounds and self.seconds_until(runs) <= self._left

    def spares(self, method: str, more: int) -> bool:
        """Whether a method can have `more` runs beyond the plan."""
        seconds = self.seconds_until({method: self.count(method) + more})
        return sum(map(self.count, self._costs)) + more <= self._runs and seconds <= self._left

    def check(self) -> None:
        """Before a run without which there is no verdict."""
        if self._left <= 0:
            rounds = max(max(map(self.count, self._costs)) + 2, _LEAST_ROUNDS)
            needed = self.seconds_until(dict.fromkeys(self._costs, rounds)) - self._left
            total = math.ceil((self._minutes or 0) + needed / 60)
            raise InputError(
                f"The {self._minutes:g} minutes are spent, and a verdict needs about {total} in "
                "all. The finished runs are kept: run the command again with more minutes."
            )
