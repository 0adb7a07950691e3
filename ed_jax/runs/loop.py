"""The loop that every kind of training shares: it resumes, logs, evaluates, saves and stops.

It knows no model and no task. A `Run` supplies those, and `follow` takes it to its end.
"""

import contextlib
import copy
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from etils import epath
from matplotlib.figure import Figure
from tqdm.auto import tqdm

from ed_jax import plots, storage
from ed_jax.core.errors import InputError
from ed_jax.runs import hosts, signals
from ed_jax.runs.checkpoints import TrainState, restore_latest, saved_steps
from ed_jax.runs.folder import RESULTS_FILE, Record, claim, default_workdir, set_results_aside
from ed_jax.runs.log import DivergedError, MetricAverager, Metrics, MetricsLog, Row
from ed_jax.runs.progress import show_metrics, start_bar
from ed_jax.runs.writer import RunWriter

Steps = Generator[tuple[TrainState, Metrics], None, None]
Scores = dict[str, Any]
Callback = Callable[[int, Row], Any]
Say = Callable[[str], None]  # Shows a note to the user.
_LEAN_SECONDS_BETWEEN_SAVES = 60


class Interrupted(KeyboardInterrupt):
    """Raised once a run has saved and stopped on a signal, whose number is in `signal`."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


class Presentation(NamedTuple):
    """How a run is presented, and how a study reads it.

    Attributes:
      introduction: what is printed at the start.
      main_score: the score by which settings are chosen.
      metrics: the keys of `results.json` that a study can compare.
      entries: the entries of `results.json` that say how its figures were made.
      shown: the metrics that the progress bar shows.
      row: completes a row of the log, given the steps per second.
      figure: draws the curves of the log.
      summary: describes the results in a line.
      step_flops: counts a step's arithmetic, which unlike its time is the same on every run.
    """

    introduction: str
    main_score: str
    metrics: Sequence[str]
    entries: Scores
    shown: Sequence[str]
    row: Callable[[Row, float], Row]
    figure: Callable[[list[Row]], Figure]
    summary: Callable[[Scores], str]
    step_flops: Callable[[], float]


class Run(Protocol):
    """One run, checked and ready to start. Preparing it writes nothing."""

    record: Record
    report: Presentation
    scores_test_set: bool  # Whether `conclude` reads test data.

    def first_state(self, resuming: bool = False, say: Say = ...) -> TrainState:
        """Returns the state before the first step. When `resuming`, only its shapes matter."""

    def train(self, state: TrainState, start: int) -> Steps:
        """Yields the state and the metrics after each step, or after several with a row each."""

    def evaluate(self, state: TrainState, briefly: bool = False) -> Scores:
        """Returns scores without test data. `briefly`, it only raises for an unsound state."""

    def conclude(self, state: TrainState, rows: list[Row], folder: epath.Path) -> Scores:
        """Returns the entries that only `results.json` has, such as the test scores."""


def silent(note: str) -> None:
    """A `Say` that shows nothing."""


def describe_plan(run: Run) -> str:
    """Describes a run's data, steps, parameters and devices, without training it."""
    parameters = _count_parameters(jax.eval_shape(lambda: run.first_state(resuming=True)))
    steps = run.record.config.train.steps
    sizes = f"Steps: {steps:,}. Parameters: {parameters:,}. Devices: {len(run.record.devices)}."
    return f"{run.report.introduction}\n{sizes}"


def launch(
    run: Run, workdir: storage.PathLike | None, progress: bool, callbacks: Sequence[Callback] = ()
) -> Scores:
    """Says where the run is stored, by default under `runs/`, and follows it."""

    def say(note: str) -> None:
        if note and progress and hosts.is_leader():
            print(note, flush=True)

    note = ""
    if workdir:
        folder = storage.as_path(workdir)
    else:
        folder, note = default_workdir(run.record)
    say(f"Run folder: {folder}\n{run.report.introduction}")
    say(note)
    return follow(run, folder, progress=progress, callbacks=callbacks, say=say)


