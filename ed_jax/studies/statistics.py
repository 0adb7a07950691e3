"""Finished runs: choosing among them, and intervals that cover the seeds and the test set.

Seeds and groups of test examples are two crossed random factors. A score's variance is that of
the mean over seeds, plus what all seeds share of the test set's, which a jackknife gives.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from ed_jax import plots

LEVEL = 0.95


class Sample(NamedTuple):
    """One score of some runs, or the differences between two sets of runs.

    Attributes:
      values: one for each run.
      left_out: for each run, the same without each group of examples; None if unknown.
      resolution: what one example changes in a share such as accuracy, and otherwise 0.
      folds: each run's, in cross-validation. Their seeds differ from fold to fold.
    """

    values: np.ndarray
    left_out: Sequence[np.ndarray] | None = None
    resolution: float = 0.0
    folds: Sequence[int] = ()

    @property
    def mean(self) -> float:
        means = [self.values[runs].mean() for runs in self._by_fold]
        return float(np.mean(means)) if len(self.values) else math.nan

    @property
    def margin(self) -> float:
        """Half the width of the interval. NaN with one seed, or if nothing varies."""
        return _margin(self._variances(), self.resolution)

    @property
    def least_margin(self) -> float:
        """What no number of seeds would remove of it."""
        variances = self._variances()
        least = _margin(variances[1:], self.resolution)
        return 0.0 if variances and math.isnan(least) else least

    @property
    def sampling_margin(self) -> float:
        """The same for one fold's examples alone, given these seeds."""
        if self.left_out is None:
            return math.nan
        groups = len(self.left_out[0])
        variance = (groups - 1) * np.mean(self.left_out, axis=0).var()
        return _margin([(variance, groups - 1)], self.resolution)

    def minus(self, other: "Sample") -> "Sample":
        """The paired differences."""
        pairs = list(zip(self.left_out or (), other.left_out or (), strict=False))
        known = pairs and all(len(mine) == len(theirs) for mine, theirs in pairs)
        left_out = [mine - theirs for mine, theirs in pairs] if known else None
        return self._replace(values=self.values - other.values, left_out=left_out)

    @property
    def _by_fold(self) -> list[np.ndarray]:
        folds = np.array(self.folds or [0] * len(self.values))
        return [np.flatnonzero(folds == fold) for fold in np.unique(folds)]

    def _variances(self) -> list[tuple[float, float]]:
        """Of the mean, with their degrees of freedom: from seeds, from examples, and from folds."""
        folds = self._by_fold
        if min(map(len, folds), default=0) < 2:
            return []
        seeds, examples = np.sum([self._within(runs) for runs in folds], axis=0)
        count = len(folds)
        # One fold's test rows train the others, so their errors go together. Between two rows,
        # that at most doubles the variance; it is scaled by the training rows that folds share.
        shared = 1 + max(count - 2, 1) / (count - 1) if count > 1 else 1
        parts = [(seeds[0] / count**2, seeds[1])]
        parts += [(shared * max(examples[0], 0) / count**2, max(examples[1], 1))]
        if count > 1:  # Folds can differ by more than that, as each has its own choice and period.
            between = np.var([self.values[runs].mean() for runs in folds], ddof=1) / count
            parts += [(max(between - parts[0][0] - parts[1][0], 0), count - 1)]
        return parts

    def _within(self, runs: np.ndarray) -> tuple[tuple[float, int], tuple[float, int]]:
        seeds = self.values[runs].var(ddof=1) / len(runs), len(runs) - 1
        if self.left_out is None:
            return seeds, (0, 0)
        left_out = np.array([self.left_out[run] for run in runs])
        groups = left_out.shape[1]
        centred = (groups - 1) * (left_out - left_out.mean(axis=1, keepdims=True))
        # The seeds' variance already holds the part in which the runs differ on an example.
        own = centred.var(axis=0, ddof=1).sum() / (groups - 1) / len(runs)
        return seeds, ((centred.mean(axis=0).var(ddof=1) - own) / groups, groups - 1)


def _margin(parts: Sequence[tuple[float, float]], resolution: float) -> float:
    """From variances with their degrees of freedom, each with its own t (Banerjee 1961).

    Pooling the degrees of freedom would be too bold with two or three seeds.
    """
    if not parts:
        return math.nan
    # Two more examples that disagree: where none of n did, 3/n is still plausible.
    variances, freedoms = np.transpose([*parts, (2 * resolution**2, math.inf)])
    margin = math.sqrt(variances @ scipy.special.stdtrit(freedoms, (1 + LEVEL) / 2) ** 2)
    return margin if margin > 1e-15 else math.nan


class Result(NamedTuple):
    """A finished run. `results` is None if it diverged.

    `jackknife` has each held-out score without each group of examples, if the run stored that.
    """

    choice: dict[str, Any]
    seed: int
    folder: str
    results: dict[str, Any] | None
    main_score: str = "accuracy"
    jackknife: Mapping[str, Sequence[float]] | None = None
    seconds: float | None = None  # That it took, unless a kill came before they were written.
    fold: int = 0
    grain: float = 1.0  # How much more one example can move its main score than an accuracy.


