"""How many trials, seeds and folds a comparison can afford."""

import collections
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NoReturn

from ed_jax.core.errors import InputError, check_integer, check_number

FIRST_TRIALS, MAX_TRIALS = 3, 20
LEAST_ROUNDS = 3  # One trial and two seeds.
ROUNDS_FOR_FOLDS = 5  # With fewer, the runs are better spent on one split.


def trials_and_seeds(rounds: int, most: Sequence[int]) -> tuple[int, int]:
    """Shares out each method's runs, up to the `most` of both: two seeds, three trials, and so on.

    >>> [trials_and_seeds(rounds, (7, 5)) for rounds in (3, 5, 7, 10, 99)]
    [(1, 2), (3, 2), (3, 4), (5, 5), (7, 5)]
    """
    seeds = min(max(rounds - min(FIRST_TRIALS, most[0]), 2), most[1])
    return min(max(rounds - seeds, 1), most[0]), seeds


def check_budget(trials: int, seeds: int | None, runs: int | None, minutes: float | None) -> None:
    """Those of `compare`."""
    check_integer("trials", trials, 1)
    if trials > MAX_TRIALS:
        raise InputError(f"trials can be at most {MAX_TRIALS}, not {trials}.")
    for name, value, least in (("seeds", seeds, 2), ("runs", runs, 2 * LEAST_ROUNDS)):
        if value is not None:
            check_integer(name, value, least)
    if minutes is not None:
        check_number("minutes", minutes, minimum=1e-9)


class Budget:
    """A round is a run on each fold. `costs` are the methods' times beside the baseline's.

    Runs count with the time that they took at first, so a resumed comparison decides alike.
    """

    def __init__(
        self,
        costs: Mapping[str, float],
        trials: int,
        seeds: int | None,
        runs: int | None,
        minutes: float | None,
        folds: int = 1,
    ) -> None:
        if runs is not None:
            check_integer(
                f"With {len(costs)} methods, runs", runs, LEAST_ROUNDS * len(costs) * folds
            )
        self.folds, self._costs, self._trials, self._seeds = folds, costs, trials, seeds
        self._runs, self._minutes = runs or math.inf, minutes
        self._seconds: dict[str, list[float]] = collections.defaultdict(list)
        self._typical: dict[str, float] = {}

    @property
    def seeds(self) -> tuple[int, int]:
        """How many every method has, and up to how many a verdict may add."""
        return (self._seeds,) * 2 if self._seeds else (2, 5) if self.folds > 1 else (3, 10)

    @property
    def spent(self) -> int:
        """The runs so far."""
        return sum(map(len, self._seconds.values()))

    def spend(self, method: str, seconds: float, whole: bool = True) -> None:
        """Counts a run. Only a `whole` one tells how long the next will take."""
        self._seconds[method].append(seconds)
        if whole:
            self.expect(method, seconds)

    def expect(self, method: str, seconds: float) -> None:
        """The least counts, as a method's first run includes its compilation."""
        self._typical[method] = min(seconds, self._typical.get(method, math.inf))

    def seconds_for(self, runs: Mapping[str, int]) -> float:
        """An estimate, for so many more runs of some methods."""
        times = self._typical
        unit = min((time / self._costs[name] for name, time in times.items()), default=0)
        return sum(
            count * times.get(name, unit * self._costs[name]) for name, count in runs.items()
        )

    def until(self, rounds: int) -> dict[str, int]:
        """The runs that each method lacks of so many rounds."""
        return {
            name: max(rounds * self.folds - len(self._seconds[name]), 0) for name in self._costs
        }

    def allows(self, runs: Mapping[str, int]) -> bool:
        """Whether there is room for so many more runs."""
        return (
            self.spent + sum(runs.values()) <= self._runs and self.seconds_for(runs) <= self._left
        )

    def allows_a_round(self, methods: Collection[str]) -> bool:
        return self.allows(dict.fromkeys(methods, self.folds))

    def plan(self) -> tuple[int, int]:
        """The trials and seeds for each method, by what is known so far."""
        most = self._trials, self.seeds[0]
        fitting = (n for n in range(sum(most), 0, -1) if self.allows(self.until(n)))
        return trials_and_seeds(next(fitting, 0), most)

    @property
    def _left(self) -> float:
        return 60 * (self._minutes or math.inf) - sum(map(sum, self._seconds.values()))

    @property
    def overdrawn(self) -> bool:
        return self._left <= 0

    def refuse(self) -> NoReturn:
        """Says how many minutes a verdict needs."""
        rounds = max(map(len, self._seconds.values())) // self.folds + 2
        needed = self.seconds_for(self.until(max(rounds, LEAST_ROUNDS))) - self._left
        total = math.ceil((self._minutes or 0) + needed / 60)
        raise InputError(
            f"The {self._minutes:g} minutes are spent, and a verdict needs about {total} in "
            "all. The finished runs are kept: run the command again with more minutes."
        )