def follow(
    run: Run,
    folder: epath.Path,
    *,
    progress: bool = False,
    callbacks: Sequence[Callback] = (),
    say: Say = silent,
    lean: bool = False,
    kept: bool = True,
) -> Scores:
    """Trains or resumes a run, and returns the content of `results.json`.

    Each callback gets every evaluation's step and row, and ends the run by returning True.
    A `lean` run draws no curves, and saves only once a minute, and at its end if it is `kept`.
    """
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise InputError("callbacks= takes a list of functions, each fn(step, metrics).")
    _ = run.record.behaviour  # Every host computes it, and before the state fills the devices.
    resuming = folder.is_dir() and bool(saved_steps(folder))
    first_state = run.first_state(resuming, say)

    with contextlib.ExitStack() as stack:
        loop = _Loop(run, folder, first_state, callbacks, stack, lean=lean, kept=kept)
        with signals.stop_requests(), loop.handling_errors(), loop.saving_on_stop():
            scores = loop.train(show_progress=progress and hosts.is_leader())
            rows = loop.writer.rows
            results = {"step": loop.step, **scores, **run.conclude(loop.state, rows, folder)}
            results |= run.report.entries
            results["parameters"] = _count_parameters(loop.state)
            if hosts.is_leader():
                if not lean:
                    curves = plots.to_png(run.report.figure(rows))
                    storage.write_whole(folder / "curves.png", curves)
                # `results.json` comes last, as it marks the run as finished.
                storage.write_json(folder / RESULTS_FILE, results)
            signals.poll()
    return results


def _count_parameters(state: TrainState) -> int:
    return sum(x.size for x in jax.tree.leaves(state.variables["params"]))


