"""Judges whether a method of a comparison helps, from its runs and the baseline's."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ed_jax.studies import statistics
from ed_jax.studies.comparison_content import (
    AgainstBaseline,
    BestRival,
    Estimate,
    Judgement,
    MethodScores,
)
from ed_jax.studies.statistics import Result, Sample

_SCORES_FROM_0_TO_1 = ("accuracy", "f1", "average_precision")
_CLEARLY = 1.5  # In margins. It is about three standard errors.
# Both are indexed by the `_direction` of a difference.
_VERDICTS = {1: "helps", 0: "unclear", -1: "hurts"}
_STANDINGS = {1: "better", 0: "level", -1: "worse"}


class Arm(NamedTuple):
    """The runs of one method's choices, seed after seed. A form of ED is no `rival`."""

    runs: Sequence[Result]
    rival: bool = False

    @property
    def diverged(self) -> int:
        """The number of runs that diverged."""
        return sum(run.results is None for run in self.runs)


def needs_seeds(gap: Sample) -> bool:
    """Says whether more seeds would narrow a difference's interval much.

    Seeds help if they cause over half of the variance. The difference itself is not looked at, so
    adding seeds cannot favour one verdict. Nor are seeds added until the folds happen to agree,
    which would make false verdicts more frequent.
    """
    return gap.margin**2 > 2 * gap.margin_without_seeds**2


def limited_by(gap: Sample) -> str:
    """Names what makes most of an interval's width: `seeds`, `folds` or `data`."""
    if needs_seeds(gap):
        return "seeds"
    return "folds" if gap.margin**2 > 2 * gap.least_margin**2 else "data"


def kept_by_control(halved: bool) -> str:
    """Names the side effect of a method that its control runs keep."""
    return "halving the batch" if halved else "the learning rate"


def best_rival(arms: Mapping[str, Arm]) -> str:
    """Names the rival with the best validation score on the seeds that all rivals have.

    The name is empty if there is no rival with a finished run.
    """
    rivals = {
        name: arm.runs
        for name, arm in arms.items()
        if arm.rival and any(run.results for run in arm.runs)
    }
    shared_count = min(map(len, rivals.values()), default=0)
    merits = {}
    for name, runs in rivals.items():
        if finished := [run for run in runs[:shared_count] if run.results]:
            merits[name] = statistics.merit(finished)
    return max(merits, key=lambda name: merits[name], default="")


def judge(
    arms: Mapping[str, Arm],
    score: str,
    lower_is_better: bool,
    constants: Sequence[Result] = (),
    control: Sequence[Result] | None = (),
    name: str = "ed",
    halved: bool = False,
) -> Judgement:
    """Gives the verdict on one method, and says how it stands to the `best_rival`.

    Args:
      arms: the runs of every method, with the baseline's.
      score: the name of the score that decides.
      lower_is_better: the direction of that score.
      constants: each fold's scores of a prediction that ignores the input.
      control: runs without the method, but with its learning rate and, if it has `halved` that,
        its batch. It is None if the budget left no runs for it, and then there is no verdict.
      name: the method to judge.
      halved: whether the method halves the batch.
    """
    arm = arms[name]
    metric = f"test_{score}"
    gain = statistics.difference(arm.runs, arms["baseline"].runs, metric)
    direction = _direction(gain, lower_is_better)
    reason = _doubt_from_divergence(arm, arms["baseline"], metric, direction)
    if not reason and direction != 0:
        reason = _doubt_from_control(arm, control, metric, lower_is_better, direction, halved)
    if not reason and direction > 0:
        reason = _doubt_from_constants(arm, constants, metric, lower_is_better)
    return Judgement(
        verdict="unclear" if reason else _VERDICTS[direction],
        reason=reason,
        difference=estimate(gain),
        limited_by=limited_by(gain),
        least_margin=gain.least_margin,
        best_rival=_against_best_rival(arm, arms, metric, lower_is_better),
    )


def _direction(gap: Sample, lower_is_better: bool, margins: float = 1) -> int:
    """Returns 1 for a gain of more than so many margins, −1 for such a loss, and otherwise 0."""
    gain = -gap.mean if lower_is_better else gap.mean
    if abs(gain) > margins * gap.margin:
        return 1 if gain > 0 else -1
    return 0


