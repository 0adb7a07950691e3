"""A comparison's verdicts on `data.extra_tests`. They play no part in any choice."""

import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from ed_jax.studies import verdict
from ed_jax.studies.comparison_content import ExtraTestEntry
from ed_jax.studies.statistics import Result
from ed_jax.tasks.problem import Problem

MEAN = "their mean"


def sets_by_title(problem: Problem) -> dict[str, list[str]]:
    """Lists the sets behind each verdict: each alone, and several together if none is absent."""
    names = [name for name, test in problem.extra_tests.items() if test]
    sets = {name: [name] for name in names}
    if len(names) > 1 and not problem.absent_tests:
        sets[MEAN] = names
    return sets


def judge(
    arms: Mapping[str, verdict.Arm],
    score: str,
    lower_is_better: bool,
    *,
    name: str,
    sets: Sequence[str],
    folds: int,
    control: Sequence[Result] | None = (),
    halved: bool = False,
) -> ExtraTestEntry:
    """Gives one method's mean score on some `sets`, its difference from the baseline and a verdict.

    The other arguments are as for `verdict.judge`.
    """
    rescored = {
        method: verdict.Arm(_scored_on(arms[method].runs, sets, score, folds))
        for method in ("baseline", name)
    }
    if control:
        control = _scored_on(control, sets, score, folds)
    judgement = None
    if name != "baseline":
        judgement = verdict.judge(
            rescored, score, lower_is_better, control=control, name=name, halved=halved
        )
    estimate = verdict.score_estimate(rescored[name].runs, score)
    return {**estimate, **verdict.against_baseline(judgement)}


def _scored_on(runs: Sequence[Result], sets: Sequence[str], score: str, folds: int) -> list[Result]:
    """Puts the mean over these sets in the place of the test score.

    All folds are scored on the same examples, so each seed's runs on them become one.
    """
    return [
        _merge_folds(runs[start : start + folds], sets, score, folds)
        for start in range(0, len(runs), folds)
    ]


def _merge_folds(runs: Sequence[Result], sets: Sequence[str], score: str, folds: int) -> Result:
    """Averages one seed's runs over folds and sets. If one has diverged, so has the average."""
    results = [run.results for run in runs if run.results]
    if len(results) < folds:
        return runs[0]._replace(results=None)
    metrics = [f"test_{name}_{score}" for name in sets]
    mean = statistics.fmean(scores[metric] for scores in results for metric in metrics)
    examples = sum(results[0][f"test_{name}_examples"] for name in sets)
    jackknives = [(run.jackknife or {}).get(metric, []) for run in runs for metric in metrics]
    return runs[0]._replace(
        results={f"test_{score}": mean, "test_examples": examples},
        jackknife={f"test_{score}": _mean_jackknife(jackknives)},
    )


def _mean_jackknife(jackknives: Sequence[Sequence[float]]) -> list[float]:
    """Computes the jackknife of a mean over sets, which leaves out one group of each set at once.

    A small set has fewer groups. Its deviations are padded, and scaled so as to keep its variance.
    """
    groups = max(map(len, jackknives))
    if min(map(len, jackknives)) < 2:
        return []
    total = np.zeros(groups)
    for left_out in map(np.array, jackknives):
        count = len(left_out)
        scale = ((count - 1) / count * groups / (groups - 1)) ** 0.5
        deviations = scale * (left_out - left_out.mean())
        total += left_out.mean() + np.pad(deviations, (0, groups - count))
    return (total / len(jackknives)).tolist()
