"""The training loop."""

import contextlib
import dataclasses
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict
from tqdm.auto import tqdm

from ed_jax import plots, storage
from ed_jax.data import loading, sources
from ed_jax.training import evaluation, hosts, run_folder, sharding, signals
from ed_jax.training.checkpoints import Checkpoints, saved_steps
from ed_jax.training.experiment import Experiment, build_experiment
from ed_jax.training.metrics import MetricsLog
from ed_jax.training.step import TrainState, init_state, train_step
from ed_jax.training.trained import inherit_variables
from ed_jax.training.window import DivergedError, Window

__all__ = ["DivergedError", "Interrupted", "run_experiment", "train_and_evaluate"]


class Interrupted(KeyboardInterrupt):
    """A run has saved and stopped, on the signal numbered `signal`."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


def train_and_evaluate(
    config: ConfigDict, workdir: storage.PathLike | None = None, *, progress: bool = True
) -> dict[str, Any]:
    """Trains, or resumes, the experiment that a config describes.

    Args:
      config: from `load_config`.
      workdir: the run folder, local or `gs://`; by default one under `runs/`.
      progress: whether to print the folder and the data's sizes, and show a progress bar.

    Returns:
      The content of `results.json`.

    Raises:
      InputError: for a bad setting, bad data, or a folder that is not this run's.
      DivergedError: for a loss that is not finite.
      Interrupted: after saving, on SIGTERM or Ctrl-C.
    """
    experiment = hosts.together(lambda: build_experiment(config))
    folder = storage.as_path(workdir) if workdir else run_folder.default_workdir(experiment)
    if progress and hosts.is_leader():
        dataset = experiment.dataset
        sizes = ", ".join(f"{len(source):,} {name}" for name, source in dataset.splits.items())
        print(f"Run folder: {folder}", flush=True)
        print(f"Data: {sizes}; {dataset.num_classes} classes.", *dataset.notes, flush=True)
        if experiment.absent_tests:
            print(f"Absent test sets: {', '.join(experiment.absent_tests)}.", flush=True)
    return run_experiment(experiment, folder, progress=progress)


def run_experiment(
    experiment: Experiment, folder: epath.Path, *, progress: bool = True
) -> dict[str, Any]:
    """`train_and_evaluate`, for an experiment that is already built."""
    resuming = folder.is_dir() and bool(saved_steps(folder))
    state = _first_state(experiment, pretrained=not resuming)
    if experiment.init_from and not resuming:
        state = state._replace(variables=inherit_variables(experiment.init_from, state.variables))

    with contextlib.ExitStack() as stack:
        check_folder = stack.enter_context(run_folder.claim(folder, experiment))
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

        run = _Run(experiment, checkpoints, log, window, check_folder)
        try:
            state = run.train(state, start, progress and hosts.is_leader())
        except DivergedError as error:
            kept = checkpoints.latest_step()
            fate = f"The last good checkpoint is at step {kept}." if kept else "No checkpoint yet."
            raise DivergedError(
                f"{error} {fate} Lower optimizer.learning_rate or a penalty's weight, or set "
                "optimizer.clip_norm."
            ) from None
        results = run.results(state)
        checkpoints.wait()
        if log:
            storage.write_whole(
                folder / "curves.png", plots.to_png(plots.training_figure(log.rows))
            )
            if "interpolation" in results:
                figure = plots.interpolation_figure(results["interpolation"])
                storage.write_whole(folder / "interpolation.png", plots.to_png(figure))
            storage.write_json(folder / run_folder.RESULTS_FILE, results)
        return results


def _first_state(experiment: Experiment, pretrained: bool = True) -> TrainState:
    state = init_state(experiment.plan, jax.random.key(experiment.seed), experiment.example)
    if experiment.start and pretrained:
        return state._replace(variables=experiment.start.fill(state.variables))
    return state


@dataclasses.dataclass
class _Run:
    experiment: Experiment
    checkpoints: Checkpoints
    log: MetricsLog | None
    window: Window
    check_folder: Callable[[], None]
    final_scores: dict[str, Any] | None = None

    def train(self, state: TrainState, start: int, progress: bool) -> TrainState:
        experiment, plan = self.experiment, self.experiment.plan
        strengths = sharding.replicate(experiment.strengths, plan.mesh)
        seed_key = jax.random.fold_in(jax.random.key(experiment.seed), 1)
        key = jax.random.wrap_key_data(sharding.replicate(jax.random.key_data(seed_key), plan.mesh))
        batches = loading.train_batches(
            experiment.dataset.splits["train"],
            experiment.pipeline,
            sharding.by_row(plan.mesh),
            batch_size=experiment.batch_size,
            seed=experiment.seed,
            steps=range(start, experiment.steps),
            num_workers=experiment.workers,
        )
        bar = tqdm(
            initial=start, total=experiment.steps, unit="step", disable=not progress,
            mininterval=0.2 if sys.stderr.isatty() else 10, maxinterval=60, dynamic_ncols=True,
        )  # fmt: skip
        shown: dict[str, str] = {}
        with contextlib.closing(batches), bar, signals.stop_requests() as stop_signal:
            clock, clock_step = time.perf_counter(), start
            for step, batch in enumerate(batches, start + 1):
                state, metrics = train_step(plan, state, batch, strengths, key)
                self.window.add(step, metrics)
                bar.update()
                if self._due(step, experiment.log_every) or self._due(step, experiment.eval_every):
                    row = {"step": step, **self.window.take()}
                    examples = (step - clock_step) * experiment.batch_size
                    row["examples_per_second"] = examples / (time.perf_counter() - clock)
                    self._log(row, state)
                    shown |= {k: f"{row[k]:.3g}" for k in _SHOWN if k in row}
                    bar.set_postfix(shown, refresh=False)
                    clock, clock_step = time.perf_counter(), step
                stop = stop_signal(step)
                if stop or self._due(step, experiment.checkpoint_every):
                    self._save(step, state)
                if stop:
                    self.checkpoints.wait()
                    raise Interrupted(f"Saved step {step}. The same command resumes.", stop)
            self.checkpoints.wait()
        return state

    def results(self, state: TrainState) -> dict[str, Any]:
        """The final scores. Only here are the test sets read."""
        experiment = self.experiment
        results = {
            "step": experiment.steps,
            **(self.final_scores or self._scores(state)),
            **evaluation.evaluate_tests(experiment, state.variables),
            **experiment.reporting,
            "parameters": sum(x.size for x in jax.tree.leaves(state.variables["params"])),
        }
        if "f1" in experiment.dataset.scores:
            results["majority_class"] = evaluation.majority_scores(experiment)
        if experiment.interpolation_steps:
            first = _first_state(experiment).variables
            results["interpolation"] = evaluation.along_interpolation(
                experiment, first, state.variables
            )
        return results

    def _due(self, step: int, every: int) -> bool:
        return step == self.experiment.steps or (every > 0 and step % every == 0)

    def _scores(self, state: TrainState) -> dict[str, Any]:
        experiment, splits = self.experiment, self.experiment.dataset.splits
        watched = {"train": sources.sample(splits["train"], experiment.eval_train_examples)}
        if "validation" in splits:
            watched["validation"] = splits["validation"]
        scores = evaluation.evaluate_splits(experiment, state.variables, watched)
        if not jax.numpy.isfinite(scores["train_loss"]):
            raise DivergedError(f"Training diverged by step {state.step}: the outputs overflow.")
        last = int(state.step) == experiment.steps
        return scores | evaluation.measure(experiment, state.variables, last=last)

    def _log(self, row: dict[str, Any], state: TrainState) -> None:
        if self._due(row["step"], self.experiment.eval_every):
            scores = self._scores(state)
            row |= {name: x for name, x in scores.items() if not name.endswith("_examples")}
            if row["step"] == self.experiment.steps:
                self.final_scores = scores
        if self.log:
            self.check_folder()
            self.log.write(row)

    def _save(self, step: int, state: TrainState) -> None:
        self.window.settle()
        if self.log:
            self.check_folder()
            self.log.flush()
        self.checkpoints.save(
            step, state, {"sums": dict(self.window.sums), "count": self.window.count}
        )


_SHOWN = ("task_loss", "ed_penalty", "validation_accuracy")
