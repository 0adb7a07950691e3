"""What a supervised run tells its user: its introduction, its metrics and its results' entries."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from ed_jax import plots
from ed_jax.config.keys import Settings
from ed_jax.config.parts import method_entries
from ed_jax.runs.log import Row
from ed_jax.runs.loop import Presentation
from ed_jax.tasks.problem import Problem
from ed_jax.training import scores, step
from ed_jax.training.measurer import PredictorSettings


def build_presentation(
    config: Settings,
    problem: Problem,
    plan: step.StepPlan,
    *,
    has_custom_optimizer: bool,
    notes: Sequence[str],
    complete_row: Callable[[Row, float], Row],
) -> Presentation:
    """Builds the presentation of a run.

    `notes` end its introduction, and `complete_row(row, speed)` adds to each row of its log.
    """
    score = config.eval.score or problem.task.main_score
    batch_shapes = problem.batch_shapes(config.train.batch_size)
    return Presentation(
        introduction="\n".join([*_introduction(config, problem, has_custom_optimizer), *notes]),
        main_score=problem.dataset.main_score,
        metrics=_metric_names(config, problem),
        entries=_result_entries(config, problem),
        shown=("task_loss", "ed_penalty", f"validation_{score}"),
        row=complete_row,
        figure=functools.partial(plots.training_figure, score=score),
        summary=functools.partial(scores.summary, score),
        step_flops=functools.partial(step.step_flops, plan, **batch_shapes),
    )


def _introduction(config: Settings, problem: Problem, has_custom_optimizer: bool) -> list[str]:
    """Returns the lines that are printed before the run: the data's sizes, and any warnings."""
    dataset = problem.dataset
    sizes = ", ".join(f"{len(source):,} {name}" for name, source in dataset.splits.items())
    outputs = "classes" if dataset.class_names and config.task != "regression" else "output(s)"
    lines = [f"Data: {sizes}; {dataset.num_classes} {outputs}.", *dataset.notes, *problem.notes]
    steps = config.train.steps or 0
    if steps * config.train.batch_size < len(dataset.splits["train"]):
        lines.append("The run is too short to see every example; train.epochs sets its length.")
    if config.optimizer.warmup_steps >= steps and not has_custom_optimizer:
        lines.append(
            f"The run ends within its warm-up of {config.optimizer.warmup_steps:,} steps, before "
            "the learning rate has peaked. Lower optimizer.warmup_steps."
        )
    if problem.task.has_hidden_paths:
        lines.append("ED's paths lie between the model's embed and its classify.")
    if problem.absent_tests:
        lines.append(f"Absent test sets: {', '.join(problem.absent_tests)}.")
    return lines


def _metric_names(config: Settings, problem: Problem) -> list[str]:
    dataset = problem.dataset
    names = ["ed"] if config.measure.num_paths else []
    names += [f"{split}_{score}" for split in dataset.splits for score in dataset.scores]
    if problem.extra_tests:
        tests = [*problem.extra_tests, "extra_mean"]
        names += [f"test_{test}_{problem.task.main_score}" for test in tests]
    return names


def _result_entries(config: Settings, problem: Problem) -> dict[str, Any]:
    """Returns the entries of `results.json` that say how its figures were obtained."""
    dataset = problem.dataset
    entries: dict[str, Any] = {}
    if config.measure.predictors != "off":
        entries["predictor_settings"] = dataclasses.asdict(PredictorSettings.of(config))
    entries["extra_tests"] = [name for name, test in problem.extra_tests.items() if test]
    entries["absent_tests"] = problem.absent_tests
    entries["interpolation_steps"] = config.eval.interpolation_steps
    entries["lower_is_better"] = problem.task.is_minimized(dataset.main_score)
    f1_class = dataset.encoding.get("f1_class")
    if "f1" in dataset.scores and f1_class is not None:
        entries["f1_class"] = dataset.class_names[f1_class]
    # An entry that is empty, zero or false is left out.
    return method_entries(config) | {name: value for name, value in entries.items() if value}
