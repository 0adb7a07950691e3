"""A report's figures, as SVG in which text stays text."""

import base64
import io
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from ed_jax import plots
from ed_jax.core.measuring.estimate import EDByClass, EDEstimate
from ed_jax.reporting.reading import Reading, ShownPath

COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#475569")
MAX_CLASSES = 20  # The most that the heat map of `classes` can show.
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ed",
    "text.usetex": False,
    "font.size": 10.5,
    "axes.edgecolor": "#94a3b8",
    "axes.prop_cycle": cycler(color=COLOURS),
    "xtick.color": "#475569",
    "ytick.color": "#475569",
    "axes.labelcolor": "#475569",
}


def address(figure: Figure) -> str:
    """Encodes a figure as a data URL, for the `src` of an image."""
    file = io.BytesIO()
    with warnings.catch_warnings():  # The browser draws the text, in its own fonts.
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(file, format="svg", dpi=144, metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"


def _short(name: str, max_length: int = 18) -> str:
    """Drops a name's unprintable characters, and cuts out its middle if it is too long."""
    printable = "".join(filter(str.isprintable, str(name)))
    if len(printable) <= max_length:
        return printable
    half = max_length // 2
    return f"{printable[:half]}…{printable[-(half - 1) :]}"


def spectra(readings: Sequence[Reading]) -> Figure:
    """Draws each model's spectrum. A single model's is drawn beside that of a linear model."""
    figure, (ax,) = plots.new_axes(1, 4.8, 3.5)
    for reading in readings:
        plots.plot_spectrum(reading.estimate, label=_short(reading.name, 30), ax=ax)
    if len(readings) == 1:
        (reading,) = readings
        if reading.linear and reading.linear.spectrum[1:].any():
            _add_linear_spectrum(reading.linear, reading.estimate, ax)
    ax.set_ylabel("mean size of the coefficient")
    return figure


def _add_linear_spectrum(linear: EDEstimate, model: EDEstimate, ax: Axes) -> None:
    # The linear model's spectrum falls much further, so the model's own sets the axis' range.
    bottom = min(ax.get_ylim()[0], float(model.spectrum[1:].max()) / 100)
    sizes = np.asarray(linear.spectrum[1:])
    ax.plot(1 + np.arange(len(sizes)), sizes, ".--", color="#94a3b8", label="linear model")
    ax.set_ylim(bottom=bottom)
    ax.legend(frameon=False)


def history(readings: Sequence[Reading]) -> Figure:
    """Draws each model's ED over training."""
    figure, (ax,) = plots.new_axes(1, 4.8, 3.5)
    for reading in readings:
        plots.plot_ed(reading.history, label=plots.literal(_short(reading.name, 30)), ax=ax)
    return figure


def layers(reading: Reading) -> Figure:
    """Draws a bar for the ED of each of a model's outputs, with its standard error."""
    names = list(reading.layers)
    figure, (ax,) = plots.new_axes(1, 4.8, max(1.2 + 0.24 * len(names), 3.5))
    means = [float(estimate.mean) for estimate in reading.layers.values()]
    errors = [float(estimate.stderr) for estimate in reading.layers.values()]
    ax.barh(range(len(names)), means, 0.6, xerr=np.nan_to_num(errors, posinf=0))
    ax.set_yticks(range(len(names)), [plots.literal(_short(name)) for name in names])
    ax.invert_yaxis()
    ax.set_xlabel("ED")
    return figure


def classes(table: EDByClass) -> Figure:
    """Draws a heat map of the ED between each two classes, blank where no path joins them."""
    figure, (ax,) = plots.new_axes(1, 4.8, 3.9)
    count = len(table.classes)
    lower_triangle = np.where(np.tri(count, dtype=bool), table.mean, np.nan)
    heat_map = ax.pcolormesh(lower_triangle, cmap="YlGnBu", edgecolors="white", lw=0.5)
    figure.colorbar(heat_map, label="ED")

    names = [plots.literal(_short(name, 14)) for name in table.classes]
    font_size = "small" if count <= 12 else "x-small"
    rotation = 90 if max(map(len, names)) > 2 else 0
    centres = np.arange(count) + 0.5
    ax.set_xticks(centres, names, rotation=rotation, fontsize=font_size)
    ax.set_yticks(centres, names, fontsize=font_size)
    ax.invert_yaxis()
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    return figure


def path(shown: ShownPath, reading: Reading) -> Figure:
    """Draws the outputs along one path and their polynomials, below blends of its two examples."""
    figure, (ax,) = plots.new_axes(1, 4.2, 3.6 if shown.pictures is not None else 3.1)
    names = [_short(name) for name in reading.output_names]
    config = reading.estimate.config
    plots.plot_path(
        shown.alphas, shown.outputs, config=config, images=shown.pictures, names=names, ax=ax
    )
    ax.legend(
        loc="upper center",
        bbox_to_anchor=(0.5, -0.2),
        ncols=3,
        frameon=False,
        fontsize="small",
        handlelength=1,
        columnspacing=1,
    )
    shows_raw_outputs = config.output == "raw" or config.scale_free
    ax.set_ylabel("output" if shows_raw_outputs else "probability")
    return figure
