"""Builds a supervised run from a config: its data, its task, its step and its scores."""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh
from tqdm.auto import tqdm

from ed_jax import plots, storage
from ed_jax.config.checks import check_divisible
from ed_jax.config.keys import ARCHITECTURE_KEYS, Settings
from ed_jax.config.load import Config, flatten, resolve, schema_of
from ed_jax.core.errors import InputError
from ed_jax.data import loader, workers
from ed_jax.runs import hosts, migrate
from ed_jax.runs.checkpoints import TrainState
from ed_jax.runs.folder import Record, default_workdir
from ed_jax.runs.log import DivergedError, Row
from ed_jax.runs.loop import Callback, Say, Scores, Steps, launch, silent
from ed_jax.tasks import Task
from ed_jax.tasks.problem import Problem
from ed_jax.training import scanned, scores, sharding, step
from ed_jax.training.behaviour import run_behaviour
from ed_jax.training.inherit import inherit_variables
from ed_jax.training.measurer import Measurer
from ed_jax.training.own import Parts
from ed_jax.training.penalties import Context
from ed_jax.training.presentation import build_presentation
from ed_jax.training.sizes import check_sizes

_MAX_WAIT_SHARE = 0.1  # The share of its time that a run may wait for data without a warning.


def train_and_evaluate(
    config: Config,
    workdir: storage.PathLike | None = None,
    *,
    model: Any = None,
    data: Any = None,
    groups: Any = None,
    optimizer: Any = None,
    penalties: Mapping[str, Callable[[Context], Any]] | None = None,
    callbacks: Sequence[Callback] = (),
    task: str | type[Task] | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Trains, or resumes, the experiment that a config describes. See docs/your_own.md.

    Args:
      config: from `load_config` or `default_config`.
      workdir: the run folder, local or `gs://`; by default one under `runs/`.
      model: in place of the `model.*` keys: a Linen module, or `factory(num_outputs, key)` that
        returns a Linen, NNX or Equinox model. Models take a batch.
      data: in place of `data.name` and `data.path`: `(x, y)`, or a source with `len` and
        `[i] -> (x, y)`, or a dict of either under `train`, `validation` and `test`.
      groups: an id for each example of `data`, such as its patient, or a dict of them by split.
        Examples with the same id stay in one split.
      optimizer: an optax transformation, in place of the `optimizer.*` keys.
      penalties: `{name: fn}`. `fn(context)` returns a scalar, which is added to the loss and
        logged under that name.
      callbacks: `fn(step, metrics)`, called at each evaluation. Returning True ends the run.
      task: in place of the key `task`: one of its values, or a subclass of `ed_jax.tasks.Task`.
      progress: whether to print the folder and the data's sizes, and show a progress bar.

    Returns:
      The content of `results.json`.

    Raises:
      InputError: for a bad setting, bad data, or a folder that is not this run's.
      DivergedError: for a loss that is not finite.
      Interrupted: after saving, on SIGTERM or Ctrl-C.
    """
    parts = Parts(model, data, optimizer, penalties, task, groups)
    run = hosts.on_all_hosts(lambda: prepare_in(workdir, config, parts))
    return launch(run, workdir, progress, callbacks)


def prepare_in(
    workdir: storage.PathLike | None, config: Any, parts: Parts | None = None
) -> "SupervisedRun":
    """Prepares a run as `prepare` does, with what it must keep of a run stored in its folder."""
    given = _supervised_settings(config)
    parts = Parts() if parts is None else parts
    problems = parts.problems
    mesh = sharding.data_mesh()

    def data_fingerprint(keys: Mapping[str, Any]) -> Mapping[str, str]:
        _, opened = problems.resolve(given, keys, mesh.size)
        return opened.dataset.fingerprint

    def default_folder(keys: Mapping[str, Any]) -> epath.Path:
        settings, problem = problems.build(*problems.resolve(given, keys, mesh.size))
        plan = _build_plan(settings, problem, parts, mesh)
        folder, _ = default_workdir(_build_record(given, settings, problem, plan, parts))
        return folder

    kept = migrate.kept_settings(
        given,
        workdir,
        has_groups=problems.groups is not None,
        data_fingerprint=data_fingerprint,
        default_folder=default_folder,
    )
    settings, problem = problems.build(*problems.resolve(given, kept.keys, mesh.size))
    return build_run(given, settings, problem, parts, mesh, kept=kept)


def prepare(
    config: Any, parts: Parts | None = None, *, mesh: Mesh | None = None, tested: bool = True
) -> "SupervisedRun":
    """Checks a config, reads its data and builds its step. Unless `tested`, it scores no test."""
    given = _supervised_settings(config)
    parts = Parts() if parts is None else parts
    mesh = mesh or sharding.data_mesh()
    settings, opened = parts.problems.resolve(given, num_devices=mesh.size)
    _, problem = parts.problems.build(settings, opened)
    return build_run(given, settings, problem, parts, mesh, tested=tested)


def build_run(
    given: Settings,
    config: Settings,
    problem: Problem,
    parts: Parts,
    mesh: Mesh,
    *,
    tested: bool = True,
    kept: migrate.KeptSettings = migrate.NOTHING_KEPT,
) -> "SupervisedRun":
    """Builds a run from its resolved `config` and its problem.

    `given` are the settings from before they were resolved, some of which name the run's folder.
    """
    plan = _build_plan(config, problem, parts, mesh)
    record = _build_record(given, config, problem, plan, parts, kept)
    return SupervisedRun(record, problem, plan, parts, tested, kept.notes)


def _supervised_settings(config: Any) -> Settings:
    if schema_of(config) is not Settings:
        raise InputError("That config trains a policy; use ed_jax.rl.train_and_evaluate.")
    return resolve(config)


def _build_plan(config: Settings, problem: Problem, parts: Parts, mesh: Mesh) -> step.StepPlan:
    """Builds the plan of a step, and checks that it fits the devices."""
    check_divisible(config, mesh.size)
    plan = step.build_plan(config, problem.task, mesh, parts.penalties, parts.optimizer)
    check_sizes(config, plan.task, problem.example, mesh.size)  # It traces the model too.
    return plan


def _build_record(
    given: Settings,
    config: Settings,
    problem: Problem,
    plan: step.StepPlan,
    parts: Parts,
    kept: migrate.KeptSettings = migrate.NOTHING_KEPT,
) -> Record:
    batch_shapes = problem.batch_shapes(config.train.batch_size)
    parts_fingerprint = parts.identify(config, plan, batch_shapes)
    start_fingerprint = problem.start.fingerprint() if problem.start else {}
    return Record(
        config,
        devices=plan.mesh.devices.ravel().tolist(),
        fingerprint=problem.dataset.fingerprint | start_fingerprint | parts_fingerprint,
        dataset={**problem.describe(), **kept.dataset_entries},
        find_behaviour=functools.partial(run_behaviour, config, problem, plan, parts),
        as_given={key: value for key, value in flatten(given).items() if key in ARCHITECTURE_KEYS},
        save_files=problem.start.save_description if problem.start else None,
    )


class SupervisedRun:
    """A `runs.loop.Run` that trains a `Task` on batches of examples.

    Attributes:
      small: whether a study has found that it is `scanned.is_small`, and given it one device.
      scans: whether it then takes many steps in a call.
    """

    small = False
    scans = False

    def __init__(
        self,
        record: Record,
        problem: Problem,
        plan: step.StepPlan,
        parts: Parts,
        tested: bool,
        notes: Sequence[str] = (),
    ) -> None:
        self.record = record
        self.problem = problem
        self.plan = plan
        self.parts = parts
        self.tested = tested
        self.config = record.config
        self.task = plan.task
        planned_problem = problem._replace(task=plan.task)
        self.numbers = step.build_hyperparameters(self.config)
        self.scorer = scores.Scorer(self.config, planned_problem, plan.mesh)
        self.measurer = Measurer(self.config, plan.task, problem.unaugmented)
        self.num_workers = self._count_workers()
        self.report = build_presentation(
            self.config,
            planned_problem,
            plan,
            has_custom_optimizer=parts.optimizer is not None,
            notes=notes,
            complete_row=self._complete_row,
        )
        self._waits = loader.Waits()
        self._warned = False

    def first_state(self, resuming: bool = False, say: Say = silent) -> TrainState:
        """Returns the state at step 0. A new run's weights may be pretrained, or inherited."""
        config, problem = self.config, self.problem
        state = step.init_state(self.plan, jax.random.key(config.seed), problem.example)
        if resuming:
            return state
        variables = state.variables
        if problem.start:
            variables = problem.start.fill(variables, say)
        if config.init_from:
            model = self.parts.problems.model
            if model is None and "the model" in self.record.fingerprint:
                model = config.model.name  # The config names the user's factory.
            variables = inherit_variables(
                config.init_from,
                variables,
                config.task,
                problem.dataset.class_names,
                say,
                model=model,
                task=self.parts.problems.task,
            )
        return state._replace(variables=variables)

    def train(self, state: TrainState, start: int) -> Steps:
        """Yields the state and the metrics after each remaining step."""
        config = self.config
        mesh = self.plan.mesh
        bits = jax.random.key_data(jax.random.fold_in(jax.random.key(config.seed), 1))
        numbers, bits = sharding.replicate((self.numbers, bits), mesh)
        key = jax.random.wrap_key_data(bits)
        if self.scans:
            steps = functools.partial(step.train_steps, self.plan, numbers=numbers, key=key)
            yield from scanned.take_steps(steps, config, self.problem, state, start)
            return
        batches = loader.train_batches(
            self.problem.dataset.splits["train"],
            self.problem.pipeline,
            sharding.by_row(mesh),
            batch_size=config.train.batch_size,
            seed=config.seed,
            steps=range(start, config.train.steps),
            num_workers=self.num_workers,
            waits=self._waits,
        )
        with contextlib.closing(batches):
            for batch in batches:
                state, metrics = step.train_step(self.plan, state, batch, numbers, key)
                self._waits.busy = metrics["loss"]
                yield state, metrics

    def evaluate(self, state: TrainState, briefly: bool = False) -> Scores:
        """Returns the training and validation scores and, unless `briefly`, the measured ED."""
        split_scores = self.scorer.during_training(state.variables, briefly)
        if not np.isfinite(split_scores.get("train_loss", 0)):
            raise DivergedError(f"Training diverged by step {state.step}: the outputs overflow.")
        if briefly:
            return split_scores
        is_last = int(state.step) == self.config.train.steps
        return split_scores | self.measurer.figures(state.variables, is_last)

    def conclude(self, state: TrainState, rows: list[Row], folder: epath.Path) -> Scores:
        """Returns the test scores, and writes their jackknife and any interpolation's figure."""
        config = self.config
        variables = state.variables
        results = Scores()
        ended_by_callback = int(state.step) < config.train.steps
        if ended_by_callback and config.measure.predictors != "off":
            results |= self.measurer.figures(variables, last=True)
        if self.tested:
            results |= self.scorer.on_tests(variables)
            results |= self.task.reference_scores(self.problem.dataset)
        if hosts.is_leader() and (self.tested or not config.data.folds):
            storage.write_whole(
                folder / scores.JACKKNIFE_FILE, storage.to_json(self.scorer.left_out())
            )
        if config.eval.interpolation_steps and self.tested:
            assert self.problem.start
            first = self.problem.start.fill(self.first_state(resuming=True).variables)
            results["interpolation"] = self.scorer.along_interpolation(first, variables)
            if hosts.is_leader():
                figure = plots.interpolation_figure(results["interpolation"])
                storage.write_whole(folder / "interpolation.png", plots.to_png(figure))
        return results

    def _count_workers(self) -> int:
        """Counts the processes that read the data, and checks that the host has room for them."""
        requested = self.config.data.workers
        count = default_workers() if requested is None else requested
        source = self.problem.dataset.splits["train"]
        if count and loader.needs_host_work(source, self.problem.pipeline, True):
            if requested is None:
                hosts.check_cores()
            rows = self.config.train.batch_size // jax.process_count()
            example_bytes = self.problem.example.nbytes
            workers.check_shared_memory(count, example_bytes, rows, hosts.tasks_on_this_node())
        return count

    def _complete_row(self, row: Row, speed: float) -> Row:
        """Adds the throughput to a row of the log, and warns once if the run waits for data."""
        row = row | {"examples_per_second": speed * self.config.train.batch_size}
        if not self._waits.batches:  # Small arrays stay on the devices.
            return row
        seconds, share = self._waits.take(speed)
        if share > _MAX_WAIT_SHARE and seconds > 1 and not self._warned:
            self._warned = True
            tqdm.write(
                f"Warning: process {jax.process_index()} waited for data {share:.0%} of the time, "
                f"with data.workers={self.num_workers} on {hosts.usable_cores()} cores. Raise "
                "either, or move the data to a local disk. See docs/running.md.",
                file=sys.stderr,
            )
        return row | {"data_wait_fraction": share}


def default_workers() -> int:
    """Returns the default of `data.workers`: most of the free cores, beside an accelerator."""
    if jax.default_backend() == "cpu":  # That backend uses every core itself.
        return 0
    most = workers.MAX_WORKERS // hosts.tasks_on_this_node()
    return max(min(hosts.usable_cores() - 2, most), 1)
