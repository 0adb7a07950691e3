"""What every training loop shares: resuming, logging, saving, progress, and stopping."""

import contextlib
import copy
import dataclasses
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from etils import epath
from matplotlib.figure import Figure
from tqdm.auto import tqdm

from ed_jax import plots, storage
from ed_jax.runs import hosts, run_folder, signals
from ed_jax.runs.averages import DivergedError, MetricAverager, Metrics
from ed_jax.runs.checkpoints import Checkpoints, TrainState, _restore_latest
from ed_jax.runs.metrics import MetricsLog, Row

if TYPE_CHECKING:
    from ed_jax.runs.trainer import Trainer

Steps = Generator[tuple[TrainState, Metrics], None, None]
Scores = dict[str, Any]
Callback = Callable[[int, Row], Any]


class Interrupted(KeyboardInterrupt):
    """A run has saved and stopped, on the signal numbered `signal`."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


@dataclasses.dataclass
class Recorder:
    """A claimed run folder. `state` is the latest one, and `start` the step it resumed from.

    `unreported` is the speed of a step whose row of the log is still to be made. A checkpoint
    keeps it, so that a run which stopped while it evaluated resumes there.
    """

    experiment: "Trainer"
    folder: epath.Path
    state: TrainState
    start: int
    checkpoints: Checkpoints
    log: MetricsLog | None
    window: MetricAverager
    check_folder: Callable[[], None]
    progress: bool
    unreported: float | None = None

    def __post_init__(self) -> None:
        self.step = self.start

    def follow(
        self,
        steps: Steps,
        evaluate: Callable[[TrainState], Scores],
        describe: Callable[[Row, float], Row],
        shown: Sequence[str],
        callbacks: Sequence[Callback] = (),
    ) -> Scores:
        """Takes the remaining steps, and returns the scores of the last state.

        Args:
          steps: yields the state and the metrics after each step.
          evaluate: the scores of a state.
          describe: completes a row of mean metrics, given the steps per second.
          shown: the metrics for the progress bar.
          callbacks: called with each evaluation's step and row. One that returns True ends the run.
        """
        experiment, scores, postfix = self.experiment, {}, {}
        bar = tqdm(initial=self.start, total=experiment.steps, unit="step", **self._bar_options())

        def report(logged: bool = False) -> bool:
            """Logs the step, unless it is. Returns whether to end."""
            assert self.unreported is not None
            row = describe(
                {"step": self.step, **copy.deepcopy(self.window).take()}, self.unreported
            )
            if evaluating := self._due(experiment.eval_every) and bool(callbacks or not logged):
                if self._due(experiment.checkpoint_every):  # Evaluating may take long, or fail.
                    getattr(experiment, "check", lambda state: None)(self.state)
                    self._save()
                scores.update(evaluate(self.state))
                row |= {k: x for k, x in scores.items() if not k.endswith("_examples")}
            if self.log and not logged:
                self.check_folder()
                self.log.write(row)
            postfix.update({k: f"{row[k]:.3g}" for k in shown if k in row})
            bar.set_postfix(postfix, refresh=False)
            if evaluating and self._ended_by(callbacks, row):
                return True
            self.window.take()
            self.unreported = None
            return False

        with contextlib.closing(steps), bar, self._explaining_divergence():
            last = self.log.rows[-1]["step"] if self.log and self.log.rows else 0
            logged = str(self.step) in hosts.gather_text(str(last))
            ended = self.unreported is not None and report(logged)
            if self.log and not ended and self.step < experiment.steps:
                run_folder._set_results_aside(self.folder)
            clock, clock_step = time.perf_counter(), self.step
            for self.state, metrics in () if ended else steps:
                self.step += 1
                self.window.add(self.step, metrics)
                bar.update()
                if self._due(experiment.eval_every) or self._due(experiment.log_every):
                    self.window.settle()
                    self.unreported = (self.step - clock_step) / (time.perf_counter() - clock)
                    if report():
                        break
                    clock, clock_step = time.perf_counter(), self.step
                if self._due(experiment.checkpoint_every):
                    self._save()
                signals.poll()
            self._save()
            self.checkpoints.wait()
        return scores or evaluate(self.state)

    def finish(self, results: Scores, figure: Callable[[list[Row]], Figure]) -> None:
        """Writes the curves, and then `results.json`, which marks the run as finished."""
        self.checkpoints.wait()
        if self.log:
            storage.write_whole(self.folder / "curves.png", plots.to_png(figure(self.log.rows)))
            storage.write_json(self.folder / run_folder.RESULTS_FILE, results)

    def _bar_options(self) -> dict[str, Any]:
        pace = {"mininterval": 0.2 if sys.stderr.isatty() else 10, "maxinterval": 60}
        return {"disable": not self.progress, "dynamic_ncols": True, **pace}

    def _due(self, every: int) -> bool:
        return self.step == self.experiment.steps or (every > 0 and self.step % every == 0)

    def _ended_by(self, callbacks: Sequence[Callback], row: Row) -> bool:
        answers = [callback(self.step, dict(row)) for callback in callbacks]
        end = any(np.asarray(answer).dtype == np.bool_ and np.all(answer) for answer in answers)
        return bool(callbacks) and any(hosts.gather_text("end" * end))

    @contextlib.contextmanager
    def _explaining_divergence(self) -> Iterator[None]:
        try:
            yield
        except DivergedError as error:
            kept = self.checkpoints.latest_step()
            fate = f"The last good checkpoint is at step {kept}." if kept else "No checkpoint yet."
            raise DivergedError(
                f"{error} {fate} Lower optimizer.learning_rate or a penalty's weight, or set "
                "optimizer.clip_norm."
            ) from None

    def _save(self) -> None:
        if self.step == (self.checkpoints.latest_step() or 0):
            return
        self.window.settle()
        if self.log:
            self.check_folder()
            self.log.flush()
        sums = {"sums": dict(self.window.sums), "count": self.window.count}
        self.checkpoints.save(self.step, self.state, sums | {"unreported": self.unreported})


@contextlib.contextmanager
def recording(
    folder: epath.Path, experiment: "Trainer", state: TrainState, progress: bool
) -> Iterator[Recorder]:
    """Claims a folder, and restores its last checkpoint in place of `state` if it has one.

    Within it, a request to stop saves the latest state and raises `Interrupted`.
    """
    progress = progress and hosts.is_leader()
    with contextlib.ExitStack() as stack:
        check = stack.enter_context(run_folder.claim(folder, experiment))
        keep = experiment.checkpoint_keep
        checkpoints, start, state, saved = _restore_latest(folder, keep, state)
        stack.callback(checkpoints.close)
        means, log = MetricAverager(saved.get("sums", {}), saved.get("count", 0)), None
        if hosts.is_leader():
            log = MetricsLog(folder, start, tensorboard=experiment.tensorboard)
            stack.callback(log.close)
        speed = saved.get("unreported")
        if progress and start:
            print(f"Resuming from step {start:,} of {experiment.steps:,}.", flush=True)
        run = Recorder(
            experiment, folder, state, start, checkpoints, log, means, check, progress, speed
        )
        if progress and start < experiment.steps:
            print("Compiling the step, which can take minutes for a large model.", flush=True)
        stack.enter_context(signals.stop_requests())
        try:
            yield run
            signals.poll()
        except signals.StopRequested as stop:
            with run._explaining_divergence():
                run._save()
            checkpoints.wait()
            done = f"Saved step {run.step}" if run.step else "Stopped before the first step"
            raise Interrupted(f"{done}. The same command resumes.", stop.args[0]) from stop
        except Exception as error:  # Such as an unreadable image, or no memory to evaluate.
            if not isinstance(error, DivergedError | OSError) and jax.process_count() == 1:
                with contextlib.suppress(Exception):
                    check()
                    run._save()
            raise
