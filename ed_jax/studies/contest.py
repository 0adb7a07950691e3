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
from ed_jax.studies import comparison_progress, verdict
from ed_jax.studies.budget import LEAST_SEEDS, ROUNDS_FOR_FOLDS, Budget
from ed_jax.studies.methods import METHODS, RATE, STEPS, Method, first_search
from ed_jax.studies.runner import Job, Runner
from ed_jax.studies.search import Point, Search
from ed_jax.studies.statistics import Result, difference, merit
from ed_jax.training.run import SupervisedRun

_SEEDS_PER_FOLD = 1000  # Each fold has seeds of its own, so that their luck averages out.
_NEGLIGIBLE_WEIGHT = 1e-12


class Entry(NamedTuple):
    """A method on one fold, with what it has tried."""

    search: Search
    trials: dict[Point, Result]


class _Request(NamedTuple):
    """A run to make. Repeat 0 is a trial, and the repeats from 1 on have fresh seeds."""

    method: str
    settings: Mapping[str, Any]
    fold: int
    repeat: int = 0


class _ControlKey(NamedTuple):
    """Identifies a control run, which methods with the same learning rate share."""

    method: str
    rate: float | None
    position: int  # Among a method's `Contest.runs`, which fixes the seed and the fold.


class Contest:
    """Tunes each method on each fold, and repeats its choices over fresh seeds.

    Building it checks every method's settings, and writes nothing.

    Attributes:
      splits: the baseline's settings on each fold.
      bases: the baseline's run on each fold, prepared but not trained.
      score: the name of the score that decides.
      entries: for each method, one entry for each fold.
      runs: for each method, the runs of its choices: seed after seed, and within that by fold.
      notes: remarks for the report, to which it adds.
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
        self.splits = splits
        self.methods = methods
        self.folder = folder
        self.budget = budget
        self.notes = notes
        self._runner = runner
        self._say = say
        self._challengers = [name for name in methods if name != "baseline"]
        for name in self._challengers:  # Preparing a run at any strength checks its settings.
            key = methods[name].key
            self.prepare(name, {} if key == STEPS else {key: 0.1})
        self.bases = [self.prepare("baseline", {}, fold) for fold in range(len(splits))]
        self.score = self.bases[0].report.main_score
        self.entries: dict[str, list[Entry]] = {}
        self.runs: dict[str, list[Result]] = {name: [] for name in methods}
        self._controls: dict[_ControlKey, Result] = {}

    @property
    def arms(self) -> dict[str, verdict.Arm]:
        """Each method's runs so far. All but the baseline and the forms of ED are rivals."""
        rivals = [name for name in self._challengers if self.methods[name].key != "ed.weight"]
        return {name: verdict.Arm(runs, rival=name in rivals) for name, runs in self.runs.items()}

    def prepare(self, name: str, settings: Mapping[str, Any], fold: int = 0) -> SupervisedRun:
        """Prepares a method's run with these settings, without training it."""
        return self._runner.prepare(self._job(_Request(name, settings, fold)))

    def choices(self, name: str) -> list[dict[str, float]]:
        """Lists a method's best settings by fold, or none if every trial of some fold diverged."""
        searches = [entry.search for entry in self.entries[name]]
        if any(search.failed for search in searches):
            return []
        return [search.settings(search.best) for search in searches]

    def run(self, may_drop_folds: bool) -> None:
        """Makes all runs. With `may_drop_folds`, it uses only the last fold if time is short."""
        budget = self.budget
        self._say(f"Comparison folder: {self.folder}\n{self.bases[0].report.introduction}")
        self._say(comparison_progress.plan_line(self.methods, budget, self._steps))
        self.entries["baseline"] = [
            Entry(first_search(self.methods["baseline"], base), {}) for base in self.bases
        ]
        # The first trial tells how long a run takes. It is on the fold that is never dropped.
        last_fold = len(self.splits) - 1
        self._run_trials([("baseline", last_fold)])
        if may_drop_folds and budget.folds > 1:
            self._drop_folds_if_short_of_time()

        self._tune(["baseline"])
        for name in self._challengers:
            self.entries[name] = [
                Entry(self._start_search(name, fold), {}) for fold in range(budget.folds)
            ]
        self._tune(self._challengers)

        for repeat in range(1, budget.plan().seeds + 1):
            if repeat <= LEAST_SEEDS or budget.allows_a_round(self.methods):
                self._repeat(list(self.methods), repeat)
        self._add_seeds()

    def control(self, name: str, halved: bool = False) -> list[Result] | None:
        """Makes a method's runs again without it, at its own learning rate.

        A choice among trials is noisy, so a method can win by its rate alone. One that has `halved`
        the batch keeps that too, with a weight too small to matter.

        Returns:
          One control run for each of the method's runs, or None if the budget is spent.
        """
        for position, run in enumerate(self.runs["baseline"]):
            self._controls[_ControlKey("baseline", run.choice.get(RATE), position)] = run
        method = name if halved else "baseline"
        requests = {}
        for position, run in enumerate(self.runs[name]):
            seed_index, fold = divmod(position, self.budget.folds)
            key = _ControlKey(method, run.choice.get(RATE), position)
            requests[key] = _Request(method, _control_settings(run, halved), fold, 1 + seed_index)

        missing = [key for key in requests if key not in self._controls]
        if missing:
            if not self.budget.allows({method: len(missing)}):
                return None
            self._say(
                f"{len(missing)} more runs check whether {verdict.kept_by_control(halved)} alone "
                f"has the effect of {self.methods[name].title}."
            )
            runs = self._finish([requests[key] for key in missing])
            self._controls.update(zip(missing, runs, strict=True))
        return [self._controls[key] for key in requests]

    def step_seconds(self, runs: Sequence[Result]) -> list[float]:
        """Reads the time of a training step from each row of these runs' logs."""
        logs = (read_metrics(self.folder / run.folder) for run in runs if run.results)
        batch_size = self.bases[0].config.train.batch_size
        return [batch_size / row["examples_per_second"] for log in logs for row in log]

    @property
    def _steps(self) -> int:
        return self.bases[0].config.train.steps or 0

    def _drop_folds_if_short_of_time(self) -> None:
        if self.budget.allows(self.budget.until(ROUNDS_FOR_FOLDS)):
            return
        self.notes.append("The minutes allow no cross-validation, so one fold is tested.")
        self.splits = self.splits[-1:]
        self.bases = self.bases[-1:]
        self.entries["baseline"] = self.entries["baseline"][-1:]
        self.budget.folds = 1

    def _tune(self, names: Sequence[str]) -> None:
        """Makes rounds of trials. The plan is asked each time, as it follows the runs' times."""
        places = [(name, fold) for fold in range(self.budget.folds) for name in names]
        whose = " of the baseline" if "baseline" in names else ""
        count = 1
        while count <= self.budget.plan().trials:
            self._run_trials([place for place in places if self._lacks_trials(*place, count)])
            self._tell_round(f"Trial {count}{whose}")
            count += 1

    def _lacks_trials(self, name: str, fold: int, count: int) -> bool:
        entry = self.entries[name][fold]
        # Beside a user's optimizer, the baseline has nothing to tune.
        wanted = count if entry.search.axes else 1
        return len(entry.trials) < wanted

    def _start_search(self, name: str, fold: int) -> Search:
        """Sets up a method's search on one fold, from what the baseline's trials have shown."""
        method = self.methods[name]
        run = self.prepare(name, {method.key: 1.0}, fold) if method.penalty else self.bases[fold]
        baseline = self.entries["baseline"][fold]
        first_trial = next(iter(baseline.trials.values()))
        trained_weights = self.folder / first_trial.folder if first_trial.results else None
        best_rate = baseline.search.settings(baseline.search.best).get(RATE)
        search = first_search(method, run, trained_weights, best_rate)
        if baseline.search.axes:  # Its only axis is the rate.
            search.baseline = {point[0]: value for point, value in baseline.search.merits.items()}
        return search

    def _run_trials(self, places: Sequence[tuple[str, int]]) -> None:
        """Makes one more trial for each pair of a method and a fold."""
        proposals = []
        requests = []
        for name, fold in places:
            entry = self.entries[name][fold]
            point = entry.search.propose()
            proposals.append((entry, point))
            requests.append(_Request(name, entry.search.settings(point), fold))
        for (entry, point), run in zip(proposals, self._finish(requests), strict=True):
            entry.trials[point] = run
            entry.search.merits[point] = merit([run])

    def _repeat(self, names: Sequence[str], repeat: int) -> None:
        """Runs the choices of some methods with one more seed. `repeat` counts from 1."""
        requests = [
            _Request(name, choice, fold, repeat)
            for name in names
            for fold, choice in enumerate(self.choices(name))
        ]
        for request, run in zip(requests, self._finish(requests), strict=True):
            self.runs[request.method].append(run)
        self._tell_round(f"Seed {repeat}")

    def _add_seeds(self) -> None:
        """Adds seeds for the baseline, ED, the best rival and the user's methods, while needed."""
        user_names = [name for name in self.methods if name not in METHODS]
        opponents = ["baseline"]
        if rival := verdict.best_rival(self.arms):
            opponents.append(rival)
        pairs = [("ed", opponent) for opponent in opponents]
        pairs += [(name, "baseline") for name in user_names]
        names = list(dict.fromkeys(["ed", *opponents, *user_names]))
        seeds_done = len(self.runs["ed"]) // self.budget.folds
        for repeat in range(seeds_done + 1, self.budget.seeds.most + 1):
            needed = any(self._needs_seeds(name, other) for name, other in pairs)
            if not needed or not self.budget.allows_a_round(names):
                break
            self._repeat(names, repeat)

    def _needs_seeds(self, name: str, other: str) -> bool:
        gap = difference(self.runs[name], self.runs[other], f"test_{self.score}")
        return verdict.needs_seeds(gap)

    def _job(self, request: _Request) -> Job:
        method = self.methods[request.method]
        config = self.splits[request.fold]
        choice = {**method.fixed, **request.settings}
        seed = config.seed + request.repeat + _SEEDS_PER_FOLD * config.data.fold
        is_trial = request.repeat == 0
        # The baseline's first trial, at the config's rate, keeps its weights for `_start_search`.
        keeps_weights = request.method == "baseline" and all(
            rate == config.optimizer.learning_rate for rate in request.settings.values()
        )
        return Job(
            override(config, choice | {"seed": seed}),
            self.folder / ("trials" if is_trial else "runs"),
            choice,
            trial=is_trial,
            kept=keeps_weights,
            parts=method.parts,
        )

    def _finish(self, requests: Sequence[_Request]) -> list[Result]:
        """Trains or recalls some runs, and charges them to the budget."""
        jobs = [self._job(request) for request in requests]

        def tell(position: int, run: Result) -> None:
            if self.budget.folds == 1:
                method = self.methods[requests[position].method]
                self._say(comparison_progress.run_line(method, run))

        if self.budget.overdrawn and any(map(self._is_unfinished_trial, jobs)):
            self.budget.refuse()
        results = []
        for request, run in zip(requests, self._runner.finish(jobs, tell), strict=True):
            self._charge(request.method, run)
            imbalance = self._class_imbalance(request.fold)
            results.append(run._replace(fold=request.fold, class_imbalance=imbalance))
        return results

    def _is_unfinished_trial(self, job: Job) -> bool:
        return job.trial and not self._runner.recall(job)

    def _charge(self, name: str, run: Result) -> None:
        self.budget.spend(name, run.seconds or 0, whole=bool(run.results and run.seconds))
        # The first run's time includes compilation, so its fastest steps tell more of the others.
        if self.budget.spent == 1 and (times := self.step_seconds([run])):
            self.budget.expect(name, min(times) * self._steps)

    def _class_imbalance(self, fold: int) -> float:
        """In a score that weighs classes alike, an example of the rarest counts so much more."""
        labels = known_labels(self.bases[fold].problem.dataset.splits["train"])
        if labels is None or labels.ndim > 1 or self.score == "accuracy":
            return 1.0
        _, class_counts = np.unique(labels, return_counts=True)
        return float(class_counts.mean() / class_counts.min())

    def _tell_round(self, title: str) -> None:
        runs_left = self.budget.until(self.budget.plan().rounds)
        self._say(comparison_progress.round_line(title, self.budget.seconds_for(runs_left)))


def _control_settings(run: Result, halved: bool) -> dict[str, Any]:
    """Keeps a run's learning rate, and its halved batch if it has one, but not its regulariser."""
    if halved:
        return run.choice | {"ed.weight": _NEGLIGIBLE_WEIGHT}
    return {RATE: run.choice[RATE]} if RATE in run.choice else {}
