"""The released functions that score an `Experiment`, or a released `Task`."""

from collections.abc import Sequence
from typing import Any

from ed_jax._compat.tasks import _current
from ed_jax.tasks import classification
from ed_jax.training import _evaluation, _predictors


def evaluate(
    task: Any,
    variables: Any,
    batches: Any,
    *,
    scores: Sequence[str] = ("accuracy", "loss"),
    groups: Any = (),
) -> dict[str, Any]:
    """The `scores` and the number of `examples`, over masked batches."""
    metrics = _evaluation.example_metrics(task := _current(task), variables, batches, groups)
    return _evaluation.summarize(task, metrics, scores)


def evaluate_splits(experiment: Any, variables: Any, splits: Any) -> dict[str, Any]:
    """Scores under names such as `validation_accuracy`."""
    return experiment._current().evaluate(variables, splits)


def evaluate_tests(experiment: Any, variables: Any) -> dict[str, Any]:
    """The scores on every test set."""
    return experiment._current().test_scores(variables)


def majority_scores(experiment: Any) -> dict[str, float]:
    """The test scores of always naming the most frequent training class."""
    return classification.majority_scores(experiment.dataset)


def along_interpolation(experiment: Any, first: Any, last: Any) -> list[dict[str, Any]]:
    """The held-out scores of blends of two sets of variables."""
    return experiment._current().along_interpolation(first, last)


def measure(experiment: Any, variables: Any, *, last: bool = True) -> dict[str, float]:
    """ED, and the rival predictors if they are due."""
    return experiment._current().measured(variables, last)


def all_predictors(
    task: Any, variables: Any, data: Any, estimate: Any, rivals: Any, **options: Any
) -> dict[str, float]:
    """ED's four forms and every rival, with standard errors."""
    return _predictors.all_predictors(_current(task), variables, data, estimate, rivals, **options)
