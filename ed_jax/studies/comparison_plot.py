"""The plot of a comparison's trials, drawn from its `comparison.json`."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from ed_jax import plots
from ed_jax.studies.comparison_content import Comparison, Row, Trial
from ed_jax.studies.formatting import title, unit


def figure(comparison: Comparison) -> Figure:
    """Plots each trial's validation score against its strength, darker at a higher rate."""
    score = comparison["score"]
    rows = [row for row in comparison["rows"] if row["trials"]]
    rates = [_shade(trial) for row in rows for trial in row["trials"]]
    norm = LogNorm(min(rates) / 1.1, max(rates) * 1.1)
    fig, axes = plots.new_axes(len(rows), 3.2, 3.0, columns=4)
    for ax, row in zip(axes, rows, strict=True):
        ax.set(xscale="log", xlabel=row["key"], title=plots.literal(row["title"]))
        ax.xaxis.set_major_formatter("{x:g}")
        ax.xaxis.set_minor_locator(NullLocator())
        ax.sharey(axes[0])
        dots = _draw_trials(ax, row, unit(score), norm)
    if len(set(rates)) > 1:
        fig.colorbar(dots, ax=axes, label="learning rate", format="{x:g}", aspect=40)
    axes[0].set_ylabel(title(f"validation_{score}"))
    return fig


def _draw_trials(ax: Axes, row: Row, scale: float, norm: LogNorm) -> PathCollection:
    """Draws finished trials as dots, chosen ones as stars, and diverged ones as crosses below."""

    def scatter(trials: Sequence[Trial], marker: str, size: float) -> PathCollection:
        strengths = np.array([trial["strength"] for trial in trials])
        scores = scale * np.array([trial["score"] for trial in trials])
        shades = [_shade(trial) for trial in trials]
        return ax.scatter(
            strengths, scores, size, shades, marker=marker, cmap="viridis_r", norm=norm
        )

    finished = [trial for trial in row["trials"] if trial["score"] is not None]
    scatter(finished, "o", 20)
    stars = scatter([trial for trial in finished if _is_chosen(trial, row)], "*", 150)
    diverged = np.array([trial["strength"] for trial in row["trials"] if trial["score"] is None])
    heights = np.full(len(diverged), 0.04)
    ax.plot(diverged, heights, "x", color="C3", transform=ax.get_xaxis_transform())
    return stars


def _shade(trial: Trial) -> float:
    """Trials with a user's optimizer have no learning rate, and all get one shade."""
    return trial["learning_rate"] or 1


def _is_chosen(trial: Trial, row: Row) -> bool:
    if not row["choices"]:
        return False
    choice = row["choices"][trial["fold"]]
    same_strength = trial["strength"] == choice["strength"]
    return same_strength and trial["learning_rate"] == choice["learning_rate"]
