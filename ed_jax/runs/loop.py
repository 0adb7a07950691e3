"""The loop of every kind of training: resume, log, evaluate, save and stop."""

import contextlib
import copy
import sys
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

Steps = Generator[tuple[TrainState, Metrics], None, None]
Scores = dict[str, Any]
Callback = Callable[[int, Row], Any]
Say = Callable[[str], None]
_LEAN_SECONDS = 60


class Interrupted(KeyboardInterrupt):
    """A run has saved and stopped, on the signal numbered `signal`."""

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
      shown: the metrics for the progress bar.
      row: completes a row of the log, given the steps per second.
      figure: the log's curves.
      summary: the results in a line.
      step_flops: a step's arithmetic, which unlike its time is the same on every run.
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
    tested: bool  # Whether `conclude` reads test data.

    def first_state(self, resuming: bool = False, say: Say = ...) -> TrainState:
        """The state before the first step. When `resuming`, only its shapes matter."""

    def train(self, state: TrainState, start: int) -> Steps:
        """Yields the state and the metrics after each remaining step, or rows of them for many."""

    def evaluate(self, state: TrainState, briefly: bool = False) -> Scores:
        """Scores without test data. `briefly`, it only raises for a state not worth saving."""

    def conclude(self, state: TrainState, rows: list[Row], folder: epath.Path) -> Scores:
        """What only `results.json` has, such as the test scores."""


def silent(note: str) -> None:
    """A `Say` that shows nothing."""


def describe_plan(run: Run) -> str:
    """The data, the steps and the parameters, without training."""
    count = _count(jax.eval_shape(lambda: run.first_state(resuming=True)))
    steps, devices = run.record.config.train.steps, len(run.record.devices)
    return (
        f"{run.report.introduction}\nSteps: {steps:,}. Parameters: {count:,}. Devices: {devices}."
    )


def launch(
    run: Run, workdir: storage.PathLike | None, progress: bool, callbacks: Sequence[Callback] = ()
) -> Scores:
    """Says where the run is stored, by default under `runs/`, and follows it."""

    def say(note: str) -> None:
        if note and progress and hosts.is_leader():
            print(note, flush=True)

    folder, note = (storage.as_path(workdir), "") if workdir else default_workdir(run.record)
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
    state = run.first_state(folder.is_dir() and bool(saved_steps(folder)), say)
    with contextlib.ExitStack() as stack:
        loop = _Loop(run, folder, state, callbacks, stack, lean, kept)
        with signals.stop_requests(), loop.saving_if_cut_short():
            scores = loop.take_steps(progress and hosts.is_leader())
            rows = loop.log.rows if loop.log else []
            results = {"step": loop.step, **scores, **run.conclude(loop.state, rows, folder)}
            results |= run.report.entries | {"parameters": _count(loop.state)}
            if loop.log and not lean:
                storage.write_whole(folder / "curves.png", plots.to_png(run.report.figure(rows)))
            if loop.log:  # `results.json` comes last, as it marks the run as finished.
                storage.write_json(folder / RESULTS_FILE, results)
            signals.poll()
    return results


def _count(state: TrainState) -> int:
    return sum(x.size for x in jax.tree.leaves(state.variables["params"]))


