"""The runs of a comparison: rounds of trials, and then rounds of fresh seeds."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from ed_jax.config.keys import Settings
from ed_jax.config.load import override
from ed_jax.data.targets import known_labels
from ed_jax.runs.log import read_metrics
from ed_jax.runs.loop import Say
from ed_jax.studies import comparison_report, verdict
from ed_jax.studies.budget import ROUNDS_FOR_FOLDS, Budget
from ed_jax.studies.methods import METHODS, RATE, STEPS, Method, first_search
from ed_jax.studies.runner import Job, Runner
from ed_jax.studies.search import Point, Search
from ed_jax.studies.statistics import Result, difference, merit
from ed_jax.training.train import SupervisedRun

_SEEDS_A_FOLD = 1000  # Each fold has seeds of its own, so that their luck averages out.


class Entry(NamedTuple):
    """A method on one fold, with what it has tried."""

    search: Search
    trials: dict[Point, Result]


class Contest:
    """Building it checks every method's settings, and writes nothing.

    Attributes:
      splits: the baseline's settings on each fold.
      entries: for each method, one for each fold.
      runs: for each method, those of its choices: seed after seed, and within that by fold.
    """

    def __init__(
        self,
        splits: list[Settings],
        methods: Mapping[str, Method],
        runner: Runner,
        folder: epath.Path,
        budget: Budget,
        say: Say,
        notes: list[str],
    ) -> None:
        self.splits, self.methods, self.folder, self.budget = splits, methods, folder, budget
        self._runner, self.say, self.notes = runner, say, notes
        for name, method in list(methods.items())[1:]:
            self.prepare(name, {} if method.key == STEPS else {method.key: 0.1})
        self.bases = [self.prepare("baseline", {}, fold) for fold in range(len(splits))]
        self.score = self.bases[0].report.main_score
        self.entries: dict[str, list[Entry]] = {}
        self.runs: dict[str, list[Result]] = {name: [] for name in methods}
        self._controls: dict[tuple[str, float | None, int], Result] = {}

    @property
    def arms(self) -> dict[str, verdict.Arm]:
        rivals = [name for name, method in self.methods.items() if method.key != "ed.weight"][1:]
        return {name: verdict.Arm(runs, name in rivals) for name, runs in self.runs.items()}

    def prepare(self, name: str, settings: Mapping[str, Any], fold: int = 0) -> SupervisedRun:
        return self._runner.prepare(self._job(name, settings, fold, 0))

    def choices(self, name: str) -> list[dict[str, float]]:
        """A method's best settings on each fold. Empty if every trial of some fold diverged."""
        searches = [entry.search for entry in self.entries[name]]
        return [] if any(s.failed for s in searches) else [s.settings(s.best) for s in searches]

    def run(self, may_unfold: bool) -> None:
        """`may_unfold` lets it keep only the last fold, if the minutes allow no more."""
        budget, intro = self.budget, self.bases[0].report.introduction
        self.say(f"Comparison folder: {self.folder}\n{intro}")
        self.say(
            comparison_report.plan(self.methods, budget, self.bases[0].config.train.steps or 0)
        )
        self.entries["baseline"] = [
            Entry(first_search(self.methods["baseline"], b), {}) for b in self.bases
        ]
        self._try([("baseline", len(self.splits) - 1)])
        if may_unfold and budget.folds > 1 and not budget.allows(budget.until(ROUNDS_FOR_FOLDS)):
            self.notes.append("The minutes allow no cross-validation, so one fold is tested.")
            del self.splits[:-1], self.bases[:-1], self.entries["baseline"][:-1]
            budget.folds = 1
        self._tune(["baseline"])
        for name in (others := list(self.methods)[1:]):
            self.entries[name] = [Entry(self._search(name, i), {}) for i in range(budget.folds)]
        self._tune(others)
        for repeat in range(budget.plan()[1]):
            if repeat < 2 or budget.allows_a_round(self.methods):
                self._repeat(list(self.methods), repeat)
        self._add_seeds()

    def control(self, name: str, halved: bool = False) -> list[Result] | None:
        """A method's runs again without it, at its own learning rate. None if the budget is spent.

        A choice among trials is noisy, so a method can win by its rate alone. One that has `halved`
        the batch keeps that too, with a weight too small to matter.
        """
        arm, work = name if halved else "baseline", {}
        for i, run in enumerate(self.runs[name]):
            rate = {key: x for key, x in run.choice.items() if key == RATE}
            idle = run.choice | {"ed.weight": 1e-12} if halved else rate
            repeat, fold = divmod(i, self.budget.folds)
            work[arm, rate.get(RATE), i] = arm, idle, fold, 1 + repeat
        for i, run in enumerate(self.runs["baseline"]):
            self._controls["baseline", run.choice.get(RATE), i] = run
        new = {key: own for key, own in work.items() if key not in self._controls}
        title = self.methods[name].title
        check = f"whether {verdict.ALONE[halved]} alone has the effect of"
        if new and not self.budget.allows({arm: len(new)}):
            return None
        if new:
            self.say(f"{len(new)} more runs check {check} {title}.")
            self._controls |= zip(new, self._finish(list(new.values())), strict=True)
        return [self._controls[key] for key in work]

    def step_seconds(self, runs: Sequence[Result]) -> list[float]:
        """From each row of their logs."""
        logs = (read_metrics(self.folder / run.folder) for run in runs if run.results)
        size = self.bases[0].config.train.batch_size
        return [size / row["examples_per_second"] for log in logs for row in log]

    def _tune(self, names: Sequence[str]) -> None:
        places = [(name, fold) for fold in range(self.budget.folds) for name in names]
        count = 0
        while (count := count + 1) <= self.budget.plan()[0]:
            entries = ((place, self.entries[place[0]][place[1]]) for place in places)
            # Beside a user's optimizer, the baseline has nothing to tune.
            self._try([p for p, x in entries if len(x.trials) < (count if x.search.axes else 1)])
            self._tell_round(f"Trial {count}{' of the baseline' * ('baseline' in names)}")

    def _search(self, name: str, fold: int) -> Search:
        method, (baseline, trials) = self.methods[name], self.entries["baseline"][fold]
        run = self.prepare(name, {method.key: 1.0}, fold) if method.logged else self.bases[fold]
        first = next(iter(trials.values()))
        weights = self.folder / first.folder if first.results else None
        search = first_search(method, run, weights, baseline.settings(baseline.best).get(RATE))
        search.baseline = {point[0]: x for point, x in baseline.merits.items() if point}
        return search

    def _try(self, places: Sequence[tuple[str, int]]) -> None:
        """One more trial for each method and fold."""
        entries = [self.entries[name][fold] for name, fold in places]
        points = [entry.search.propose() for entry in entries]
        settings = [entry.search.settings(x) for entry, x in zip(entries, points, strict=True)]
        work = [(name, x, fold, 0) for (name, fold), x in zip(places, settings, strict=True)]
        for entry, point, run in zip(entries, points, self._finish(work), strict=True):
            entry.trials[point], entry.search.merits[point] = run, merit([run])

    def _repeat(self, names: Sequence[str], repeat: int) -> None:
        """One more seed for each of some methods."""
        work = [
            (name, x, fold, 1 + repeat)
            for name in names
            for fold, x in enumerate(self.choices(name))
        ]
        for (name, *_), run in zip(work, self._finish(work), strict=True):
            self.runs[name].append(run)
        self._tell_round(f"Seed {1 + repeat}")

    def _add_seeds(self) -> None:
        """For the baseline, ED, the best rival and the user's own, while an interval needs them."""
        own = [name for name, method in self.methods.items() if name not in METHODS]
        others = list(filter(None, ["baseline", verdict.best_rival(self.arms)]))
        pairs = [("ed", other) for other in others] + [(name, "baseline") for name in own]
        names, metric = list(dict.fromkeys(["ed", *others, *own])), f"test_{self.score}"
        for repeat in range(len(self.runs["ed"]) // self.budget.folds, self.budget.seeds[1]):
            gaps = (difference(self.runs[a], self.runs[b], metric) for a, b in pairs)
            if not (any(map(verdict.needs_seeds, gaps)) and self.budget.allows_a_round(names)):
                break
            self._repeat(names, repeat)

    def _job(self, name: str, settings: Mapping[str, Any], fold: int, repeat: int) -> Job:
        """Repeat 0 is a trial. The baseline's first keeps its weights, which `_search` reads."""
        method, config = self.methods[name], self.splits[fold]
        choice = {**method.fixed, **settings}
        seed = config.seed + repeat + _SEEDS_A_FOLD * config.data.fold
        kept = name == "baseline" and {*settings.values()} <= {config.optimizer.learning_rate}
        parent = self.folder / ("runs" if repeat else "trials")
        config = override(config, choice | {"seed": seed})
        return Job(config, parent, choice, not repeat, kept, parts=method.parts)

    def _finish(self, work: Sequence[tuple[str, Mapping[str, Any], int, int]]) -> list[Result]:
        jobs = [self._job(*own) for own in work]

        def tell(i: int, run: Result) -> None:
            if self.budget.folds == 1:
                self.say(comparison_report.progress_line(self.methods[work[i][0]], run))

        if self.budget.overdrawn and any(
            job.trial and not self._runner.recall(job) for job in jobs
        ):
            self.budget.refuse()
        results = []
        for (name, _, fold, _), run in zip(work, self._runner.finish(jobs, tell), strict=True):
            self.budget.spend(name, run.seconds or 0, bool(run.results and run.seconds))
            if self.budget.spent == 1 and (times := self.step_seconds([run])):
                self.budget.expect(name, min(times) * (self.bases[0].config.train.steps or 0))
            results.append(run._replace(fold=fold, grain=self._grain(fold)))
        return results

    def _grain(self, fold: int) -> float:
        """In a score that weighs classes alike, an example of the rarest counts for more."""
        labels = known_labels(self.bases[fold].problem.dataset.splits["train"])
        if labels is None or labels.ndim > 1 or self.score == "accuracy":
            return 1.0
        counts = np.unique(labels, return_counts=True)[1]
        return float(counts.mean() / counts.min())

    def _tell_round(self, title: str) -> None:
        left = self.budget.seconds_for(self.budget.until(sum(self.budget.plan())))
        self.say(comparison_report.round_line(title, left))
