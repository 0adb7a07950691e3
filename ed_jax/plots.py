"""Plots. Each function draws on given axes, or on new ones, and returns them."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

Rows = Sequence[Mapping[str, Any]]


def new_axes(count: int = 1, width: float = 4.2, height: float = 3.4) -> tuple[Figure, list[Axes]]:
    """A row of axes, on a figure that needs no display."""
    figure = Figure(figsize=(count * width, height), layout="constrained")
    axes = list(figure.subplots(1, count, squeeze=False)[0])
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def to_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()


def literal(text: str) -> str:
    """Text that matplotlib shows as it is: not as mathematics, and not hidden from a legend."""
    return ("\u200b" if text.startswith("_") else "") + text.replace("$", r"\$")


def plot_metric(rows: Rows, name: str, *, ax: Axes | None = None, **style: Any) -> Axes:
    """One metric of `metrics.jsonl` over the steps, in a band of its standard error if logged."""
    ax = ax or new_axes()[1][0]
    logged = [row for row in rows if row.get(name) is not None]
    if logged:
        steps, values = [row["step"] for row in logged], np.array([row[name] for row in logged])
        style = {"label": name.replace("_", " "), "marker": "." if len(logged) < 30 else ""} | style
        (line,) = ax.plot(steps, values, **style)
        errors = np.array([row.get(f"{name}_stderr") or 0 for row in logged])
        if errors.any():
            ax.fill_between(
                steps, values - errors, values + errors, color=line.get_color(), alpha=0.2, lw=0
            )
        ax.legend(frameon=False)
    ax.set_xlabel("step")
    return ax


def training_figure(rows: Rows) -> Figure:
    """A run's loss, accuracy and ED."""
    panels = {
        "Loss": {
            "task_loss": "training batches",
            "train_loss": "train",
            "validation_loss": "validation",
        },
        "Accuracy": {
            "accuracy": "training batches",
            "train_accuracy": "train",
            "validation_accuracy": "validation",
        },
        "Effective degree": {"ed_penalty": "penalty", "ed": "measured"},
    }
    figure, axes = new_axes(len(panels))
    for ax, (title, labels) in zip(axes, panels.items(), strict=True):
        for (name, label), color in zip(labels.items(), ("0.65", "C0", "C1"), strict=False):
            plot_metric(rows, name, ax=ax, label=label, color=color)
        ax.set_title(title)
    return figure


def plot_path_outputs(
    alphas: ArrayLike, outputs: ArrayLike, names: Mapping[int, str], *, ax: Axes | None = None
) -> Axes:
    """A model's outputs `[r, C]` along a path: the named ones in colour, and the rest in grey."""
    ax = ax or new_axes()[1][0]
    values = np.asarray(outputs)
    ax.plot(alphas, np.delete(values, list(names), axis=1), color="0.7", lw=1)
    for column, name in names.items():
        ax.plot(alphas, values[:, column], lw=2, label=literal(name))
    ax.legend(frameon=False)
    ax.set_xlabel("α")
    return ax
