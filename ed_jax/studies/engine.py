"""Runs a study. Its only state is its run folders, each named by its experiment's hash."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from etils import epath

from ed_jax import plots, storage
from ed_jax.config._key import declared
from ed_jax.config._overrides import schema_of
from ed_jax.core.errors import InputError
from ed_jax.runs import _earlier, identity, run_folder
from ed_jax.runs.averages import DivergedError
from ed_jax.runs.lock import FolderBusyError
from ed_jax.runs.recorder import Callback
from ed_jax.runs.trainer import Trainer
from ed_jax.studies import _scores
from ed_jax.studies._scores import DIVERGED_FILE, Run, validation_score
from ed_jax.studies._trainers import build_trainer
from ed_jax.studies.design import Study, Variant, describe
from ed_jax.training._user import UserParts

PERCENT = plots._PERCENT  # The scores that are shown so.


class Outcome(NamedTuple):
    """A finished variant."""

    name: str
    choice: dict[str, Any]
    settings: dict[str, Any]
    trials: list[Run]  # Those that the choice was made on.
    runs: list[Run]  # The chosen setting, with each seed. Empty if every trial diverged.
    flops: float
    baseline: str = ""


class _UnfinishedError(Exception):
    pass


class Sweep:
    """A study in a folder. Building it checks every run's settings, and writes nothing.

    `callbacks` and `own` are the arguments of `training.train_and_evaluate`, for every run.
    """

    def __init__(
        self,
        study: Study,
        workdir: storage.PathLike | None = None,
        *,
        say: Callable[[str], None] = print,
        progress: bool = True,
        callbacks: Sequence[Callback] = (),
        **own: Any,
    ) -> None:
        self.study, self._say, self._progress = study, say, progress
        self._callbacks, self._parts = callbacks, UserParts(**own)
        varied = {
            key for variant in study.variants for key in (*variant.overrides, *variant.choose)
        }
        if unread := sorted(filter(self._parts.replaces, varied)):
            raise InputError(
                f"The study varies {unread[0]}, which has no effect beside your own "
                f"{unread[0].partition('.')[0]}; leave out one or the other."
            )
        # Rows that differ only in these keys share a run, and each keeps its own results there.
        keys = declared(schema_of(study.base))
        self._reported = sorted(key for key in varied if key in keys and keys[key].operational)
        hashes, earlier = [], []
        for variant in study.variants:
            for choice in study.candidates(variant):
                experiment = self._build(variant, choice, seed=0)
                self._check(variant, experiment)
                hashes.append(run_folder.experiment_hash(experiment))
                earlier.append(run_folder.experiment_hash(experiment._before_its_update()))
        now, before = (
            storage.as_path(f"runs/{study.name}-{identity.short_hash({'runs': ' '.join(each)})}")
            for each in (hashes, earlier)
        )
        stored = before.glob(f"runs/*/{run_folder.CONFIG_FILE}") if before != now else ()
        began = any(_earlier.predates(path.parent) for path in stored)
        self.workdir = storage.as_path(workdir or (before if began else now))

    def run(self, shard: int = 0, num_shards: int = 1) -> None:
        """Does one share of the unfinished runs.

        A variant with a choice stays in one share, so that no job waits for another's trials.
        """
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
            experiment = self._build(variant, choice, seed=0)
            cost = experiment.step_flops()
            outcomes.append(
                Outcome(
                    variant.name, choice, experiment.settings, trials, runs, cost, variant.baseline
                )
            )
        return outcomes

    def _runs(
        self,
        variant: Variant,
        seeds: Sequence[int],
        get: Callable[[Variant, dict[str, Any], int], Run],
    ) -> tuple[dict[str, Any], list[Run], list[Run]]:
        """A variant's choice, its trials, and its runs with these seeds."""
        choice: dict[str, Any] = {}
        trials: list[Run] = []
        if variant.choose:
            groups = [
                [get(variant, candidate, seed) for seed in self.study.tuning_seeds]
                for candidate in self.study.candidates(variant)
            ]
            best = max(groups, key=_scores.merit)
            choice, trials = best[0].choice, [run for group in groups for run in group]
            if validation_score(best) == -math.inf:
                return choice, trials, []
        return choice, trials, [get(variant, choice, seed) for seed in seeds]

    def _build(self, variant: Variant, choice: dict[str, Any], seed: int) -> Trainer:
        trainer = build_trainer(self.study.run_config(variant, choice, seed), self._parts)
        return trainer._as_stored(self._folder) if hasattr(self, "workdir") else trainer

    def _check(self, variant: Variant, experiment: Trainer) -> None:
        known = experiment.metrics
        if variant.choose and f"validation_{experiment.main_score}" not in known:
            raise InputError(
                f"Variant {variant.name!r} chooses on validation data, and there is none; "
                "set data.validation_fraction above 0."
            )
        if variant.pool and "predictor_settings" not in experiment.reporting:
            raise InputError("A correlation study needs measure.predictors=final.")
        if variant.pool and "test_accuracy" not in known:
            raise InputError("A correlation study predicts the gap in accuracy; use a classifier.")
        for metric in self.study.metrics:
            if metric not in known:
                raise InputError(
                    f"The runs do not report {metric}, only: {', '.join(known)}. "
                    "Name others in study_config(metrics=...)."
                )

    def _folder(self, experiment: Trainer) -> epath.Path:
        return self.workdir / "runs" / run_folder.experiment_hash(experiment)

    def _results_file(self, experiment: Trainer) -> epath.Path:
        name = identity.short_hash(
            {f"row {key}": experiment.settings[key] for key in self._reported}
        )
        return self._folder(experiment) / (
            f"results_{name}.json" if self._reported else run_folder.RESULTS_FILE
        )

    def _recall(self, variant: Variant, choice: dict[str, Any], seed: int) -> Run:
        experiment = self._build(variant, choice, seed)
        if run := _scores.read_run(experiment, self._results_file(experiment), choice, seed):
            return run
        raise _UnfinishedError

    def _finish(self, variant: Variant, choice: dict[str, Any], seed: int) -> Run:
        title = f"{variant.name} ({describe({**choice, 'seed': seed})})"
        while True:
            try:
                return self._recall(variant, choice, seed)
            except _UnfinishedError:
                experiment = self._build(variant, choice, seed)
            folder = self._folder(experiment)
            try:
                results = experiment.run(folder, self._progress, self._callbacks)
            except DivergedError as error:
                storage.write_json(folder / DIVERGED_FILE, {"message": str(error)})
                self._say(f"{title}: diverged")
            except FolderBusyError:  # Two rows can share a run, and another job has begun it.
                time.sleep(5)
            else:
                if self._reported:
                    storage.write_json(self._results_file(experiment), results)
                score = experiment.main_score
                split = "validation" if f"validation_{score}" in results else "train"
                shown = plots._format_score(score, results[f"{split}_{score}"])
                self._say(f"{title}: {split} {score} {shown}")
