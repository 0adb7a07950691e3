"""Does ED help on this problem? Tunes it and its rivals, and repeats them over fresh seeds."""

import functools
import json
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ed_jax import plots, storage
from ed_jax.config import Config, load_config, override
from ed_jax.config.keys import Settings
from ed_jax.config.load import schema_of
from ed_jax.core.errors import InputError, check_choice
from ed_jax.data import sources
from ed_jax.data.targets import labels_of
from ed_jax.runs.log import read_metrics
from ed_jax.runs.migrate import adopt_reports
from ed_jax.studies import comparison_report, verdict
from ed_jax.studies.methods import FORMS, RIVALS, choose_methods, ed_search, first_search
from ed_jax.studies.runner import Runner
from ed_jax.studies.search import FIRST_TRIALS, Budget, Search, search_together
from ed_jax.studies.statistics import Result, difference, doubt, merit, validation_score
from ed_jax.training.own import Parts
from ed_jax.training.scores import jackknife, summarize
from ed_jax.training.train import SupervisedRun

# A comparison needs each run's last scores only.
_LEAN = {"eval.every": 0, "eval.interpolation_steps": 0, "eval.train_examples": 1000}
_LEAN |= {"measure.num_paths": 0, "log.tensorboard": False, "checkpoint.keep": 1}


def compare(
    model: Any = None,
    data: Any = None,
    workdir: storage.PathLike | None = None,
    *,
    config: Config | str | None = None,
    task: Any = None,
    optimizer: Any = None,
    penalties: Any = None,
    groups: Any = None,
    rivals: Sequence[str] = ("weight_decay", "mixup"),
    form: str = "full",
    trials: int = 6,
    seeds: int = 5,
    runs: int | None = None,
    minutes: float | None = None,
    progress: bool = True,
    command: str = "",
) -> dict[str, Any]:
    """Finds out whether ED helps on a problem, or resumes doing so. See docs/compare.md.

    `model`, `data`, `groups`, `task`, `optimizer` and `penalties` are as for
    `training.train_and_evaluate`.

    Args:
      workdir: the comparison's folder; by default one under `runs/`.
      config: the recipe, or its name; by default `tabular`: 1,000 steps of AdamW.
      rivals: of `weight_decay`, `mixup`, `regmixup`, `cutmix`, `sam`, `asam`, `jacobian`,
        `label_smoothing` and `full_ed`.
      form: of ED: `full`, as the config has it, or `half_batch`, which has a plain step's FLOPs.
      trials: the most strengths that a method may try.
      seeds: how often each method's choice is repeated.
      runs: a budget, which lowers `trials` and `seeds` to fit.
      minutes: another, for the time that the runs take.
      progress: whether to print the plan, each run, and the report.
      command: the line that trains with `config`, to which the report adds the chosen keys.

    Returns:
      The content of `comparison.json`.
    """
    if config is None and type(model) is Config:
        model, config = None, model
    if config is None:  # A user's own model gets the inputs as they are.
        config = override(load_config("tabular"), {"data.standardize": model is None})
    config = load_config(config) if isinstance(config, str) else config
    if "variants" in config or schema_of(config) is not Settings:
        raise InputError("compare takes the config of one supervised run; for others, use sweep.")
    say = functools.partial(print, flush=True) if progress else lambda line: None
    parts = Parts(model, data, optimizer, penalties, task, groups)
    rivals = [rivals] if isinstance(rivals, str) else rivals
    comparison = _Comparison(config, parts, rivals, form, workdir, say)
    costs = {name: method.cost for name, method in comparison.methods.items()}
    adopt_reports(comparison.workdir, "comparison")
    found = comparison.run(Budget(costs, trials, seeds, runs, minutes))
    found["train"] = comparison_report.training_line(found, command)
    found, folder = json.loads(storage.to_json(found)), comparison.workdir
    text, figure = comparison_report.markdown(found), plots.to_png(comparison_report.figure(found))
    files = {"comparison.png": figure, "comparison.md": text, "comparison.json": found}
    storage.write_own(folder, files)
    say(f"\n{text}\nWritten to {folder / 'comparison'}.md, .json and .png")
    return found


