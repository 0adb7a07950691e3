"""The statistics of a study's table."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.stats

from ed_jax.studies.engine import PERCENT, Outcome


class Summary(NamedTuple):
    """One metric of one variant. What too few seeds leave undefined is NaN."""

    values: dict[int, float]  # By seed, without diverged runs.
    mean: float
    std: float  # With n − 1 in the denominator.
    difference: float  # The mean over seeds of this variant minus the baseline.
    margin: float  # Half the width of that difference's 95% t-interval.


def baseline_of(outcome: Outcome, outcomes: Sequence[Outcome]) -> Outcome:
    """The row that a row is compared with."""
    return next((other for other in outcomes if other.name == outcome.baseline), outcomes[0])


def by_seed(outcome: Outcome, metric: str) -> dict[int, float]:
    """A metric of each run that finished."""
    finished = {run.seed: run.results.get(metric) for run in outcome.runs if run.results}
    return {seed: value for seed, value in finished.items() if value is not None}


def summarize(outcome: Outcome, baseline: Outcome, metric: str) -> Summary:
    """A metric over seeds, and its paired difference from the baseline's."""
    values, reference = by_seed(outcome, metric), by_seed(baseline, metric)
    paired = [values[seed] - reference[seed] for seed in values if seed in reference]
    difference, spread = _mean_and_std(paired)
    count = len(paired)
    margin = (
        scipy.stats.t.ppf(0.975, count - 1) * spread / math.sqrt(count) if count > 1 else math.nan
    )
    return Summary(values, *_mean_and_std(list(values.values())), difference, float(margin))


def _mean_and_std(values: Sequence[float]) -> tuple[float, float]:
    mean = float(np.mean(values)) if values else math.nan
    return mean, float(np.std(values, ddof=1)) if len(values) > 1 else math.nan


def unit(metric: str) -> float:
    """Scores are shown in percent."""
    return 100.0 if metric.endswith(PERCENT) else 1.0


def title(metric: str) -> str:
    """A metric's heading in tables and plots."""
    if metric == "ed":
        return "ED"
    words = metric.replace("_", " ").capitalize()
    return words.replace(" f1", " F1").replace(" matthews", " Matthews") + (
        " (%)" if unit(metric) == 100 else ""
    )
