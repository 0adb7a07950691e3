"""The finished variants of a sweep, and their scores over seeds."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ed_jax.studies import statistics
from ed_jax.studies.statistics import Result


class Outcome(NamedTuple):
    """A finished variant.

    Attributes:
      name: the variant's name.
      choice: the values that it chose on validation data.
      settings: every config key of the chosen run.
      trials: the runs that the choice was made on.
      runs: the chosen setting with each seed. It is empty if every trial diverged.
      flops: the arithmetic of one training step.
      baseline: the name of the variant that it is compared with, if not the first.
    """

    name: str
    choice: dict[str, Any]
    settings: dict[str, Any]
    trials: list[Result]
    runs: list[Result]
    flops: float
    baseline: str = ""


class Summary(NamedTuple):
    """One metric of one variant. What too few seeds leave undefined is NaN."""

    values: dict[int, float]  # By seed, without diverged runs.
    mean: float
    std: float  # With n − 1 in the denominator.
    difference: float  # The mean over seeds of this variant minus the baseline.
    margin: float  # Half the width of that difference's 95% interval, over seeds and examples.


def baseline_of(outcome: Outcome, outcomes: Sequence[Outcome]) -> Outcome:
    """Finds the variant that `outcome` is compared with."""
    return next((other for other in outcomes if other.name == outcome.baseline), outcomes[0])


def group_by_choice(trials: Sequence[Result]) -> list[list[Result]]:
    """Groups a variant's trials by their setting. A setting's seeds follow one another."""
    return [list(runs) for _, runs in itertools.groupby(trials, key=lambda run: run.choice)]


def summarize(outcome: Outcome, baseline: Outcome, metric: str) -> Summary:
    """Summarises a metric over seeds, with its paired difference from the baseline's."""
    finished = statistics.finished(outcome.runs, metric)
    sample = statistics.sample(outcome.runs, metric)
    gap = statistics.difference(outcome.runs, baseline.runs, metric)
    return Summary(
        values={seed: run.value(metric) for seed, run in finished.items()},
        mean=sample.mean,
        std=float(sample.values.std(ddof=1)) if len(sample.values) > 1 else math.nan,
        difference=gap.mean,
        margin=gap.margin,
    )
