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

LEVEL = 0.95
# One example in n moves each of these scores by about 1 / n. It can move a loss by any amount.
_BOUNDED_SCORES = (
    "accuracy",
    "balanced_accuracy",
    "f1",
    "matthews",
    "average_precision",
    "mean_average_precision",
    "calibration_error",
    "scaled_calibration_error",
    "confidence",
)


class _Variance(NamedTuple):
    value: float
    degrees_of_freedom: float


class Sample(NamedTuple):
    """One score of some runs, or the differences between two sets of runs.

    Attributes:
      values: one value for each run.
      left_out: for each run, its value without each group of examples. It is None if unknown.
      resolution: what one example changes in a share such as accuracy, and otherwise 0.
      folds: each run's fold, in cross-validation. The seeds differ from fold to fold.
    """

    values: np.ndarray
    left_out: Sequence[np.ndarray] | None = None
    resolution: float = 0.0
    folds: Sequence[int] = ()

    @property
    def mean(self) -> float:
        """The mean, in which every fold counts alike. It is NaN if there is no run."""
        return float(np.mean(self._fold_means())) if len(self.values) else math.nan

    @property
    def margin(self) -> float:
        """Half the width of the interval. It is NaN with one seed, or if nothing varies."""
        return _margin(self._variances(), self.resolution)

    @property
    def margin_without_seeds(self) -> float:
        """The margin from the test examples and from the folds' excess variance."""
        return self._margin_of_parts(slice(1, None))

    @property
    def least_margin(self) -> float:
        """The margin from the test examples alone, which remains with any number of seeds.

        The folds' excess variance may not remain, as few seeds cannot tell it from their own noise.
        """
        return self._margin_of_parts(slice(1, 2))

    def _margin_of_parts(self, parts: slice) -> float:
        variances = self._variances()
        if not variances:
            return math.nan
        margin = _margin(variances[parts], self.resolution)
        return 0.0 if math.isnan(margin) else margin

    @property
    def sampling_margin(self) -> float:
        """The margin that one fold's examples alone give, with these seeds taken as fixed."""
        if self.left_out is None:
            return math.nan
        groups = len(self.left_out[0])
        variance = (groups - 1) * np.mean(self.left_out, axis=0).var()
        return _margin([_Variance(variance, groups - 1)], self.resolution)

    def minus(self, other: "Sample") -> "Sample":
        """Subtracts another sample, run by run and group by group."""
        pairs = list(zip(self.left_out or (), other.left_out or (), strict=False))
        same_groups = pairs and all(len(mine) == len(theirs) for mine, theirs in pairs)
        left_out = [mine - theirs for mine, theirs in pairs] if same_groups else None
        return self._replace(values=self.values - other.values, left_out=left_out)

    def _runs_by_fold(self) -> list[np.ndarray]:
        """Lists the positions of each fold's runs."""
        folds = np.array(self.folds or [0] * len(self.values))
        return [np.flatnonzero(folds == fold) for fold in np.unique(folds)]

    def _fold_means(self) -> list[float]:
        return [self.values[runs].mean() for runs in self._runs_by_fold()]

    def _variances(self) -> list[_Variance]:
        """Splits the mean's variance into that from seeds, from examples, and from folds.

        The list is empty if some fold has fewer than two seeds.
        """
        folds = self._runs_by_fold()
        if min(map(len, folds), default=0) < 2:
            return []
        count = len(folds)
        sums = np.sum([self._variances_within(runs) for runs in folds], axis=0)
        (seed_sum, seed_freedom), (example_sum, example_freedom) = sums
        # One fold's test rows train the others, so their errors go together. Between two rows,
        # that at most doubles the variance; it is scaled by the training rows that folds share.
        inflation = 1 + max(count - 2, 1) / (count - 1) if count > 1 else 1
        seeds = _Variance(seed_sum / count**2, seed_freedom)
        examples = _Variance(inflation * max(example_sum, 0) / count**2, max(example_freedom, 1))
        if count == 1:
            return [seeds, examples]
        # Folds can differ by more than that, as each has its own choice and period.
        between_folds = float(np.var(self._fold_means(), ddof=1)) / count
        excess = max(between_folds - seeds.value - examples.value, 0)
        return [seeds, examples, _Variance(excess, count - 1)]

    def _variances_within(self, runs: np.ndarray) -> tuple[_Variance, _Variance]:
        """Splits the variance of one fold's mean into that from seeds and that from examples."""
        seeds = _Variance(self.values[runs].var(ddof=1) / len(runs), len(runs) - 1)
        if self.left_out is None:
            return seeds, _Variance(0, 0)
        left_out = np.array([self.left_out[run] for run in runs])
        groups = left_out.shape[1]
        centred = (groups - 1) * (left_out - left_out.mean(axis=1, keepdims=True))
        between_groups = centred.mean(axis=0).var(ddof=1)
        # The seeds' variance already holds the part in which the runs differ on an example.
        interaction = centred.var(axis=0, ddof=1).sum() / (groups - 1) / len(runs)
        return seeds, _Variance((between_groups - interaction) / groups, groups - 1)


def _margin(parts: Sequence[_Variance], resolution: float) -> float:
    """Combines variances into half an interval's width, each with its own t (Banerjee 1961).

    Pooling the degrees of freedom would be too bold with two or three seeds.
    """
    if not parts:
        return math.nan
    # Two more examples that disagree: where none of n did, 3/n is still plausible.
    unseen = _Variance(2 * resolution**2, math.inf)
    variances, freedoms = np.transpose([*parts, unseen])
    quantiles = scipy.special.stdtrit(freedoms, (1 + LEVEL) / 2)
    margin = math.sqrt(variances @ quantiles**2)
    return margin if margin > 1e-15 else math.nan


