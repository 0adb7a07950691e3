"""Scores a run on labelled data, with a confusion matrix and a reliability plot."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.special
from etils import epath
from matplotlib.figure import Figure

from ed_jax import plots, storage
from ed_jax.config.load import override, resolve
from ed_jax.core.errors import InputError
from ed_jax.data import datasets
from ed_jax.data.loader import example_input
from ed_jax.data.sources import Source
from ed_jax.data.targets import Scaling
from ed_jax.tasks.problem import build_data_spec, is_own_data
from ed_jax.training import scores
from ed_jax.training.trained import TrainedRun

MAX_CLASSES = 2000  # With more classes than this, there is no confusion matrix.
_MAX_NAMED_CLASSES = 30  # With more, its plot shows neither names nor counts.
_MAX_PLOTTED_TARGETS = 9
_ROWS_PER_DEVICE = 64
_RELIABILITY_BINS = 15  # The calibration error has the same bins.

Metrics = Mapping[str, np.ndarray]  # Arrays with a row for each example.


class _Details(NamedTuple):
    """What an evaluation shows beside its scores, which depends on the kind of task."""

    figures: dict[str, Figure]  # Each is under its file's stem.
    confusion_csv: str | None = None
    notes: tuple[str, ...] = ()


def evaluate_run(
    run: TrainedRun, overrides: Mapping[str, Any], split: str, folder: epath.Path
) -> dict[str, Any]:
    """Scores a run, writes the report to `folder`, and returns the content of `evaluation.json`.

    If `overrides` has `data.path`, that data is scored as it lies. Otherwise a split of the run's
    own data is scored.
    """
    if other_keys := [key for key in overrides if not key.startswith("data.")]:
        raise InputError(f"{other_keys[0]} cannot change an evaluation; set data.* keys.")
    config = resolve(override(run.config, overrides))
    source, notes = _open_split(run, config, overrides, split)
    run.check(example_input([source], run.pipeline)[None], source.describe(0))
    metrics = scores.source_metrics(
        run.task, run.variables, source, run.pipeline, _ROWS_PER_DEVICE, run.temperature
    )

    if scaling := Scaling.stored(run.encoding, "targets"):
        details = _regression_details(metrics, scaling, run.class_names)
    elif config.task == "multilabel":
        details = _multilabel_details(metrics, run.class_names)
    else:
        details = _classification_details(metrics, run.output_names)
    notes.extend(details.notes)
    has_two_classes = run.task.num_outputs == len(run.class_names) == 2
    if has_two_classes and config.task == "classification":
        positive_class = run.class_names[run.encoding.get("f1_class", 1)]
        notes.append(f"F1 is that of the class {positive_class}.")

    summary = {
        "step": run.step,
        "examples": len(source),
        **run.task.scores(metrics),
        "notes": notes,
    }
    _write_report(folder, summary, details)
    return summary


def _open_split(
    run: TrainedRun, config: Any, overrides: Mapping[str, Any], split: str
) -> tuple[Source, list[str]]:
    """Opens the examples to score, encoded as the run's were, and returns notes on them too."""
    spec = build_data_spec(config, run.pretrained)
    spec = dataclasses.replace(spec, encoding=json.dumps(run.encoding))
    if "data.path" in overrides:
        # `custom` stands for data that was passed in Python, and so says nothing about a path.
        default_name = "" if spec.name == "custom" else spec.name
        spec = dataclasses.replace(spec, name=overrides.get("data.name", default_name))
        return datasets.open_held_out(spec, run.class_names, split)

    dataset = datasets.load_dataset(spec)
    owner = "run" if is_own_data(dataset, run.fingerprint, overrides) else "data"
    split = split or "test"
    if split not in dataset.splits:
        raise InputError(f"--split={split} is none of the run's: {', '.join(dataset.splits)}.")
    return dataset.splits[split], [f"The {owner}'s own {split} split is scored."]


def _write_report(folder: epath.Path, summary: dict[str, Any], details: _Details) -> None:
    files: dict[str, Any] = {}
    if details.confusion_csv is not None:
        files["confusion.csv"] = details.confusion_csv
    for name, figure in details.figures.items():
        files[f"{name}.png"] = plots.to_png(figure)
    files["evaluation.json"] = summary
    storage.write_own(folder, files)


def _regression_details(metrics: Metrics, scaling: Scaling, names: Sequence[str]) -> _Details:
    actual = scaling.undo(metrics["targets"])
    predicted = scaling.undo(metrics["targets"] + metrics["errors"])
    return _Details({"predictions": _plot_predictions(actual, predicted, names)})


