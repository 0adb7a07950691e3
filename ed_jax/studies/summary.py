"""The statistics of a study's table."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ed_jax import plots
from ed_jax.studies import _scores
from ed_jax.studies.engine import PERCENT, Outcome


class Summary(NamedTuple):
    """One metric of one variant. What too few seeds leave undefined is NaN."""

    values: dict[int, float]  # By seed, without diverged runs.
    mean: float
    std: float  # With n − 1 in the denominator.
    difference: float  # The mean over seeds of this variant minus the baseline.
    margin: float  # Half the width of that difference's 95% interval, over seeds and examples.


def baseline_of(outcome: Outcome, outcomes: Sequence[Outcome]) -> Outcome:
    """The row that a row is compared with."""
    return next((other for other in outcomes if other.name == outcome.baseline), outcomes[0])


def by_seed(outcome: Outcome, metric: str) -> dict[int, float]:
    """A metric of each run that finished."""
    finished = {run.seed: run.results.get(metric) for run in outcome.runs if run.results}
    return {seed: value for seed, value in finished.items() if value is not None}


def summarize(outcome: Outcome, baseline: Outcome, metric: str) -> Summary:
    """A metric over seeds, and its paired difference from the baseline's."""
    values = _scores.sample(outcome.runs, metric)
    std = float(values.values.std(ddof=1)) if len(values.values) > 1 else math.nan
    gap = _scores.difference(outcome.runs, baseline.runs, metric)
    return Summary(by_seed(outcome, metric), values.mean, std, gap.mean, gap.margin)


def unit(metric: str) -> float:
    """Scores are shown in percent."""
    return 100.0 if metric.endswith(PERCENT) else 1.0


def title(metric: str) -> str:
    """A metric's heading in tables and plots."""
    return plots._score_title(metric) + (" (%)" if unit(metric) == 100 else "")
