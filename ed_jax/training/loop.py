"""The training loop."""

import contextlib
import functools
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict

from ed_jax import plots, storage
from ed_jax.data import loading, sources
from ed_jax.training import evaluation, hosts, recorder, run_folder, sharding
from ed_jax.training.checkpoints import saved_steps
from ed_jax.training.experiment import Experiment, build_experiment
from ed_jax.training.metrics import Row
from ed_jax.training.recorder import Interrupted
from ed_jax.training.step import TrainState, init_state, train_step
from ed_jax.training.trained import inherit_variables
from ed_jax.training.window import DivergedError

__all__ = ["DivergedError", "Interrupted", "run_experiment", "train_and_evaluate"]

_SHOWN = ("task_loss", "ed_penalty", "validation_accuracy")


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

    def describe(row: Row, speed: float) -> Row:
        return row | {"examples_per_second": speed * experiment.batch_size}

    with recorder.recording(folder, experiment, state, progress) as run:
        steps = _train(experiment, run.state, run.start)
        scores = run.follow(steps, functools.partial(_scores, experiment), describe, _SHOWN)
        results = _results(experiment, run.state, scores)
        if "interpolation" in results and hosts.is_leader():
            figure = plots.interpolation_figure(results["interpolation"])
            storage.write_whole(folder / "interpolation.png", plots.to_png(figure))
        run.finish(results, plots.training_figure)
        return results


def _first_state(experiment: Experiment, pretrained: bool = True) -> TrainState:
    state = init_state(experiment.plan, jax.random.key(experiment.seed), experiment.example)
    if experiment.start and pretrained:
        return state._replace(variables=experiment.start.fill(state.variables))
    return state


def _train(experiment: Experiment, state: TrainState, start: int) -> recorder.Steps:
    plan = experiment.plan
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
    with contextlib.closing(batches):
        for batch in batches:
            state, metrics = train_step(plan, state, batch, strengths, key)
            yield state, metrics


def _scores(experiment: Experiment, state: TrainState) -> dict[str, Any]:
    splits = experiment.dataset.splits
    watched = {"train": sources.sample(splits["train"], experiment.eval_train_examples)}
    if "validation" in splits:
        watched["validation"] = splits["validation"]
    scores = evaluation.evaluate_splits(experiment, state.variables, watched)
    if not jax.numpy.isfinite(scores["train_loss"]):
        raise DivergedError(f"Training diverged by step {state.step}: the outputs overflow.")
    last = int(state.step) == experiment.steps
    return scores | evaluation.measure(experiment, state.variables, last=last)


def _results(experiment: Experiment, state: TrainState, scores: dict[str, Any]) -> dict[str, Any]:
    """The final scores. Only here are the test sets read."""
    results = {
        "step": experiment.steps,
        **scores,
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
