"""A run's scores on labelled data, with a confusion matrix and a reliability plot."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy.special
from etils import epath
from matplotlib.figure import Figure

from ed_jax import plots, storage
from ed_jax.config.load import override, resolve
from ed_jax.core.errors import InputError
from ed_jax.data import datasets
from ed_jax.data.loader import example_input
from ed_jax.data.targets import Scaling
from ed_jax.tasks.problem import build_data_spec, is_own_data
from ed_jax.training import scores
from ed_jax.training.trained import TrainedRun

MAX_CLASSES = 2000  # Of a confusion matrix.
_MAX_NAMED = 30


def evaluate_run(
    run: TrainedRun, overrides: Mapping[str, Any], split: str, folder: epath.Path
) -> dict[str, Any]:
    """Scores `data.path` as it lies, or else a split of the run's own data. Writes the report."""
    if other := [key for key in overrides if not key.startswith("data.")]:
        raise InputError(f"{other[0]} cannot change an evaluation; set data.* keys.")
    config = resolve(override(run.config, overrides))
    spec = dataclasses.replace(
        build_data_spec(config, run.pretrained), encoding=json.dumps(run.encoding)
    )
    if "data.path" in overrides:
        spec = dataclasses.replace(
            spec, name=overrides.get("data.name", spec.name * (spec.name != "custom"))
        )
        source, notes = datasets.open_held_out(spec, run.class_names, split)
    else:
        dataset = datasets.load_dataset(spec)
        splits, own = dataset.splits, is_own_data(dataset, run.fingerprint, overrides)
        notes = [f"The {'run' if own else 'data'}'s own {split or 'test'} split is scored."]
        if (split or "test") not in splits:
            raise InputError(f"--split={split} is none of the run's: {', '.join(splits)}.")
        source = splits[split or "test"]
    run.check(example_input([source], run.pipeline)[None], source.describe(0))
    metrics = scores.source_metrics(run.task, run.variables, source, run.pipeline, 64)

    figures, files = {}, {}
    if scaling := Scaling.stored(run.encoding, "targets"):
        actual, predicted = (scaling.undo(metrics["targets"] + x) for x in (0, metrics["errors"]))
        figures["predictions"] = _scatter(actual, predicted, run.class_names)
    elif config.task == "multilabel":
        chosen, actual = metrics["logits"] > 0, metrics["actual"]
        figures["reliability"] = _reliability(
            scipy.special.expit(metrics["logits"]).ravel(),
            actual.ravel(),
            "probability",
            "share that has the label",
        )
        counts = np.stack([(a & b).sum(0) for a in (actual, ~actual) for b in (chosen, ~chosen)], 1)
        kinds = ("true positive", "false negative", "false positive", "true negative")
        files["confusion.csv"] = _counts("label", run.class_names, kinds, counts)
    else:
        right = metrics["actual"] == metrics["predicted"]
        figures["reliability"] = _reliability(
            metrics["confidence"], right, "confidence", "accuracy"
        )
        occur, codes = np.unique([metrics["actual"], metrics["predicted"]], return_inverse=True)
        if len(occur) <= MAX_CLASSES:
            names = [run.output_names[i] for i in occur]
            np.add.at(counts := np.zeros((len(occur),) * 2, int), tuple(codes), 1)
            files["confusion.csv"] = _counts("actual \\ predicted", names, names, counts)
            figures["confusion"] = _confusion(counts, names)
        else:
            notes.append(f"There is no confusion matrix for over {MAX_CLASSES:,} classes.")
    if run.task.num_outputs == len(run.class_names) == 2 and config.task == "classification":
        notes.append(f"F1 is that of the class {run.class_names[run.encoding.get('f1_class', 1)]}.")
    pictures = {f"{name}.png": plots.to_png(figure) for name, figure in figures.items()}
    found = {"step": run.step, "examples": len(source), **run.task.scores(metrics), "notes": notes}
    storage.write_own(folder, {**files, **pictures, "evaluation.json": found})
    return found


def _counts(corner: str, rows: Sequence[str], columns: Sequence[str], counts: np.ndarray) -> str:
    table = [
        [corner, *columns],
        *([name, *row] for name, row in zip(rows, counts.tolist(), strict=True)),
    ]
    return storage.csv_text(table)


def _confusion(counts: np.ndarray, names: Sequence[str]) -> Figure:
    side = 3.5 + 0.25 * min(len(names), _MAX_NAMED)
    figure, (ax,) = plots.new_axes(1, side, side)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    ax.set(xlabel="predicted", ylabel="actual")
    if len(names) <= _MAX_NAMED:
        labels = [plots.literal(name[:24]) for name in names]
        ax.set_xticks(range(len(names)), labels, rotation=90)
        ax.set_yticks(range(len(names)), labels)
        for row, column in np.argwhere(counts):
            color = "white" if shares[row, column] > 0.6 else "black"
            ax.text(
                column,
                row,
                counts[row, column],
                ha="center",
                va="center",
                color=color,
                size="small",
            )
    return figure


def _reliability(
    probabilities: np.ndarray, happened: np.ndarray, xlabel: str, ylabel: str
) -> Figure:
    """In the 15 bins of the calibration error. A dot's area is its bin's share."""
    figure, (ax,) = plots.new_axes(1, 4.4, 4.2)
    _, bins, counts = np.unique(
        np.minimum(15 * probabilities, 14).astype(int), return_inverse=True, return_counts=True
    )
    x, y = (np.bincount(bins, values) / counts for values in (probabilities, happened))
    ax.plot([0, 1], [0, 1], color="0.6", ls="--", lw=1)
    ax.plot(x, y, lw=1)
    ax.scatter(x, y, s=8 + 400 * counts / counts.sum())
    ax.set(xlabel=xlabel, ylabel=ylabel)
    return figure


def _scatter(actual: np.ndarray, predicted: np.ndarray, names: Sequence[str]) -> Figure:
    figure, axes = plots.new_axes(min(len(names), 9), 4.2, 4, columns=3)
    for i, ax in enumerate(axes):
        ax.plot(actual[:, i], predicted[:, i], ".", ms=4, alpha=0.6)
        ax.axline((actual[0, i],) * 2, slope=1, color="0.6", ls="--", lw=1)
        ax.set(xlabel="actual", ylabel="predicted", title=plots.literal(names[i]))
    return figure