def _multilabel_details(metrics: Metrics, names: Sequence[str]) -> _Details:
    actual = metrics["actual"]
    predicted = metrics["logits"] > 0
    probabilities = scipy.special.expit(metrics["logits"])
    reliability = _plot_reliability(
        probabilities.ravel(), actual.ravel(), "probability", "share that has the label"
    )
    outcomes = {
        "true positive": actual & predicted,
        "false negative": actual & ~predicted,
        "false positive": ~actual & predicted,
        "true negative": ~actual & ~predicted,
    }
    counts = np.stack([outcome.sum(axis=0) for outcome in outcomes.values()], axis=1)
    confusion_csv = _counts_as_csv("label", names, list(outcomes), counts)
    return _Details({"reliability": reliability}, confusion_csv)


def _classification_details(metrics: Metrics, output_names: Sequence[str]) -> _Details:
    actual = metrics["actual"]
    predicted = metrics["predicted"]
    is_correct = actual == predicted
    confidence = metrics["scaled_confidence"]  # It is that of `predict`.
    reliability = _plot_reliability(confidence, is_correct, "confidence", "accuracy")

    # The matrix has only the classes that occur, as a label or as a prediction.
    classes, (rows, columns) = np.unique([actual, predicted], return_inverse=True)
    if len(classes) > MAX_CLASSES:
        note = f"There is no confusion matrix for over {MAX_CLASSES:,} classes."
        return _Details({"reliability": reliability}, notes=(note,))
    names = [output_names[i] for i in classes]
    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, (rows, columns), 1)
    figures = {"reliability": reliability, "confusion": _plot_confusion(counts, names)}
    return _Details(figures, _counts_as_csv("actual \\ predicted", names, names, counts))


def _counts_as_csv(
    corner: str, row_names: Sequence[str], column_names: Sequence[str], counts: np.ndarray
) -> str:
    header = [corner, *column_names]
    rows = [[name, *row] for name, row in zip(row_names, counts.tolist(), strict=True)]
    return storage.csv_text([header, *rows])


def _plot_confusion(counts: np.ndarray, names: Sequence[str]) -> Figure:
    """Plots a confusion matrix, in which a cell's shade is its share of its row."""
    side = 3.5 + 0.25 * min(len(names), _MAX_NAMED_CLASSES)
    figure, (ax,) = plots.new_axes(1, side, side)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    ax.set(xlabel="predicted", ylabel="actual")
    if len(names) <= _MAX_NAMED_CLASSES:
        labels = [plots.literal(name[:24]) for name in names]
        ax.set_xticks(range(len(names)), labels, rotation=90)
        ax.set_yticks(range(len(names)), labels)
        for row, column in np.argwhere(counts):
            count = counts[row, column]
            color = "white" if shares[row, column] > 0.6 else "black"
            ax.text(column, row, count, ha="center", va="center", color=color, size="small")
    return figure


def _plot_reliability(
    probabilities: np.ndarray, happened: np.ndarray, xlabel: str, ylabel: str
) -> Figure:
    """Plots how often an event happened against its predicted probability, in bins.

    A dot's area shows its bin's share of the examples.
    """
    figure, (ax,) = plots.new_axes(1, 4.4, 4.2)
    bins = np.minimum(_RELIABILITY_BINS * probabilities, _RELIABILITY_BINS - 1).astype(int)
    # The bins are numbered again, without the empty ones.
    _, filled_bins, counts = np.unique(bins, return_inverse=True, return_counts=True)
    mean_probabilities = np.bincount(filled_bins, probabilities) / counts
    frequencies = np.bincount(filled_bins, happened) / counts
    ax.plot([0, 1], [0, 1], color="0.6", ls="--", lw=1)
    ax.plot(mean_probabilities, frequencies, lw=1)
    ax.scatter(mean_probabilities, frequencies, s=8 + 400 * counts / counts.sum())
    ax.set(xlabel=xlabel, ylabel=ylabel)
    return figure


def _plot_predictions(actual: np.ndarray, predicted: np.ndarray, names: Sequence[str]) -> Figure:
    """Plots predicted against actual values, with a panel for each of the first targets."""
    figure, axes = plots.new_axes(min(len(names), _MAX_PLOTTED_TARGETS), 4.2, 4, columns=3)
    for i, ax in enumerate(axes):
        ax.plot(actual[:, i], predicted[:, i], ".", ms=4, alpha=0.6)
        ax.axline((actual[0, i], actual[0, i]), slope=1, color="0.6", ls="--", lw=1)
        ax.set(xlabel="actual", ylabel="predicted", title=plots.literal(names[i]))
    return figure
