"""How many trials, seeds and folds a comparison can afford."""

import collections
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple, NoReturn

from ed_jax.core.errors import InputError, check_integer, check_number

FIRST_TRIALS = 3  # So many trials come before a third seed.
MAX_TRIALS = 20
LEAST_SEEDS = 2  # An interval needs so many.
LEAST_ROUNDS = 1 + LEAST_SEEDS  # One of them is a trial.
ROUNDS_FOR_FOLDS = 5  # With fewer, the runs are better spent on one split.


class Plan(NamedTuple):
    """The number of trials and of fresh seeds that each method has on each fold."""

    trials: int
    seeds: int

    @property
    def rounds(self) -> int:
        return self.trials + self.seeds


class SeedRange(NamedTuple):
    """The number of seeds that every method has, and the number to which a verdict may raise it."""

    least: int
    most: int


def share_out(rounds: int, wanted: Plan) -> Plan:
    """Shares out a method's rounds: two seeds, three trials, the other seeds, the other trials.

    >>> [tuple(share_out(rounds, Plan(trials=7, seeds=5))) for rounds in (3, 5, 7, 10, 99)]
    [(1, 2), (3, 2), (3, 4), (5, 5), (7, 5)]
    """
    first_trials = min(FIRST_TRIALS, wanted.trials)
    seeds = min(max(rounds - first_trials, LEAST_SEEDS), wanted.seeds)
    trials = min(max(rounds - seeds, 1), wanted.trials)
    return Plan(trials, seeds)


def check_budget(trials: int, seeds: int | None, runs: int | None, minutes: float | None) -> None:
    """Checks the arguments of `compare` that limit its runs."""
    check_integer("trials", trials, 1)
    if trials > MAX_TRIALS:
        raise InputError(f"trials can be at most {MAX_TRIALS}, not {trials}.")
    if seeds is not None:
        check_integer("seeds", seeds, LEAST_SEEDS)
    if runs is not None:
        check_integer("runs", runs, 1)  # `Budget` knows how many the methods need.
    if minutes is not None:
        check_number("minutes", minutes, minimum=1e-9)


class Budget:
    """Counts the runs and the time that a comparison has spent, and says what else fits.

    A round is one run of a method on each fold. Runs count with the time that they took at first,
    so a resumed comparison decides alike.

    `costs` has each method's step time relative to the baseline's, as assumed until it is measured.
    The other arguments are as for `compare`.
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
        least_runs = LEAST_ROUNDS * len(costs) * folds
        if runs is not None and runs < least_runs:
            on_folds = f" on {folds} folds" if folds > 1 else ""
            fewer = ", or name fewer rivals" if len(costs) > 2 else ""
            raise InputError(
                f"With {len(costs)} methods{on_folds}, runs must be at least {least_runs}, not "
                f"{runs}. Raise it{fewer}."
            )
        self.folds = folds
        self._costs = costs
        self._trials = trials
        self._seeds = seeds
        self._max_runs = runs or math.inf
        self._minutes = minutes
        self._seconds_spent: dict[str, list[float]] = collections.defaultdict(list)
        self._seconds_per_run: dict[str, float] = {}

    @property
    def seeds(self) -> SeedRange:
        """The seeds that were asked for, or else the default range for this number of folds."""
        if self._seeds:
            return SeedRange(self._seeds, self._seeds)
        return SeedRange(2, 5) if self.folds > 1 else SeedRange(3, 10)

    @property
    def spent(self) -> int:
        """The number of runs so far."""
        return sum(map(len, self._seconds_spent.values()))

    @property
    def overdrawn(self) -> bool:
        """Whether the minutes are spent."""
        return self._seconds_left <= 0

    def spend(self, method: str, seconds: float, whole: bool = True) -> None:
        """Counts a run. Only a `whole` one tells how long the next will take."""
        self._seconds_spent[method].append(seconds)
        if whole:
            self.expect(method, seconds)

    def expect(self, method: str, seconds: float) -> None:
        """Notes how long a method's run takes. The least counts, as its first run also compiles."""
        self._seconds_per_run[method] = min(seconds, self._seconds_per_run.get(method, math.inf))

    def seconds_for(self, runs: Mapping[str, int]) -> float:
        """Estimates the time of so many more runs of some methods."""
        measured = self._seconds_per_run
        at_unit_cost = min((measured[name] / self._costs[name] for name in measured), default=0)
        return sum(
            count * measured.get(name, at_unit_cost * self._costs[name])
            for name, count in runs.items()
        )

    def until(self, rounds: int) -> dict[str, int]:
        """Counts the runs that each method needs to have had so many rounds."""
        return {
            name: max(rounds * self.folds - len(self._seconds_spent[name]), 0)
            for name in self._costs
        }

    def allows(self, runs: Mapping[str, int]) -> bool:
        """Says whether there is room for so many more runs of some methods."""
        within_runs = self.spent + sum(runs.values()) <= self._max_runs
        return within_runs and self.seconds_for(runs) <= self._seconds_left

    def allows_a_round(self, methods: Collection[str]) -> bool:
        """Says whether there is room for one more round of these methods."""
        return self.allows(dict.fromkeys(methods, self.folds))

    def plan(self) -> Plan:
        """Plans as many of the wanted trials and seeds as fit, by what is known so far."""
        wanted = Plan(self._trials, self.seeds.least)
        rounds = wanted.rounds
        while rounds > 0 and not self.allows(self.until(rounds)):
            rounds -= 1
        return share_out(rounds, wanted)

    def refuse(self) -> NoReturn:
        """Raises an error that says how many minutes a verdict needs."""
        rounds_done = max(map(len, self._seconds_spent.values())) // self.folds
        rounds_needed = max(rounds_done + LEAST_SEEDS, LEAST_ROUNDS)
        seconds_short = self.seconds_for(self.until(rounds_needed)) - self._seconds_left
        total = math.ceil((self._minutes or 0) + seconds_short / 60)
        raise InputError(
            f"The {self._minutes:g} minutes are spent, and a verdict needs about {total} in "
            "all. The finished runs are kept: run the command again with more minutes."
        )

    @property
    def _seconds_left(self) -> float:
        return 60 * (self._minutes or math.inf) - sum(map(sum, self._seconds_spent.values()))
