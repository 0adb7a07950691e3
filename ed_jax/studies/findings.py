"""Turns the runs of a comparison into the content of its `comparison.json`."""

import collections
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ed_jax.data import sources
from ed_jax.data.targets import labels_of
from ed_jax.studies import comparison_report, extra_tests, verdict
from ed_jax.studies.comparison_content import (
    Comparison,
    ExtraTestEntry,
    Judgement,
    Row,
    Setting,
    Trial,
    Tuning,
)
from ed_jax.studies.contest import Contest, Entry
from ed_jax.studies.methods import METHODS, RATE, Method
from ed_jax.studies.statistics import Result, doubt, validation_score
from ed_jax.training.run import SupervisedRun
from ed_jax.training.scores import jackknife, summarize


class _Verdicts(NamedTuple):
    """One method's verdicts on the test set and on each of `data.extra_tests`."""

    on_test: Judgement
    on_extra_tests: dict[str, ExtraTestEntry]

    @property
    def any_is_clear(self) -> bool:
        on_extra_tests = [entry["verdict"] for entry in self.on_extra_tests.values()]
        return not {"helps", "hurts"}.isdisjoint([self.on_test["verdict"], *on_extra_tests])


def findings(contest: Contest, form: str, command: str) -> Comparison:
    """Judges a finished contest. Confirming a verdict can take more runs: see `Contest.control`.

    `form` is ED's, and `command` is the line that trains with the baseline's config, if any.
    """
    first_fold = contest.bases[0]
    scores = list(dict.fromkeys([contest.score, *first_fold.problem.dataset.scores]))
    lower_is_better = first_fold.task.is_minimized(contest.score)
    by_fold = [_constant_prediction(base, scores, fold) for fold, base in enumerate(contest.bases)]
    constants = [result for result in by_fold if result is not None]
    constant_scores = [result.value(f"test_{contest.score}") for result in constants]
    verdicts = _judge_all(contest, form, lower_is_better, constants)
    rows = _rows(contest, scores, verdicts)
    seeds = {run.seed for runs in contest.runs.values() for run in runs if run.fold == 0}
    comparison: Comparison = {
        **verdicts["ed"].on_test,
        "extra_tests": verdicts["ed"].on_extra_tests,
        "ed_weight": rows[1]["strength"],
        "form": form,
        "score": contest.score,
        "lower_is_better": lower_is_better,
        "constant": statistics.fmean(constant_scores) if constant_scores else None,
        "folds": len(contest.bases),
        "examples": _split_sizes(contest.bases),
        "seeds": sorted(seeds),
        "runs": contest.budget.spent,
        "notes": contest.notes,
        "rows": rows,
        "workdir": str(contest.folder),
        "sentence": "",
        "train": comparison_report.training_line(rows[1]["overrides"], command),
    }
    comparison["sentence"] = comparison_report.sentence(comparison)
    return comparison


def _judge_all(
    contest: Contest, form: str, lower_is_better: bool, constants: Sequence[Result]
) -> dict[str, _Verdicts]:
    """Judges every method, and judges it again beside its control if a verdict is clear."""
    arms = contest.arms
    extra_sets = extra_tests.sets_by_title(contest.bases[0].problem)

    def judge(name: str, control: Sequence[Result] | None, halved: bool) -> _Verdicts:
        on_test = verdict.judge(
            arms, contest.score, lower_is_better, constants, control, name, halved
        )
        on_extra_tests = {
            title: extra_tests.judge(
                arms,
                contest.score,
                lower_is_better,
                name=name,
                sets=sets,
                folds=len(contest.bases),
                control=control,
                halved=halved,
            )
            for title, sets in extra_sets.items()
        }
        return _Verdicts(on_test, on_extra_tests)

    # The budget may not reach every control, so ED and the user's methods come first.
    first = [name for name in arms if name == "ed" or name not in METHODS]
    rest = [name for name in arms if name not in first]
    verdicts = {}
    for name in first + rest:
        halved = name == "ed" and form == "half_batch"
        verdicts[name] = judge(name, (), halved)
        if verdicts[name].any_is_clear:
            verdicts[name] = judge(name, contest.control(name, halved), halved)
    return verdicts


