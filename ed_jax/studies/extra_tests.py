"""A comparison's verdicts on `data.extra_tests`. They play no part in any choice."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ed_jax.studies import verdict
from ed_jax.studies.statistics import Result
from ed_jax.tasks.problem import Problem

MEAN = "their mean"


def names_with_mean(problem: Problem) -> dict[str, list[str]]:
    """The sets behind each verdict: each alone, and several together if none is absent."""
    names = [name for name, test in problem.extra_tests.items() if test]
    alone = {name: [name] for name in names}
    return alone | ({MEAN: names} if len(names) > 1 and not problem.absent_tests else {})


def judge(
    arms: Mapping[str, verdict.Arm],
    score: str,
    lower_is_better: bool,
    control: Sequence[Result] | None,
    name: str,
    halved: bool,
    sets: Sequence[str],
    folds: int,
) -> dict[str, Any]:
    """One method's mean score on some sets, and its difference from the baseline with a verdict."""
    compared = {
        x: verdict.Arm(_scored_on(arms[x].runs, sets, score, folds)) for x in ("baseline", name)
    }
    if control:
        control = _scored_on(control, sets, score, folds)
    row = verdict.row(compared[name], [score], folds=1)
    entry = {"mean": row["mean"], "interval": row["interval"]}
    if name == "baseline":
        return entry | {"difference": None, "verdict": None, "reason": None}
    outcome = verdict.judge(compared, score, lower_is_better, (), control, name, halved)
    return entry | {key: outcome[key] for key in ("difference", "verdict", "reason")}


def _scored_on(runs: Sequence[Result], sets: Sequence[str], score: str, folds: int) -> list[Result]:
    """Puts the mean over these sets in the place of the test score.

    All folds are scored on the same examples, so each seed's runs on them become one.
    """
    metrics, merged = [f"test_{name}_{score}" for name in sets], []
    for start in range(0, len(runs), folds):
        same_seed = runs[start : start + folds]
        results = [run.results for run in same_seed if run.results]
        if len(results) < folds:
            merged.append(same_seed[0]._replace(results=None))
            continue
        scores = {
            f"test_{score}": statistics.fmean(row[metric] for row in results for metric in metrics),
            "test_examples": sum(results[0][f"test_{name}_examples"] for name in sets),
        }
        left_out = [
            (run.jackknife or {}).get(metric, []) for run in same_seed for metric in metrics
        ]
        jackknife = {f"test_{score}": _mean_jackknife(left_out)}
        merged.append(same_seed[0]._replace(results=scores, jackknife=jackknife))
    return merged


def _mean_jackknife(rows: Sequence[Sequence[float]]) -> list[float]:
    """The jackknife of a mean over sets, which leaves out one group of each set at once.

    A small set has fewer groups. Its deviations are padded, and scaled so as to keep its variance.
    """
    groups = max(map(len, rows))
    if min(map(len, rows)) < 2:
        return []
    total = np.zeros(groups)
    for row in map(np.array, rows):
        scale = ((len(row) - 1) / len(row) * groups / (groups - 1)) ** 0.5
        total += row.mean() + np.pad(scale * (row - row.mean()), (0, groups - len(row)))
    return (total / len(rows)).tolist()