class _Loop:
    """Claims a run's folder until `stack` closes, and trains on from its last checkpoint.

    Attributes:
      window: the metrics of the steps since the last row of the log.
      scores: the scores of the latest evaluation.
      unreported_speed: the steps per second, while this step's row of the log is still to be made.
        A checkpoint keeps it, so that a run which stopped while it evaluated resumes there.
    """

    def __init__(
        self,
        run: Run,
        folder: epath.Path,
        first_state: TrainState,
        callbacks: Sequence[Callback],
        stack: contextlib.ExitStack,
        *,
        lean: bool,
        kept: bool,
    ) -> None:
        self.run = run
        self.config = run.record.config
        self.folder = folder
        self.callbacks = callbacks
        self.lean = lean
        self.kept = kept
        self.scores: Scores = {}

        check_still_held = stack.enter_context(claim(folder, run.record))
        checkpoints, restored = restore_latest(folder, self.config.checkpoint.keep, first_state)
        stack.callback(checkpoints.close)
        self.step, self.state, progress = restored
        self.window = MetricAverager(progress.get("sums", {}), progress.get("count", 0))
        self.unreported_speed: float | None = progress.get("unreported")

        log = None
        if hosts.is_leader():
            log = MetricsLog(folder, self.step, tensorboard=self.config.log.tensorboard)
            stack.callback(log.close)
        self.writer = RunWriter(checkpoints, log, check_still_held)

    def train(self, show_progress: bool) -> Scores:
        """Takes the remaining steps, and returns the scores of the last state."""
        total_steps = self.config.train.steps
        steps = self.run.train(self.state, self.step)
        with contextlib.closing(steps), start_bar(self.step, total_steps, show_progress) as bar:
            ended_by_callback = self._finish_interrupted_report(bar)
            if not ended_by_callback:
                if hosts.is_leader() and self.step < total_steps:
                    set_results_aside(self.folder)
                self._take_steps(steps, bar)
            if self.kept:
                self._save()
            self.writer.checkpoints.wait()
        return self.scores or self.run.evaluate(self.state)

    def _take_steps(self, steps: Steps, bar: tqdm) -> None:
        window_start_time = time.perf_counter()
        window_start_step = self.step
        for state, metrics in steps:
            self.state = state
            steps_taken = np.size(next(iter(metrics.values())))  # A metric has a row for each.
            self.step += steps_taken
            self.window.add(self.step, metrics)
            bar.update(steps_taken)

            if self._is_due(self.config.eval.every) or self._is_due(self.config.log.every):
                self.window.settle()  # The clock is read once the devices have caught up.
                seconds = time.perf_counter() - window_start_time
                ended_by_callback = self._report(bar, (self.step - window_start_step) / seconds)
                if ended_by_callback:
                    return
                window_start_time = time.perf_counter()
                window_start_step = self.step
            if self._should_save():
                self._save()
            signals.poll()

    def _finish_interrupted_report(self, bar: tqdm) -> bool:
        """Makes a report that the checkpoint left open. Returns whether a callback ends the run."""
        already_logged = self.writer.has_logged(self.step)
        if self.unreported_speed is None:
            return False
        return self._report(bar, self.unreported_speed, already_logged)

    def _report(self, bar: tqdm, speed: float, already_logged: bool = False) -> bool:
        """Logs this step, with an evaluation if due. Returns whether a callback ends the run."""
        self.unreported_speed = speed
        # The window itself stays full until the end, as a checkpoint may be saved before then.
        means = copy.deepcopy(self.window).take()
        row = self.run.report.row({"step": self.step, **means}, speed)

        needs_scores = bool(self.callbacks) or not already_logged
        evaluating = needs_scores and self._is_due(self.config.eval.every)
        if evaluating:
            if self._should_save():  # Evaluating may take long, or fail, so a sound state is saved.
                self.run.evaluate(self.state, briefly=True)
                self._save()
            self.scores = self.run.evaluate(self.state)
            row |= {name: x for name, x in self.scores.items() if not name.endswith("_examples")}
        if not already_logged:
            self.writer.log(row)
        show_metrics(bar, self.scores | row, self.run.report.shown)

        if evaluating and self._callbacks_end_run(row):
            return True
        self.window.take()
        self.unreported_speed = None
        return False

    def _is_due(self, period: int) -> bool:
        """Returns whether this step is the last, or a multiple of a period that is not 0."""
        return self.step == self.config.train.steps or (period > 0 and self.step % period == 0)

    def _should_save(self) -> bool:
        too_soon = self.lean and self.writer.seconds_since_save() <= _LEAN_SECONDS_BETWEEN_SAVES
        return not too_soon and self._is_due(self.config.checkpoint.every)

    def _callbacks_end_run(self, row: Row) -> bool:
        """Calls every callback, and returns whether one of them, on any host, has returned True."""
        if not self.callbacks:
            return False
        answers = [callback(self.step, dict(row)) for callback in self.callbacks]
        # Only a boolean counts, and not some other value that a callback happens to return.
        end = any(np.asarray(answer).dtype == np.bool_ and np.all(answer) for answer in answers)
        return any(hosts.gather_text("end" if end else ""))

    def _save(self) -> None:
        """Saves a checkpoint, unless this is step 0 or the step has one already."""
        if self.step == (self.writer.checkpoints.latest_step() or 0):
            return
        self.window.settle()
        progress = {
            "sums": dict(self.window.sums),
            "count": self.window.count,
            "unreported": self.unreported_speed,
        }
        # A lean run's small arrays are saved in half the time from the host's memory.
        state = jax.device_get(self.state) if self.lean else self.state
        self.writer.save(self.step, state, progress)

    @contextlib.contextmanager
    def saving_on_stop(self) -> Iterator[None]:
        """Answers a request to stop by saving, and then raising `Interrupted`."""
        try:
            yield
        except signals.StopRequested as stop:
            self._save()
            self.writer.checkpoints.wait()
            outcome = f"Saved step {self.step}" if self.step else "Stopped before the first step"
            raise Interrupted(f"{outcome}. The same command resumes.", stop.args[0]) from stop

    @contextlib.contextmanager
    def handling_errors(self) -> Iterator[None]:
        """Adds advice to a divergence. On another error it tries to save a checkpoint first.

        It does not save if the disk has failed, or with several hosts, which must all save at once.
        """
        try:
            yield
        except DivergedError as error:
            step = self.writer.checkpoints.latest_step()
            saved = f"The last good checkpoint is at step {step}." if step else "No checkpoint yet."
            raise DivergedError(
                f"{error} {saved} Lower optimizer.learning_rate or a penalty's weight, or set "
                "optimizer.clip_norm."
            ) from None
        except Exception as error:  # Such as an unreadable image, or no memory to evaluate.
            if not isinstance(error, OSError) and jax.process_count() == 1:
                with contextlib.suppress(Exception):
                    self._save()
            raise
