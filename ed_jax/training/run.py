"""A supervised run, as the shared loop sees it: its first state, its steps and its scores."""

import contextlib
import functools
import sys
from collections.abc import Sequence

import jax
import numpy as np
from etils import epath
from tqdm.auto import tqdm

from ed_jax import plots, storage
from ed_jax.calibration import SCALED_SCORES
from ed_jax.data import loader, workers
from ed_jax.runs import hosts
from ed_jax.runs.checkpoints import TrainState
from ed_jax.runs.folder import Record
from ed_jax.runs.log import DivergedError, Row
from ed_jax.runs.loop import Say, Scores, Steps, silent
from ed_jax.tasks.problem import Problem
from ed_jax.training import scanned, scores, sharding, step
from ed_jax.training.measurer import Measurer
from ed_jax.training.own import Parts
from ed_jax.training.presentation import build_presentation
from ed_jax.training.starting import starting_variables

_MAX_WAIT_SHARE = 0.1  # The share of its time that a run may wait for data without a warning.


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
        scores_test_set: bool,
        notes: Sequence[str] = (),
    ) -> None:
        self.record = record
        self.problem = problem
        self.plan = plan
        self.parts = parts
        self.scores_test_set = scores_test_set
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
        self._temperature: float | None = None  # It is that of the latest evaluation.

    def first_state(self, resuming: bool = False, say: Say = silent) -> TrainState:
        """Returns the state at step 0. A new run's weights may be pretrained, or inherited."""
        key = jax.random.key(self.config.seed)
        if resuming:
            return step.init_state(self.plan, key, self.problem.example)
        variables = starting_variables(self.record, self.problem, self.plan, self.parts, say)
        return step.state_from(self.plan, variables, key)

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
        variables = self.plan.trainable.for_evaluation(state.variables)
        is_last = int(state.step) == self.config.train.steps
        # Fitting the temperature takes a pass, so it waits for the end unless a score needs it.
        calibrates = not briefly and (is_last or self.config.eval.score in SCALED_SCORES)
        self._temperature = self.scorer.temperature(variables) if calibrates else None
        split_scores = self.scorer.during_training(variables, briefly, self._temperature)
        if not np.isfinite(split_scores.get("train_loss", 0)):
            raise DivergedError(f"Training diverged by step {state.step}: the outputs overflow.")
        if briefly:
            return split_scores
        return split_scores | self.measurer.figures(variables, is_last)

    def conclude(self, state: TrainState, rows: list[Row], folder: epath.Path) -> Scores:
        """Returns the test scores, and writes their jackknife and any interpolation's figure."""
        config = self.config
        variables = self.plan.trainable.for_evaluation(state.variables)
        results = Scores()
        ended_by_callback = int(state.step) < config.train.steps
        if ended_by_callback:
            self._temperature = self.scorer.temperature(variables)
            results |= self.scorer.on_validation(variables, self._temperature)
        if ended_by_callback and config.measure.predictors != "off":
            results |= self.measurer.figures(variables, last=True)
        if self.scores_test_set:
            results |= self.scorer.on_tests(variables, self._temperature)
            results |= self.task.reference_scores(self.problem.dataset)
        if hosts.is_leader() and (self.scores_test_set or not config.data.folds):
            storage.write_whole(
                folder / scores.JACKKNIFE_FILE, storage.to_json(self.scorer.left_out())
            )
        if config.eval.interpolation_steps and self.scores_test_set:
            first = starting_variables(self.record, self.problem, self.plan, self.parts)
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