def _doubt_from_divergence(arm: Arm, baseline: Arm, metric: str, direction: int) -> str:
    if not statistics.finished(arm.runs, metric):
        return "every run with it diverged"
    if baseline.diverged == len(baseline.runs):
        return "every run without it diverged"
    if direction > 0 and arm.diverged:
        return "some runs with it diverged, and only the rest count"
    if direction < 0 and baseline.diverged:
        return "some runs without it diverged, and only the rest count"
    return ""


def _doubt_from_control(
    arm: Arm,
    control: Sequence[Result] | None,
    metric: str,
    lower_is_better: bool,
    direction: int,
    halved: bool,
) -> str:
    """A method must differ from its control in the same `direction` as from the baseline."""
    side_effect = kept_by_control(halved)
    if control is None:
        return f"the budget left no runs to tell the change from that of {side_effect} alone"
    # If the method's rate diverges without it, making that rate usable is the method's doing.
    makes_rate_usable = direction > 0 and not statistics.finished(control, metric)
    if not control or makes_rate_usable:
        return ""
    gap = statistics.difference(arm.runs, control, metric)
    if _direction(gap, lower_is_better) != direction:
        return f"the change cannot be told from that of {side_effect} alone"
    return ""


def _doubt_from_constants(
    arm: Arm, constants: Sequence[Result], metric: str, lower_is_better: bool
) -> str:
    """On labels that are noise, any regulariser gains by giving up, and that is no help."""
    if not constants:
        return ""
    paired_constants = [constants[run.fold]._replace(seed=run.seed) for run in arm.runs]
    gap = statistics.difference(arm.runs, paired_constants, metric)
    if _direction(gap, lower_is_better, _CLEARLY) <= 0:
        return "it is not clearly better than a prediction that ignores the input"
    return ""


def _against_best_rival(
    arm: Arm, arms: Mapping[str, Arm], metric: str, lower_is_better: bool
) -> BestRival | None:
    rival = best_rival(arms)
    if not rival:
        return None
    gap = statistics.difference(arm.runs, arms[rival].runs, metric)
    standing = _STANDINGS[_direction(gap, lower_is_better)]
    return {"method": rival, "ed_is": standing, **estimate(gap)}


def against_baseline(judgement: Judgement | None) -> AgainstBaseline:
    """Keeps what a table shows of a judgement. The baseline itself has no judgement."""
    if judgement is None:
        return AgainstBaseline(difference=None, verdict=None, reason=None)
    return AgainstBaseline(
        difference=judgement["difference"], verdict=judgement["verdict"], reason=judgement["reason"]
    )


def estimate(sample: Sample, least: float = -math.inf, most: float = math.inf) -> Estimate:
    """Returns a sample's mean and its interval, which is cut off at `least` and `most`."""
    mean = sample.mean
    margin = sample.margin
    if not math.isfinite(margin):
        return Estimate(mean=mean, interval=None)
    return Estimate(mean=mean, interval=[max(mean - margin, least), min(mean + margin, most)])


def score_estimate(runs: Sequence[Result], score: str) -> Estimate:
    """Estimates a test score, with an interval that stays within the score's possible values."""
    sample = statistics.sample(runs, f"test_{score}")
    if score.endswith(_SCORES_FROM_0_TO_1):
        return estimate(sample, least=0.0, most=1.0)
    return estimate(sample)


def _mean_score(arm: Arm, name: str) -> float:
    """Averages a score over an arm's runs. It is NaN if a stored run did not record that score."""
    if any(run.results and name not in run.results for run in arm.runs):
        return math.nan
    return statistics.sample(arm.runs, name).mean


def method_scores(arm: Arm, scores: Sequence[str], folds: int) -> MethodScores:
    """Summarises an arm's test scores, of which the first is the main one."""
    main_score = scores[0]
    by_run = np.array([run.value(f"test_{main_score}") for run in arm.runs], float)
    by_seed = by_run.reshape(-1, folds).mean(axis=1)
    has_spread = np.isfinite(by_seed).sum() > 1
    return {
        **score_estimate(arm.runs, main_score),
        "std": float(np.nanstd(by_seed, ddof=1)) if has_spread else None,
        "values": by_seed.tolist(),
        "scores": {score: _mean_score(arm, f"test_{score}") for score in scores},
        "diverged": arm.diverged,
        "folders": [run.folder for run in arm.runs],
    }
