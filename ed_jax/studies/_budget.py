"""How many runs a comparison can afford, and how long the rest will take."""

import collections
import math
from collections.abc import Mapping

from ed_jax.core.errors import InputError, check_integer, check_number
from ed_jax.studies._search import trials_and_seeds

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