def _rows(contest: Contest, scores: Sequence[str], verdicts: Mapping[str, _Verdicts]) -> list[Row]:
    tunings = {name: _tuning(contest, name) for name in contest.methods}
    costs = {name: _step_cost(contest, name, tunings[name]["overrides"]) for name in tunings}
    rows = []
    for name, arm in contest.arms.items():
        judgement = None if name == "baseline" else verdicts[name].on_test
        step_flops, step_time = costs[name] / costs["baseline"]
        row: Row = {
            **tunings[name],
            **verdict.method_scores(arm, scores, len(contest.bases)),
            **verdict.against_baseline(judgement),
            "extra_tests": verdicts[name].on_extra_tests,
            "step_flops": step_flops,
            "step_time": step_time,
        }
        rows.append(row)
    return rows


def _tuning(contest: Contest, name: str) -> Tuning:
    """Describes what a method tried and chose."""
    method = contest.methods[name]
    entries = contest.entries[name]
    choices = contest.choices(name)
    central = _most_central(choices)
    edges = _edges_of_most_folds(entries) if choices else []
    doubts = ""
    if len(entries) == 1:
        doubts = doubt([[run] for run in entries[0].trials.values()])
    return {
        "method": name,
        "title": method.title,
        "key": method.key,
        **_setting(method, central or {}),
        "overrides": None if central is None else {**method.fixed, **central},
        "choices": [_setting(method, choice) for choice in choices],
        "at_edge": bool(edges),
        "edges": edges,
        "doubt": doubts,
        "trials": _trials(method, entries),
    }


def _setting(method: Method, keys: Mapping[str, float]) -> Setting:
    return Setting(strength=keys.get(method.key), learning_rate=keys.get(RATE))


def _most_central(choices: Sequence[dict[str, float]]) -> dict[str, float] | None:
    """Picks the fold's choice that is nearest the others, on a logarithmic scale."""

    def distance(choice: dict[str, float]) -> float:
        return sum(abs(math.log(choice[key] / other[key])) for other in choices for key in choice)

    return min(choices, key=distance, default=None)


def _edges_of_most_folds(entries: Sequence[Entry]) -> list[str]:
    counts = collections.Counter(key for entry in entries for key in entry.search.edges)
    return [key for key, count in counts.items() if 2 * count > len(entries)]


def _trials(method: Method, entries: Sequence[Entry]) -> list[Trial]:
    trials: list[Trial] = []
    for fold, entry in enumerate(entries):
        if not entry.search.axes:  # Beside a user's optimizer, the baseline has nothing to tune.
            continue
        for point, run in sorted(entry.trials.items()):
            setting = _setting(method, entry.search.settings(point))
            trials.append({**setting, "fold": fold, "score": validation_score([run])})
    return trials


def _step_cost(contest: Contest, name: str, overrides: dict[str, Any] | None) -> np.ndarray:
    """Returns a step's FLOPs and its median time in the logs. Both are NaN if no run finished."""
    times = contest.step_seconds(contest.runs[name])
    if overrides is None or not times:
        return np.full(2, np.nan)
    flops = contest.prepare(name, overrides).report.step_flops()
    return np.array([flops, statistics.median(times)])


def _split_sizes(bases: Sequence[SupervisedRun]) -> dict[str, int]:
    """Counts the test examples of all folds together, and the others of an average fold."""
    folds = [base.problem.dataset.splits for base in bases]
    sizes = {}
    for name in folds[0]:
        by_fold = [len(splits[name]) for splits in folds]
        sizes[name] = sum(by_fold) if name == "test" else round(statistics.fmean(by_fold))
    return sizes


def _constant_prediction(base: SupervisedRun, scores: Sequence[str], fold: int) -> Result | None:
    """Scores the best prediction that ignores the input on the test set, if the task has one."""
    task = base.task
    dataset = base.problem.dataset
    output = task.constant_outputs(labels_of(sources.sample(dataset.splits["train"], 10_000)))
    if output is None:
        return None
    targets = labels_of(dataset.splits["test"])
    outputs = np.tile(output.astype(np.float32), (len(targets), 1))
    metrics = jax.device_get(jax.jit(task.metrics_at)(outputs, targets, temperature=1.0))
    left_out = jackknife(task, metrics, scores, dataset.groups.get("test"))
    summary = summarize(task, metrics, scores)
    return Result(
        choice={},
        seed=0,
        folder="",
        results={f"test_{name}": value for name, value in summary.items()},
        main_score=scores[0],
        jackknife={f"test_{name}": values for name, values in left_out.items()},
        fold=fold,
    )