def validation_score(runs: Sequence[Result]) -> float:
    """The mean validation score. A setting that diverged on any seed loses to all others."""
    scores = [(run.results or {}).get(f"validation_{run.main_score}") for run in runs]
    return -math.inf if None in scores else statistics.fmean(scores)  # type: ignore[arg-type]


def merit(runs: Sequence[Result]) -> tuple[float, float]:
    """Orders settings, the best last: by the validation score, and on a tie by its loss."""
    if not math.isfinite(score := validation_score(runs)):
        return -math.inf, -math.inf
    results = [run.results or {} for run in runs]
    losses = (own.get("validation_loss", 0) for own in results)
    loss = statistics.fmean(math.inf if x is None else x for x in losses)
    return float(f"{-score if results[0].get('lower_is_better') else score:.12g}"), -loss


def finished(runs: Sequence[Result], metric: str) -> dict[int, Result]:
    """By seed, those that report a metric."""
    return {run.seed: run for run in runs if (run.results or {}).get(metric) is not None}


def sample(runs: Sequence[Result], metric: str) -> Sample:
    """A metric of the runs that finished."""
    done: Any = list(finished(runs, metric).values())
    rows: Any = [(run.jackknife or {}).get(metric) for run in done]
    folds = [run.fold for run in done]
    known = rows and all(row and None not in row for row in rows)
    known = known and len({*zip(folds, map(len, rows), strict=True)}) == len({*folds})
    split = metric.partition("_")[0] if "balanced" in metric else metric
    split = split.removesuffix(next(filter(split.endswith, plots.PERCENT), "?"))
    key = f"{split.removesuffix('mean_').removesuffix('_')}_examples"
    count = sum({run.fold: run.results.get(key, 0) / run.grain for run in done}.values())
    values = np.array([run.results[metric] for run in done], float)
    left_out = list(map(np.array, rows)) if known else None
    return Sample(values, left_out, 1 / count if count else 0.0, folds)


def difference(runs: Sequence[Result], others: Sequence[Result], metric: str) -> Sample:
    """A metric of `runs` less that of `others`, paired by seed and by example."""
    first, second = finished(runs, metric), finished(others, metric)
    seeds = [seed for seed in first if seed in second]
    mine, theirs = (sample([own[seed] for seed in seeds], metric) for own in (first, second))
    return mine.minus(theirs)


def doubt(settings: Sequence[Sequence[Result]]) -> str:
    """What makes the choice among some settings uncertain, if anything. Each has its trials."""
    *others, best = sorted(settings, key=merit)
    others = [runs for runs in others if math.isfinite(merit(runs)[0])]
    if not others:
        return ""
    metric, results = f"validation_{best[0].main_score}", best[0].results or {}
    gaps = [difference(best, runs, metric) for runs in others]
    close = sum(abs(gap.mean) <= gap.sampling_margin for gap in gaps)
    parts = []
    if 2 * close > len(others):
        parts.append(
            f"{results['validation_examples']:,} validation examples are too few to choose, as "
            f"{close} of the {len(others)} other settings are within their noise"
        )
    if tied := sum(merit(runs)[0] == merit(best)[0] for runs in others):
        how = "the validation loss" if "validation_loss" in results else "their order"
        parts.append(f"{tied + 1} settings tie, and {how} decided")
    return "; ".join(parts)


class Outcome(NamedTuple):
    """A finished variant."""

    name: str
    choice: dict[str, Any]
    settings: dict[str, Any]
    trials: list[Result]  # Those that the choice was made on.
    runs: list[Result]  # The chosen setting, with each seed. Empty if every trial diverged.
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
    """The row that a row is compared with."""
    return next((other for other in outcomes if other.name == outcome.baseline), outcomes[0])


def by_seed(outcome: Outcome, metric: str) -> dict[int, float]:
    """A metric of each run that finished."""
    finished = {run.seed: run.results.get(metric) for run in outcome.runs if run.results}
    return {seed: value for seed, value in finished.items() if value is not None}


def summarize(outcome: Outcome, baseline: Outcome, metric: str) -> Summary:
    """A metric over seeds, and its paired difference from the baseline's."""
    values = sample(outcome.runs, metric)
    std = float(values.values.std(ddof=1)) if len(values.values) > 1 else math.nan
    gap = difference(outcome.runs, baseline.runs, metric)
    return Summary(by_seed(outcome, metric), values.mean, std, gap.mean, gap.margin)


def unit(metric: str) -> float:
    """Scores are shown in percent."""
    return 100.0 if metric.endswith(plots.PERCENT) else 1.0


def title(metric: str) -> str:
    """A metric's heading in tables and plots."""
    return plots.score_title(metric) + (" (%)" if unit(metric) == 100 else "")