class _Loop:
    """A claimed folder, at its last checkpoint.

    `unreported` is the speed of a step whose row of the log is still to be made. A checkpoint
    keeps it, so that a run which stopped while it evaluated resumes there.
    """

    def __init__(
        self,
        run: Run,
        folder: epath.Path,
        state: TrainState,
        callbacks: Sequence[Callback],
        stack: contextlib.ExitStack,
        lean: bool,
        kept: bool,
    ) -> None:
        self.run, self.folder, self.callbacks = run, folder, callbacks
        self.config, self.scores = run.record.config, Scores()
        self.lean, self.kept, self.saved_at = lean, kept, time.monotonic()
        self.check_folder = stack.enter_context(claim(folder, run.record))
        restored = restore_latest(folder, self.config.checkpoint.keep, state)
        self.checkpoints, self.step, self.state, saved = restored
        stack.callback(self.checkpoints.close)
        self.window = MetricAverager(saved.get("sums", {}), saved.get("count", 0))
        self.unreported: float | None = saved.get("unreported")
        self.log = None
        if hosts.is_leader():
            self.log = MetricsLog(folder, self.step, tensorboard=self.config.log.tensorboard)
            stack.callback(self.log.close)

    def take_steps(self, progress: bool) -> Scores:
        """Takes the remaining steps, and returns the scores of the last state."""
        config, steps = self.config, self.run.train(self.state, self.step)
        with contextlib.closing(steps), self._bar(progress) as self.bar:
            last = self.log.rows[-1]["step"] if self.log and self.log.rows else 0
            logged = str(self.step) in hosts.gather_text(str(last))
            ended = self.unreported is not None and self._report(self.unreported, logged)
            if self.log and not ended and self.step < config.train.steps:
                set_results_aside(self.folder)
            clock, clock_step = time.perf_counter(), self.step
            for self.state, metrics in () if ended else steps:
                self.step += (count := np.size(next(iter(metrics.values()))))
                self.window.add(self.step, metrics)
                self.bar.update(count)
                if self._due(config.eval.every) or self._due(config.log.every):
                    self.window.settle()
                    if self._report((self.step - clock_step) / (time.perf_counter() - clock)):
                        break
                    clock, clock_step = time.perf_counter(), self.step
                if self._saves():
                    self._save()
                signals.poll()
            if self.kept:
                self._save()
            self.checkpoints.wait()
        return self.scores or self.run.evaluate(self.state)

    def _report(self, speed: float, logged: bool = False) -> bool:
        """Evaluates if that is due, and logs the step unless it is. Returns whether to end."""
        self.unreported, report = speed, self.run.report
        row = report.row({"step": self.step, **copy.deepcopy(self.window).take()}, speed)
        if evaluating := self._due(self.config.eval.every) and bool(self.callbacks or not logged):
            if self._saves():  # Evaluating may take long, or fail.
                self.run.evaluate(self.state, briefly=True)
                self._save()
            self.scores |= self.run.evaluate(self.state)
            row |= {k: x for k, x in self.scores.items() if not k.endswith("_examples")}
        if self.log and not logged:
            self.check_folder()
            self.log.write(row)
        shown = self.scores | row
        self.bar.set_postfix({k: f"{shown[k]:.3g}" for k in report.shown if k in shown}, False)
        if evaluating and self._ended_by_a_callback(row):
            return True
        self.window.take()
        self.unreported = None
        return False

    def _due(self, every: int) -> bool:
        return self.step == self.config.train.steps or (every > 0 and self.step % every == 0)

    def _saves(self) -> bool:
        worth = not self.lean or time.monotonic() - self.saved_at > _LEAN_SECONDS
        return worth and self._due(self.config.checkpoint.every)

    def _ended_by_a_callback(self, row: Row) -> bool:
        answers = [callback(self.step, dict(row)) for callback in self.callbacks]
        end = any(np.asarray(answer).dtype == np.bool_ and np.all(answer) for answer in answers)
        return bool(self.callbacks) and any(hosts.gather_text("end" * end))

    def _save(self) -> None:
        if self.step == (self.checkpoints.latest_step() or 0):
            return
        self.window.settle()
        if self.log:
            self.check_folder()
            self.log.flush()
        sums = {"sums": dict(self.window.sums), "count": self.window.count}
        state = jax.device_get(self.state) if self.lean else self.state  # In half the time.
        self.checkpoints.save(self.step, state, sums | {"unreported": self.unreported})
        self.saved_at = time.monotonic()

    def _bar(self, shown: bool) -> tqdm:
        total = self.config.train.steps
        if shown and self.step:
            print(f"Resuming from step {self.step:,} of {total:,}.", flush=True)
        if shown and self.step < total:
            print("Compiling the step, which can take minutes for a large model.", flush=True)
        pace = {"mininterval": 0.2 if sys.stderr.isatty() else 10, "maxinterval": 60}
        return tqdm(
            initial=self.step,
            total=total,
            unit="step",
            disable=not shown,
            dynamic_ncols=True,
            **pace,
        )

    @contextlib.contextmanager
    def saving_if_cut_short(self) -> Iterator[None]:
        """Saves on a request to stop, and on an error that is not the state's or the disk's."""
        try:
            try:
                yield
            except signals.StopRequested as stop:
                self._save()
                self.checkpoints.wait()
                done = f"Saved step {self.step}" if self.step else "Stopped before the first step"
                raise Interrupted(f"{done}. The same command resumes.", stop.args[0]) from stop
        except DivergedError as error:
            kept = self.checkpoints.latest_step()
            fate = f"The last good checkpoint is at step {kept}." if kept else "No checkpoint yet."
            raise DivergedError(
                f"{error} {fate} Lower optimizer.learning_rate or a penalty's weight, or set "
                "optimizer.clip_norm."
            ) from None
        except Exception as error:  # Such as an unreadable image, or no memory to evaluate.
            if not isinstance(error, OSError) and jax.process_count() == 1:
                with contextlib.suppress(Exception):
                    self._save()
            raise
