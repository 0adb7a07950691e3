"""A study over a grid: each variant chooses among listed values, and is repeated over seeds."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ed_jax import plots, storage
from ed_jax.config.keys import declared
from ed_jax.config.load import Config, flatten, schema_of
from ed_jax.core.errors import InputError
from ed_jax.runs.folder import short_hash
from ed_jax.runs.loop import Callback, Run, Say, silent
from ed_jax.runs.migrate import keep_earlier_report
from ed_jax.studies import sweep_report
from ed_jax.studies.design import Study, Variant, build_study, describe
from ed_jax.studies.runner import Job, Runner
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
    table = sweep_report.write_report(study, outcomes, sweep.workdir)
    say(table)
    rows = {
        "rows": sweep_report.variant_rows(study, outcomes),
        "runs": sweep_report.run_rows(outcomes),
    }
    return {"table": table, **rows, "workdir": str(sweep.workdir)}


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
        self.workdir = storage.as_path("runs")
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
        self._asked, hashes = {*study.asked, *varied}, []
        for variant in study.variants:
            for choice in study.candidates(variant):
                self._check(variant, run := self._runner.prepare(self._job(variant, choice, 0)))
                hashes.append(run.record.hash)
        default = f"runs/{study.name}-{short_hash({'runs': ' '.join(hashes)})}"
        self.workdir = storage.as_path(workdir or default)

    def run(self, shard: int = 0, num_shards: int = 1) -> None:
        """Does one share of the unfinished runs.

        A variant with a choice stays in one share, so that no job waits for another's trials.
        """
        keep_earlier_report(self.workdir, self.study.name)
        seeds = self.study.seeds
        work = [
            (variant, part)
            for variant in self.study.variants
            for part in ([seeds] if variant.choose else [(seed,) for seed in seeds])
        ]
        self._runs(work[shard::num_shards], self._finish)

    def outcomes(self) -> list[Outcome] | None:
        """Every variant's outcome, or None while a run is unfinished."""
        variants, outcomes = self.study.variants, []
        if not (found := self._runs([(v, self.study.seeds) for v in variants], self._recall)):
            return None
        for variant, (choice, trials, runs) in zip(variants, found, strict=True):
            run = self._runner.prepare(self._job(variant, choice, 0))
            settings, cost = flatten(run.record.config), run.report.step_flops()
            outcomes.append(
                Outcome(variant.name, choice, settings, trials, runs, cost, variant.baseline)
            )
        return outcomes

    def _runs(
        self, work: Sequence[tuple[Variant, Sequence[int]]], get: Callable[[Any], Any]
    ) -> list[tuple[dict[str, Any], list[Result], list[Result]]] | None:
        """Each variant's choice, its trials, and its runs with its seeds."""

        def by_variant(jobs: Sequence[Sequence[Job]]) -> list[list[Result]] | None:
            named = [(v.name, job) for (v, _), own in zip(work, jobs, strict=True) for job in own]
            results = iter(found := get(named))
            return None if None in found else [[next(results) for _ in own] for own in jobs]

        def trials_of(variant: Variant) -> list[Job]:
            settings = self.study.candidates(variant) if variant.choose else []
            points = itertools.product(settings, self.study.tuning_seeds)
            return [self._job(variant, choice, seed, trial=True) for choice, seed in points]

        if (trials := by_variant([trials_of(variant) for variant, _ in work])) is None:
            return None
        choices, jobs = [], []
        for (variant, seeds), own in zip(work, trials, strict=True):
            groups = [list(runs) for _, runs in itertools.groupby(own, lambda run: run.choice)]
            best = max(groups, key=merit, default=[])
            choices.append(best[0].choice if best else {})
            failed = best and validation_score(best) == -math.inf
            jobs.append([self._job(variant, choices[-1], seed) for seed in seeds if not failed])
        runs = by_variant(jobs)
        return None if runs is None else list(zip(choices, trials, runs, strict=True))

    def _job(self, variant: Variant, choice: dict[str, Any], seed: int, trial: bool = False) -> Job:
        config, parent = self.study.run_config(variant, choice, seed), self.workdir / "runs"
        return Job(config, parent, choice, trial, asked=self._asked, reported=self._reported)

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

    def _recall(self, jobs: Sequence[tuple[str, Job]]) -> list[Result | None]:
        return [self._runner.recall(job) for _, job in jobs]

    def _finish(self, jobs: Sequence[tuple[str, Job]]) -> list[Result]:
        def tell(i: int, run: Result) -> None:
            outcome, score = "diverged", run.main_score
            if results := run.results:
                split = "validation" if f"validation_{score}" in results else "train"
                value = plots.format_score(score, results[f"{split}_{score}"])
                outcome = f"{split} {score} {value}"
            self._say(f"{jobs[i][0]} ({describe({**run.choice, 'seed': run.seed})}): {outcome}")

        return self._runner.finish([job for _, job in jobs], tell)
