"""From the runs of a comparison to the content of its `comparison.json`."""

import collections
import math
import statistics
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ed_jax.data import sources
from ed_jax.data.targets import labels_of
from ed_jax.studies import comparison_report, extra_tests, verdict
from ed_jax.studies.contest import Contest
from ed_jax.studies.methods import METHODS, RATE
from ed_jax.studies.statistics import Result, doubt, validation_score
from ed_jax.training.scores import jackknife, summarize
from ed_jax.training.train import SupervisedRun


def findings(contest: Contest, form: str) -> dict[str, Any]:
    """A verdict can take further runs to confirm: see `Contest.control`."""
    bases, score, arms = contest.bases, contest.score, contest.arms
    scores = list(dict.fromkeys([score, *bases[0].problem.dataset.scores]))
    lower = bases[0].task.is_minimized(score)
    constants = list(filter(None, (_constant(b, scores, fold) for fold, b in enumerate(bases))))
    extra_sets = extra_tests.names_with_mean(bases[0].problem)

    def judge(name: str, control: Sequence[Result] | None = ()) -> dict[str, Any]:
        halved = name == "ed" and form == "half_batch"
        on_test = verdict.judge(arms, score, lower, constants, control, name, halved)
        on_extra_sets = {
            title: extra_tests.judge(arms, score, lower, control, name, halved, sets, len(bases))
            for title, sets in extra_sets.items()
        }
        return on_test | {"extra_tests": on_extra_sets}

    verdicts = {name: judge(name) for name in arms}
    # A verdict needs a control. The budget may not reach all, so ED and the user's own come first.
    for name in sorted(arms, key=lambda name: name != "ed" and name in METHODS):
        outcomes = [verdicts[name], *verdicts[name]["extra_tests"].values()]
        if any(outcome["verdict"] in ("helps", "hurts") for outcome in outcomes):
            halved = name == "ed" and form == "half_batch"
            verdicts[name] = judge(name, contest.control(name, halved))
    rows = [_tuning(contest, name) | verdict.row(arms[name], scores, len(bases)) for name in arms]
    costs = [_cost(contest, row["method"], row["overrides"]) for row in rows]
    for row, cost in zip(rows, costs, strict=True):
        own = {} if row is rows[0] else verdicts[row["method"]]
        row |= {key: own.get(key) for key in ("difference", "verdict", "reason")}
        row["extra_tests"] = verdicts[row["method"]]["extra_tests"]
        row["step_flops"], row["step_time"] = cost / costs[0]
    datasets = [base.problem.dataset for base in bases]
    sizes = {name: [len(own.splits[name]) for own in datasets] for name in datasets[0].splits}
    examples = {name: round(statistics.fmean(own)) for name, own in sizes.items()}
    blind = [(run.results or {})[f"test_{score}"] for run in constants]
    found = verdicts["ed"] | {
        "ed_weight": rows[1]["strength"],
        "form": form,
        "score": score,
        "lower_is_better": lower,
        "constant": statistics.fmean(blind) if blind else None,
        "folds": len(bases),
        "examples": examples | {"test": sum(sizes["test"])},
        "seeds": sorted({r.seed for runs in contest.runs.values() for r in runs if not r.fold}),
        "runs": contest.budget.spent,
        "notes": contest.notes,
        "rows": rows,
        "workdir": str(contest.folder),
    }
    return found | {"sentence": comparison_report.sentence(found)}


def _tuning(contest: Contest, name: str) -> dict[str, Any]:
    """What a method tried and chose. Of the folds' choices, the one nearest the others stands."""
    method, entries, choices = contest.methods[name], contest.entries[name], contest.choices(name)

    def distance(choice: dict[str, float]) -> float:
        return sum(abs(math.log(x / other[key])) for other in choices for key, x in choice.items())

    def described(settings: dict[str, float]) -> dict[str, Any]:
        return {"strength": settings.get(method.key), "learning_rate": settings.get(RATE)}

    def of_most_folds(each: Any) -> list[str]:
        counts = collections.Counter(item for own in each for item in own)
        return [item for item, count in counts.items() if 2 * count > len(entries)]

    central = min(choices, key=distance, default=None)
    edges = of_most_folds(entry.search.edges for entry in entries) if choices else []
    doubts = (doubt([[run] for run in entry.trials.values()]) for entry in entries)
    trials = [
        described(search.settings(point)) | {"fold": fold, "score": validation_score([run])}
        for fold, (search, own) in enumerate(entries)
        for point, run in sorted(own.items())
        if point
    ]
    return {"method": name, "title": method.title, "key": method.key} | {
        **described(central or {}),
        "overrides": None if central is None else {**method.fixed, **central},
        "choices": list(map(described, choices)),
        "at_edge": bool(edges),
        "edges": edges,
        "doubt": next(doubts) if len(entries) == 1 else "",
        "trials": trials,
    }


def _cost(contest: Contest, name: str, choice: dict[str, Any] | None) -> np.ndarray:
    """A step's arithmetic, and its median time in the logs."""
    if choice is None or not (times := contest.step_seconds(contest.runs[name])):
        return np.full(2, np.nan)
    return np.array([contest.prepare(name, choice).report.step_flops(), statistics.median(times)])


def _constant(base: SupervisedRun, scores: Sequence[str], fold: int) -> Result | None:
    """The test scores of the best prediction that ignores the input."""
    task, dataset = base.task, base.problem.dataset
    outputs = task.constant_outputs(labels_of(sources.sample(dataset.splits["train"], 10_000)))
    if outputs is None:
        return None
    targets = labels_of(dataset.splits["test"])
    tiled = np.tile(outputs.astype(np.float32), (len(targets), 1))
    metrics = jax.device_get(jax.jit(task.metrics)(tiled, targets))
    left_out = jackknife(task, metrics, scores, dataset.groups.get("test"))
    found = summarize(task, metrics, scores), left_out
    results, left_out = ({f"test_{name}": x for name, x in own.items()} for own in found)
    return Result({}, 0, "", results, scores[0], left_out, fold=fold)