class _Comparison:
    """Building it checks every method's settings, and writes nothing."""

    def __init__(
        self,
        config: Config,
        parts: Parts,
        rivals: Sequence[str],
        form: str,
        workdir: Any,
        say: Callable[[str], None],
    ) -> None:
        for name in rivals:
            check_choice("A rival", name, RIVALS)
        check_choice("form", form, FORMS)
        self._config = override(config, {**_LEAN, "measure.predictors": "off", "ed.weight": 0})
        self._parts, self._runner, self._say = parts, Runner(parts), say
        self.base = base = self._build({})
        if "validation" not in base.problem.dataset.splits:
            raise InputError("compare chooses on validation data; set data.validation_fraction.")
        self.methods, self.form, self.notes = choose_methods(base, rivals, form)
        for method in list(self.methods.values())[1:]:
            self._build({method.key: 0.1, **method.fixed})
        default = f"runs/compare-{config.name}-{base.record.hash}"
        self.workdir = storage.as_path(workdir or default)
        if self.workdir.exists() and not self.workdir.is_dir():
            raise InputError(f"--workdir {self.workdir} is a file; name a folder.")
        self._searches: dict[str, Search] = {}
        self._trials: dict[str, dict[float, Result]] = {name: {} for name in self.methods}
        self._shared: dict[str, Any] = {}

    def run(self, budget: Budget) -> dict[str, Any]:
        self._budget, count = budget, len(self.methods)
        trials, seeds = budget.plan()
        least, most = (count * (n + seeds) for n in (min(FIRST_TRIALS, trials), trials))
        steps = self.base.config.train.steps
        titles = ", ".join(method.title for method in self.methods.values())
        control = f" To confirm a verdict takes {seeds} runs more." * (self.form == "half_batch")
        self._say(
            f"Comparison folder: {self.workdir}\n{self.base.report.introduction}\n"
            f"It takes {f'{least} to ' * (least < most)}{most} runs of {steps:,} steps. "
            f"Each of {titles} has {f'up to {trials} trials' if trials > 1 else 'one trial'}, "
            f"and then {seeds} fresh seeds.{control}"
        )
        self._tune()
        choices = {name: self._choice(name) for name in self.methods}
        runs: dict[str, list[Result]] = {name: [] for name in self.methods}
        seeds = budget.plan()[1]
        for repeat in range(seeds):
            if repeat > 1 and not budget.allows({name: budget.count(name) + 1 for name in runs}):
                break
            for name, choice in choices.items():
                if choice is not None:
                    left = seeds - repeat
                    runs[name].append(self._run(name, choice, self._config.seed + 1 + repeat, left))
        return self._summary(choices, runs)

    def _control(self, choice: dict[str, Any], runs: Sequence[Result]) -> list[Result]:
        """ED's runs again with a weight too small to matter, which needs no new compilation."""
        if not self._budget.spares("ed", len(runs)):
            self.notes.append(
                "The budget left no runs to check whether halving the batch alone has this effect."
            )
            return []
        self._say(f"{len(runs)} more runs check whether halving the batch alone has this effect.")
        choice = choice | {"ed.weight": 1e-12}
        return [self._run("ed", choice, run.seed, len(runs) - i) for i, run in enumerate(runs)]

    def _tune(self) -> None:
        """The baseline goes first, and the others take over its learning rate."""

        def trial(name: str, value: float) -> tuple[float, float]:
            choice = self._overrides(name, value)
            self._trials[name][value] = run = self._run(name, choice, self._config.seed)
            return merit([run])

        def limit() -> int:
            return self._budget.plan()[0]

        if self._parts.optimizer is None:
            self._searches["baseline"] = first_search("baseline", self.base.config)
            search_together(self._searches, trial, limit)
            self._shared = self._choice("baseline") or {}
        else:  # Its ED still tells where λ starts.
            self._trials["baseline"][0] = self._run("baseline", {}, self._config.seed)
        trials, rate = self._trials["baseline"], self._shared.get(self.methods["baseline"].key, 0)
        best = trials.get(rate, next(iter(trials.values())))
        trained = self.workdir / best.folder if best.results else None
        for name in list(self.methods)[1:]:
            self._searches[name] = (
                ed_search(self._build(self._overrides(name, 1.0)), trained)
                if self.methods[name].key == "ed.weight"
                else first_search(name, self._build(self._shared).config)
            )
        search_together(self._searches, trial, limit)
        # Its further trials may have refined the rate. In the end only the methods may differ.
        self._shared = self._choice("baseline") or {}

    def _overrides(self, name: str, value: float) -> dict[str, Any]:
        return self._shared | {self.methods[name].key: value, **self.methods[name].fixed}

    def _choice(self, name: str) -> dict[str, Any] | None:
        """None if every trial diverged."""
        if (search := self._searches.get(name)) is None:
            return {}
        if search.failed:
            return None
        best = search.value(search.best)
        if name == "baseline":  # One seed's luck must not leave it worse than the user's recipe.
            other, own = (self._trials[name][value] for value in (best, search.start))
            gain = difference([other], [own], f"validation_{self.base.report.main_score}")
            best = search.start if abs(gain.mean) <= gain.sampling_margin / 2 else best
        return self._overrides(name, best)

    def _build(self, values: dict[str, Any], trial: bool = False) -> SupervisedRun:
        return self._runner.prepare(override(self._config, values), trial)

    def _run(self, name: str, choice: dict[str, Any], seed: int, seeds_left: int = 0) -> Result:
        """Trains or recalls a run. Without `seeds_left` it is a trial."""
        run = self._build(choice | {"seed": seed}, trial=not seeds_left)
        place = run, self.workdir / ("runs" if seeds_left else "trials"), choice
        if (known := self._runner.recall(*place)) is None and not seeds_left:
            self._budget.check()
        result = known or self._runner.train(*place)
        self._budget.spend(name, result.seconds or 0, bool(result.results and result.seconds))
        if not known:
            self._say(
                comparison_report.progress_line(name, result, self._seconds_left(name, seeds_left))
            )
        return result

    def _seconds_left(self, name: str, seeds_left: int) -> float:
        rounds = (
            self._budget.count(name) + seeds_left - 1 if seeds_left else sum(self._budget.plan())
        )
        return self._budget.seconds_until(dict.fromkeys(self.methods, rounds))

    def _summary(self, choices: dict[str, Any], runs: dict[str, list[Result]]) -> dict[str, Any]:
        dataset, score = self.base.problem.dataset, self.base.report.main_score
        scores = list(dict.fromkeys([score, *dataset.scores]))
        arms = {name: verdict.Arm(list(self._trials[name].values()), runs[name]) for name in runs}
        costs = {name: self._cost(choices[name], runs[name]) for name in runs}
        rows = []
        for name, arm in arms.items():
            search, method = self._searches.get(name), self.methods[name]
            tried = sorted(self._trials[name].items()) if search else []
            strength = (choices[name] or {}).get(method.key)
            unsure = doubt([[run] for run in arm.trials])
            if kept := bool(search and strength and strength != search.value(search.best)):
                unsure = "the config's rate is kept, as no other is better by a standard error"
            flops, seconds = costs[name] / costs["baseline"]
            rows.append(
                {"method": name, "key": method.key, "strength": strength}
                | verdict.row(arm, arms["baseline"], scores)
                | {"step_flops": flops, "step_time": seconds, "overrides": choices[name]}
                | {"at_edge": bool(tried) and not kept and strength in (tried[0][0], tried[-1][0])}
                | {"doubt": unsure}
                | {
                    "trials": [
                        {"strength": x, "score": validation_score([run])} for x, run in tried
                    ]
                }
            )
        constant = self._constant(scores)
        judge = functools.partial(
            verdict.judge, arms, score, self.base.task.lower_is_better, constant
        )
        decided = self.form == "half_batch" and judge()["verdict"] != "unclear"
        found = judge(self._control(choices["ed"], runs["ed"]) if decided else ()) | {
            "ed_weight": rows[1]["strength"],
            "form": self.form,
            "score": score,
            "lower_is_better": self.base.task.lower_is_better,
            "constant": constant and (constant.results or {})[f"test_{score}"],
            "examples": {name: len(source) for name, source in dataset.splits.items()},
            "seeds": sorted({run.seed for own in runs.values() for run in own}),
            "runs": sum(map(self._budget.count, self.methods)),
            "notes": self.notes,
            "rows": rows,
            "workdir": str(self.workdir),
        }
        return found | {"sentence": comparison_report.sentence(found)}

    def _cost(self, choice: dict[str, Any] | None, runs: Sequence[Result]) -> np.ndarray:
        """A step's arithmetic, and its median time in the logs."""
        rows = (
            row for run in runs if run.results for row in read_metrics(self.workdir / run.folder)
        )
        times = [1 / row["examples_per_second"] for row in rows]
        if choice is None or not times:
            return np.full(2, np.nan)
        return np.array([self._build(choice).report.step_flops(), statistics.median(times)])

    def _constant(self, scores: Sequence[str]) -> Result | None:
        """The test scores of the best prediction that ignores the input."""
        task, splits = self.base.task, self.base.problem.dataset.splits
        outputs = task.constant_outputs(labels_of(sources.sample(splits["train"], 10_000)))
        if outputs is None:
            return None
        targets = labels_of(splits["test"])
        tiled = np.tile(outputs.astype(np.float32), (len(targets), 1))
        metrics = jax.device_get(task.metrics(jax.numpy.asarray(tiled), jax.numpy.asarray(targets)))
        groups = self.base.problem.dataset.groups.get("test")
        found = (summarize(task, metrics, scores), jackknife(task, metrics, scores, groups))
        results, left_out = ({f"test_{name}": x for name, x in own.items()} for own in found)
        return Result({}, 0, "", results, scores[0], left_out)
