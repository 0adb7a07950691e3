"""A study over a grid: each variant chooses among listed values, and is repeated over seeds."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ed_jax import plots, storage
from ed_jax.config.keys import declared
from ed_jax.config.load import Config, flatten, schema_of
from ed_jax.core.errors import InputError
from ed_jax.runs.folder import RESULTS_FILE, short_hash
from ed_jax.runs.loop import Callback, Run, Say, silent
from ed_jax.runs.migrate import adopt_reports
from ed_jax.studies import report
from ed_jax.studies.design import Study, Variant, build_study, describe
from ed_jax.studies.runner import Runner
from ed_jax.studies.statistics import Outcome, Result, merit, validation_score
from ed_jax.training.own import Parts


def run_study(
    config: Config,
    workdir: storage.PathLike | None = None,
    *,
    model: Any = None,
    data: Any = None,
    groups: Any = None,
    optimizer: Any = None,
    penalties: Any = None,
    callbacks: Sequence[Callback] = (),
    task: Any = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Runs, or resumes, the study from `study_config`, and writes its report.

    The other arguments are those of `training.train_and_evaluate`, and hold for every run.

    Returns:
      The Markdown `table`, its `rows` and the `runs` as in the CSV files, and the `workdir`.
    """
    study, say = build_study(config), print if progress else silent
    runner = Runner(Parts(model, data, optimizer, penalties, task, groups), callbacks=callbacks)
    sweep = Sweep(study, workdir, runner, say)
    sweep.run()
    outcomes = sweep.outcomes()
    assert outcomes is not None
    table = report.write_report(study, outcomes, sweep.workdir)
    say(table)
    rows = {"rows": report.variant_rows(study, outcomes), "runs": report.run_rows(outcomes)}
    return {"table": table, **rows, "workdir": str(sweep.workdir)}


class _UnfinishedError(Exception):
    pass


class Sweep:
    """A study in a folder. Building it checks every run's settings, and writes nothing."""

    def __init__(
        self,
        study: Study,
        workdir: storage.PathLike | None = None,
        runner: Runner | None = None,
        say: Say = print,
    ) -> None:
        self.study, self._runner, self._say = study, runner or Runner(Parts()), say
        varied = {
            key for variant in study.variants for key in (*variant.overrides, *variant.choose)
        }
        if unread := sorted(filter(self._runner.parts.replaces, varied)):
            raise InputError(
                f"The study varies {unread[0]}, which has no effect beside your own "
                f"{unread[0].partition('.')[0]}; leave out one or the other."
            )
        # Rows that differ only in these keys share a run, and each keeps its own results there.
        keys = declared(schema_of(study.base))
        self._reported = sorted(key for key in varied if key in keys and keys[key].operational)
        hashes = []
        for variant in study.variants:
            for choice in study.candidates(variant):
                self._check(variant, run := self._prepare(variant, choice, seed=0))
                hashes.append(run.record.hash)
        default = f"runs/{study.name}-{short_hash({'runs': ' '.join(hashes)})}"
        self.workdir = storage.as_path(workdir or default)

    def run(self, shard: int = 0, num_shards: int = 1) -> None:
        """Does one share of the unfinished runs.

        A variant with a choice stays in one share, so that no job waits for another's trials.
        """
        adopt_reports(self.workdir, self.study.name)
        seeds = self.study.seeds
        work = [
            (variant, part)
            for variant in self.study.variants
            for part in ([seeds] if variant.choose else [(seed,) for seed in seeds])
        ]
        for variant, part in work[shard::num_shards]:
            self._runs(variant, part, self._finish)

    def outcomes(self) -> list[Outcome] | None:
        """Every variant's outcome, or None while a run is unfinished."""
        try:
            found = [
                (v, *self._runs(v, self.study.seeds, self._recall)) for v in self.study.variants
            ]
        except _UnfinishedError:
            return None
        outcomes = []
        for variant, choice, trials, runs in found:
            run = self._prepare(variant, choice, seed=0)
            settings, cost = flatten(run.record.config), run.report.step_flops()
            outcomes.append(
                Outcome(variant.name, choice, settings, trials, runs, cost, variant.baseline)
            )
        return outcomes

    def _runs(
        self, variant: Variant, seeds: Sequence[int], get: Callable[..., Result]
    ) -> tuple[dict[str, Any], list[Result], list[Result]]:
        """A variant's choice, its trials, and its runs with these seeds."""
        choice, trials = dict[str, Any](), list[Result]()
        if variant.choose:
            groups = [
                [get(variant, candidate, seed, trial=True) for seed in self.study.tuning_seeds]
                for candidate in self.study.candidates(variant)
            ]
            best = max(groups, key=merit)
            choice, trials = best[0].choice, [run for group in groups for run in group]
            if validation_score(best) == -math.inf:
                return choice, trials, []
        return choice, trials, [get(variant, choice, seed) for seed in seeds]

    def _prepare(
        self, variant: Variant, choice: dict[str, Any], seed: int, trial: bool = False
    ) -> Run:
        return self._runner.prepare(self.study.run_config(variant, choice, seed), trial)

    def _check(self, variant: Variant, run: Run) -> None:
        known = run.report.metrics
        if variant.choose and f"validation_{run.report.main_score}" not in known:
            raise InputError(
                f"Variant {variant.name!r} chooses on validation data, and there is none; "
                "set data.validation_fraction above 0."
            )
        if variant.pool and "predictor_settings" not in run.report.entries:
            raise InputError("A correlation study needs measure.predictors=final.")
        if variant.pool and "test_accuracy" not in known:
            raise InputError("A correlation study predicts the gap in accuracy; use a classifier.")
        for metric in self.study.metrics:
            if metric not in known:
                raise InputError(
                    f"The runs do not report {metric}, only: {', '.join(known)}. "
                    "Name others in study_config(metrics=...)."
                )

    def _place(self, run: Run, choice: dict[str, Any]) -> tuple[Any, ...]:
        """The arguments of the runner's `recall` and `train`."""
        settings = flatten(run.record.config)
        row = short_hash({f"row {key}": settings[key] for key in self._reported})
        file = f"results_{row}.json" if self._reported else RESULTS_FILE
        return run, self.workdir / "runs", choice, file

    def _recall(
        self, variant: Variant, choice: dict[str, Any], seed: int, trial: bool = False
    ) -> Result:
        run = self._prepare(variant, choice, seed, trial)
        if result := self._runner.recall(*self._place(run, choice)):
            return result
        raise _UnfinishedError

    def _finish(
        self, variant: Variant, choice: dict[str, Any], seed: int, trial: bool = False
    ) -> Result:
        place = self._place(self._prepare(variant, choice, seed, trial), choice)
        if result := self._runner.recall(*place):
            return result
        result, outcome = self._runner.train(*place), "diverged"
        if results := result.results:
            score = result.main_score
            split = "validation" if f"validation_{score}" in results else "train"
            outcome = f"{split} {score} {plots.format_score(score, results[f'{split}_{score}'])}"
        self._say(f"{variant.name} ({describe({**choice, 'seed': seed})}): {outcome}")
        return result