class Result(NamedTuple):
    """A finished run.

    Attributes:
      choice: the config keys that its method or variant set.
      seed: the run's seed.
      folder: its folder, relative to the study's.
      results: the content of its `results.json`, or None if it diverged.
      main_score: the name of the score by which settings are chosen.
      jackknife: each held-out score without each group of examples, if the run stored that.
      seconds: the time that it took, unless it was killed before that was written.
      fold: its fold, in cross-validation.
      class_imbalance: how many times more one example can move the main score than it can move
        an accuracy. It is above 1 for a score that weighs unequal classes alike.
    """

    choice: dict[str, Any]
    seed: int
    folder: str
    results: dict[str, Any] | None
    main_score: str = "accuracy"
    jackknife: Mapping[str, Sequence[float]] | None = None
    seconds: float | None = None
    fold: int = 0
    class_imbalance: float = 1.0

    def value(self, metric: str) -> Any:
        """Looks up a metric. It is None if the run diverged, or does not report it."""
        return (self.results or {}).get(metric)


def validation_score(runs: Sequence[Result]) -> float:
    """Averages the validation score. It is −∞ if the setting diverged on any seed."""
    scores = [run.value(f"validation_{run.main_score}") for run in runs]
    return -math.inf if None in scores else statistics.fmean(scores)


def merit(runs: Sequence[Result]) -> tuple[float, float]:
    """Orders settings, the best last: by the validation score, and on a tie by its loss."""
    score = validation_score(runs)
    if not math.isfinite(score):
        return -math.inf, -math.inf
    if runs[0].value("lower_is_better"):
        score = -score
    losses = [(run.results or {}).get("validation_loss", 0) for run in runs]
    mean_loss = statistics.fmean(math.inf if loss is None else loss for loss in losses)
    return float(f"{score:.12g}"), -mean_loss  # Scores that differ only by rounding tie.


def finished(runs: Sequence[Result], metric: str) -> dict[int, Result]:
    """Selects the runs that report a metric, by their seeds."""
    return {run.seed: run for run in runs if run.value(metric) is not None}


def sample(runs: Sequence[Result], metric: str) -> Sample:
    """Collects a metric from the runs that report it."""
    reporting = list(finished(runs, metric).values())
    return Sample(
        values=np.array([run.value(metric) for run in reporting], float),
        left_out=_left_out(reporting, metric),
        resolution=_resolution(reporting, metric),
        folds=[run.fold for run in reporting],
    )


def _left_out(runs: Sequence[Result], metric: str) -> list[np.ndarray] | None:
    """Collects the runs' jackknives, unless one is incomplete or a fold's differ in length."""
    rows = []
    groups_in_fold: dict[int, int] = {}
    for run in runs:
        row = (run.jackknife or {}).get(metric)
        if not row or None in row:
            return None
        if groups_in_fold.setdefault(run.fold, len(row)) != len(row):
            return None
        rows.append(np.array(row))
    return rows or None


def _resolution(runs: Sequence[Result], metric: str) -> float:
    """Says how much one example can change a bounded score. For other metrics it is 0."""
    examples_in_fold = {
        run.fold: _sample_sizes(run.results or {}).get(metric, 0) / run.class_imbalance
        for run in runs
    }
    examples = sum(examples_in_fold.values())
    return 1 / examples if examples else 0.0


def _sample_sizes(results: Mapping[str, Any]) -> dict[str, int]:
    """Maps each bounded score of each split to the number of examples that it was taken on.

    A run's results hold `SPLIT_examples` beside each split's `SPLIT_SCORE`.

    >>> _sample_sizes({"test_examples": 50, "test_blurred_examples": 20})["test_blurred_f1"]
    20
    """
    splits = [key.removesuffix("_examples") for key in results if key.endswith("_examples")]
    return {
        f"{split}_{score}": results[f"{split}_examples"]
        for split in splits
        for score in _BOUNDED_SCORES
    }


def difference(runs: Sequence[Result], others: Sequence[Result], metric: str) -> Sample:
    """Subtracts a metric of `others` from that of `runs`, paired by seed and by example."""
    first = finished(runs, metric)
    second = finished(others, metric)
    shared_seeds = [seed for seed in first if seed in second]
    minuend = sample([first[seed] for seed in shared_seeds], metric)
    subtrahend = sample([second[seed] for seed in shared_seeds], metric)
    return minuend.minus(subtrahend)


def doubt(settings: Sequence[Sequence[Result]]) -> str:
    """Says what makes the choice among some settings uncertain, if anything does.

    Each setting is given as the runs of its trials.
    """
    *others, best = sorted(settings, key=merit)
    others = [runs for runs in others if math.isfinite(validation_score(runs))]
    if not others:
        return ""
    results = best[0].results or {}
    gaps = [difference(best, runs, f"validation_{best[0].main_score}") for runs in others]
    close = sum(abs(gap.mean) <= gap.sampling_margin for gap in gaps)
    tied = sum(merit(runs)[0] == merit(best)[0] for runs in others)
    doubts = []
    if 2 * close > len(others):
        doubts.append(
            f"{results['validation_examples']:,} validation examples are too few to choose, as "
            f"{close} of the {len(others)} other settings are within their noise"
        )
    if tied:
        tie_breaker = "the validation loss" if "validation_loss" in results else "their order"
        doubts.append(f"{tied + 1} settings tie, and {tie_breaker} decided")
    return "; ".join(doubts)
