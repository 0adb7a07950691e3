"""A study over a grid: each variant chooses among listed values, and is repeated over seeds."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ed_jax import plots, storage
from ed_jax.config.keys import declared
from ed_jax.config.load import Config, flatten, schema_of
from ed_jax.core.errors import InputError
from ed_jax.runs.folder import short_hash
from ed_jax.runs.loop import Callback, Run, Say, silent
from ed_jax.runs.migrate import keep_earlier_report
from ed_jax.studies import sweep_report
from ed_jax.studies.design import Study, Variant, build_study, describe
from ed_jax.studies.outcomes import Outcome, group_by_choice
from ed_jax.studies.runner import Job, Runner
from ed_jax.studies.statistics import Result, merit, validation_score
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
    study = build_study(config)
    say = print if progress else silent
    runner = Runner(Parts(model, data, optimizer, penalties, task, groups), callbacks=callbacks)
    sweep = Sweep(study, workdir, runner, say)
    sweep.run()
    outcomes = sweep.outcomes()
    assert outcomes is not None
    table = sweep_report.write_report(study, outcomes, sweep.workdir)
    say(table)
    return {
        "table": table,
        "rows": sweep_report.variant_rows(study, outcomes),
        "runs": sweep_report.run_rows(outcomes),
        "workdir": str(sweep.workdir),
    }


class _Work(NamedTuple):
    """A variant, with some of the seeds that it is reported on."""

    variant: Variant
    seeds: Sequence[int]


class _VariantRuns(NamedTuple):
    """A variant's choice, the trials that it was made on, and its runs with the reported seeds."""

    choice: dict[str, Any]
    trials: list[Result]
    runs: list[Result]


# Trains or recalls jobs, each given with its variant's name. An unfinished one gives None.
_Fetch = Callable[[Sequence[tuple[str, Job]]], Sequence[Result | None]]


class Sweep:
    """A study in a folder. Building it checks every run's settings, and writes nothing."""

    def __init__(
        self,
        study: Study,
        workdir: storage.PathLike | None = None,
        runner: Runner | None = None,
        say: Say = print,
    ) -> None:
        self.study = study
        self._runner = runner or Runner(Parts())
        self._say = say
        varied = {
            key for variant in study.variants for key in (*variant.overrides, *variant.choose)
        }
        if unread := sorted(filter(self._runner.parts.replaces, varied)):
            section, _, _ = unread[0].partition(".")
            raise InputError(
                f"The study varies {unread[0]}, which has no effect beside your own "
                f"{section}; leave out one or the other."
            )
        self._asked = {*study.asked, *varied}
        # Rows that differ only in these keys share a run, and each keeps its own results there.
        keys = declared(schema_of(study.base))
        self._reported = sorted(key for key in varied if key in keys and keys[key].operational)

        # The default folder is named after the runs' hashes, which do not depend on the folder.
        self.workdir = storage.as_path("runs")
        hashes = self._check_every_run()
        default = f"runs/{study.name}-{short_hash({'runs': ' '.join(hashes)})}"
        self.workdir = storage.as_path(workdir or default)

    def run(self, shard: int = 0, num_shards: int = 1) -> None:
        """Does one share of the unfinished runs.

        A variant with a choice stays in one share, so that no job waits for another's trials.
        """
        keep_earlier_report(self.workdir, self.study.name)
        work = []
        for variant in self.study.variants:
            if variant.choose:
                work.append(_Work(variant, self.study.seeds))
            else:
                work += [_Work(variant, [seed]) for seed in self.study.seeds]
        self._choose_and_repeat(work[shard::num_shards], self._finish)

    def outcomes(self) -> list[Outcome] | None:
        """Returns every variant's outcome, or None while a run is unfinished."""
        variants = self.study.variants
        work = [_Work(variant, self.study.seeds) for variant in variants]
        finished = self._choose_and_repeat(work, self._recall)
        if finished is None:
            return None
        return [
            self._outcome(variant, runs) for variant, runs in zip(variants, finished, strict=True)
        ]

    def _outcome(self, variant: Variant, finished: _VariantRuns) -> Outcome:
        run = self._runner.prepare(self._job(variant, finished.choice, 0))
        return Outcome(
            name=variant.name,
            choice=finished.choice,
            settings=flatten(run.record.config),
            trials=finished.trials,
            runs=finished.runs,
            flops=run.report.step_flops(),
            baseline=variant.baseline,
        )

    def _choose_and_repeat(self, work: Sequence[_Work], fetch: _Fetch) -> list[_VariantRuns] | None:
        """Fetches each variant's trials, and then the runs of its choice with its seeds.

        It returns None if any of them is unfinished.
        """
        trials = _fetch_by_variant(work, [self._trial_jobs(item.variant) for item in work], fetch)
        if trials is None:
            return None
        choices = []
        jobs = []
        for item, variant_trials in zip(work, trials, strict=True):
            best = max(group_by_choice(variant_trials), key=merit, default=[])
            choice = best[0].choice if best else {}
            all_diverged = best and validation_score(best) == -math.inf
            seeds = [] if all_diverged else item.seeds
            choices.append(choice)
            jobs.append([self._job(item.variant, choice, seed) for seed in seeds])
        runs = _fetch_by_variant(work, jobs, fetch)
        if runs is None:
            return None
        return [_VariantRuns(*parts) for parts in zip(choices, trials, runs, strict=True)]

    def _trial_jobs(self, variant: Variant) -> list[Job]:
        if not variant.choose:
            return []
        return [
            self._job(variant, choice, seed, trial=True)
            for choice in self.study.candidates(variant)
            for seed in self.study.tuning_seeds
        ]

    def _job(self, variant: Variant, choice: dict[str, Any], seed: int, trial: bool = False) -> Job:
        config = self.study.run_config(variant, choice, seed)
        parent = self.workdir / "runs"
        return Job(config, parent, choice, trial, asked=self._asked, reported=self._reported)

    def _check_every_run(self) -> list[str]:
        """Prepares and checks every setting of every variant, and returns the runs' hashes."""
        hashes = []
        for variant in self.study.variants:
            for choice in self.study.candidates(variant):
                run = self._runner.prepare(self._job(variant, choice, 0))
                self._check(variant, run)
                hashes.append(run.record.hash)
        return hashes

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
        def tell(position: int, run: Result) -> None:
            variant_name, _ = jobs[position]
            self._say(_progress_line(variant_name, run))

        return self._runner.finish([job for _, job in jobs], tell)


def _fetch_by_variant(
    work: Sequence[_Work], jobs: Sequence[Sequence[Job]], fetch: _Fetch
) -> list[list[Result]] | None:
    """Fetches the jobs of all variants at once, so that they can train side by side.

    It returns their results grouped as the jobs are, or None if any is unfinished.
    """
    named_jobs = [
        (item.variant.name, job) for item, group in zip(work, jobs, strict=True) for job in group
    ]
    finished = [result for result in fetch(named_jobs) if result is not None]
    if len(finished) < len(named_jobs):
        return None
    remaining = iter(finished)
    return [[next(remaining) for _ in group] for group in jobs]


def _progress_line(variant_name: str, run: Result) -> str:
    settings = describe({**run.choice, "seed": run.seed})
    if not run.results:
        return f"{variant_name} ({settings}): diverged"
    score = run.main_score
    split = "validation" if f"validation_{score}" in run.results else "train"
    value = plots.format_score(score, run.results[f"{split}_{score}"])
    return f"{variant_name} ({settings}): {split} {score} {value}"
