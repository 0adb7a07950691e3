"""What every training loop shares: resuming, logging, saving, progress, and stopping."""

import contextlib
import dataclasses
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from etils import epath
from matplotlib.figure import Figure
from tqdm.auto import tqdm

from ed_jax import plots, storage
from ed_jax.training import hosts, run_folder, signals
from ed_jax.training.checkpoints import Checkpoints
from ed_jax.training.metrics import MetricsLog, Row
from ed_jax.training.objective import Metrics
from ed_jax.training.step import TrainState
from ed_jax.training.window import DivergedError, Window

Steps = Generator[tuple[TrainState, Metrics], None, None]
Scores = dict[str, Any]


class Interrupted(KeyboardInterrupt):
    """A run has saved and stopped, on the signal numbered `signal`."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


@dataclasses.dataclass
class Recorder:
    """A claimed run folder. `state` is the latest one, and `start` the step it resumed from."""

    experiment: run_folder.Recorded
    folder: epath.Path
    state: TrainState
    start: int
    checkpoints: Checkpoints
    log: MetricsLog | None
    window: Window
    check_folder: Callable[[], None]
    progress: bool

    def follow(
        self,
        steps: Steps,
        evaluate: Callable[[TrainState], Scores],
        describe: Callable[[Row, float], Row],
        shown: Sequence[str],
    ) -> Scores:
        """Takes the remaining steps, and returns the scores of the last state.

        Args:
          steps: yields the state and the metrics after each step.
          evaluate: the scores of a state.
          describe: completes a row of mean metrics, given the steps per second.
          shown: the metrics for the progress bar.
        """
        try:
            scores = self._follow(steps, evaluate, describe, shown)
        except DivergedError as error:
            kept = self.checkpoints.latest_step()
            fate = f"The last good checkpoint is at step {kept}." if kept else "No checkpoint yet."
            raise DivergedError(
                f"{error} {fate} Lower optimizer.learning_rate or a penalty's weight, or set "
                "optimizer.clip_norm."
            ) from None
        return scores or evaluate(self.state)

    def finish(self, results: Scores, figure: Callable[[list[Row]], Figure]) -> None:
        """Writes the curves, and then `results.json`, which marks the run as finished."""
        self.checkpoints.wait()
        if self.log:
            storage.write_whole(self.folder / "curves.png", plots.to_png(figure(self.log.rows)))
            storage.write_json(self.folder / run_folder.RESULTS_FILE, results)

    def _follow(
        self,
        steps: Steps,
        evaluate: Callable[[TrainState], Scores],
        describe: Callable[[Row, float], Row],
        shown: Sequence[str],
    ) -> Scores:
        experiment = self.experiment
        bar = tqdm(
            initial=self.start, total=experiment.steps, unit="step", disable=not self.progress,
            mininterval=0.2 if sys.stderr.isatty() else 10, maxinterval=60, dynamic_ncols=True,
        )  # fmt: skip
        postfix: dict[str, str] = {}
        scores: Scores = {}
        with contextlib.closing(steps), bar, signals.stop_requests() as stop_signal:
            clock, clock_step = time.perf_counter(), self.start
            for step, (state, metrics) in enumerate(steps, self.start + 1):
                self.state = state
                self.window.add(step, metrics)
                bar.update()
                evaluating = self._due(step, experiment.eval_every)
                if evaluating or self._due(step, experiment.log_every):
                    row = {"step": step, **self.window.take()}
                    row = describe(row, (step - clock_step) / (time.perf_counter() - clock))
                    if evaluating:
                        scores = evaluate(self.state)
                        row |= {k: x for k, x in scores.items() if not k.endswith("_examples")}
                    if self.log:
                        self.check_folder()
                        self.log.write(row)
                    postfix |= {k: f"{row[k]:.3g}" for k in shown if k in row}
                    bar.set_postfix(postfix, refresh=False)
                    clock, clock_step = time.perf_counter(), step
                stop = stop_signal(step)
                if stop or self._due(step, experiment.checkpoint_every):
                    self._save(step)
                if stop:
                    self.checkpoints.wait()
                    raise Interrupted(f"Saved step {step}. The same command resumes.", stop)
            self.checkpoints.wait()
        return scores

    def _due(self, step: int, every: int) -> bool:
        return step == self.experiment.steps or (every > 0 and step % every == 0)

    def _save(self, step: int) -> None:
        self.window.settle()
        if self.log:
            self.check_folder()
            self.log.flush()
        self.checkpoints.save(
            step, self.state, {"sums": dict(self.window.sums), "count": self.window.count}
        )


@contextlib.contextmanager
def recording(
    folder: epath.Path, experiment: run_folder.Recorded, state: TrainState, progress: bool
) -> Iterator[Recorder]:
    """Claims a folder, and restores its last checkpoint in place of `state` if it has one."""
    progress = progress and hosts.is_leader()
    with contextlib.ExitStack() as stack:
        check = stack.enter_context(run_folder.claim(folder, experiment))
        checkpoints = Checkpoints(folder, experiment.checkpoint_keep)
        stack.callback(checkpoints.close)
        start, window = checkpoints.latest_step() or 0, Window()
        if start:
            state, saved = checkpoints.restore(start, state)
            window = Window(saved["sums"], saved["count"])
        log = None
        if hosts.is_leader():
            log = MetricsLog(folder, start, tensorboard=experiment.tensorboard)
            stack.callback(log.close)
        if progress and start:
            print(f"Resuming from step {start:,} of {experiment.steps:,}.", flush=True)
        yield Recorder(experiment, folder, state, start, checkpoints, log, window, check, progress)
