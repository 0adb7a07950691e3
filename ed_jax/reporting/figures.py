"""A report's figures, as SVG in which text stays text."""

import base64
import io
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from ed_jax import plots
from ed_jax.core.measuring.estimate import EDByClass
from ed_jax.reporting.reading import Reading, ShownPath

COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#475569")
MAX_CLASSES = 20  # In a table of colours.
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ed",
    "text.usetex": False,
    "font.size": 10.5,
    "axes.edgecolor": "#94a3b8",
    "axes.prop_cycle": cycler(color=COLOURS),
    **dict.fromkeys(("xtick.color", "ytick.color", "axes.labelcolor"), "#475569"),
}


def address(figure: Figure) -> str:
    """A figure as the `src` of an image."""
    with warnings.catch_warnings():  # The browser draws the text, in its own fonts.
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(file := io.BytesIO(), format="svg", dpi=144, metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"


def _short(name: str, most: int = 18) -> str:
    name = "".join(filter(str.isprintable, str(name)))
    return name if len(name) <= most else f"{name[: most // 2]}…{name[1 - most // 2 :]}"


def spectra(readings: Sequence[Reading]) -> Figure:
    """Each model's, and a lone one's beside that of its linear scale."""
    figure, (ax,) = plots.new_axes(1, 4.8, 3.5)
    for reading in readings:
        plots.plot_spectrum(reading.estimate, label=_short(reading.name, 30), ax=ax)
    if len(readings) == 1 and (linear := readings[0].linear) and linear.spectrum[1:].any():
        low = min(ax.get_ylim()[0], float(readings[0].estimate.spectrum[1:].max()) / 100)
        sizes = np.asarray(linear.spectrum[1:])
        ax.plot(1 + np.arange(len(sizes)), sizes, ".--", color="#94a3b8", label="linear model")
        ax.set_ylim(bottom=low)
        ax.legend(frameon=False)
    ax.set_ylabel("mean size of the coefficient")
    return figure


def history(readings: Sequence[Reading]) -> Figure:
    """ED over training."""
    figure, (ax,) = plots.new_axes(1, 4.8, 3.5)
    for reading in readings:
        plots.plot_ed(reading.history, label=plots.literal(_short(reading.name, 30)), ax=ax)
    return figure


def layers(reading: Reading) -> Figure:
    """A bar for each of a model's outputs, with its standard error."""
    names, estimates = list(reading.layers), reading.layers.values()
    figure, (ax,) = plots.new_axes(1, 4.8, max(1.2 + 0.24 * len(names), 3.5))
    means, errors = ([float(getattr(x, field)) for x in estimates] for field in ("mean", "stderr"))
    ax.barh(range(len(names)), means, 0.6, xerr=np.nan_to_num(errors, posinf=0))
    ax.set_yticks(range(len(names)), [plots.literal(_short(name)) for name in names])
    ax.invert_yaxis()
    ax.set_xlabel("ED")
    return figure


def classes(table: EDByClass) -> Figure:
    """ED between each two classes. Blank where no path joins them."""
    figure, (ax,) = plots.new_axes(1, 4.8, 3.9)
    count, names = len(table.classes), [plots.literal(_short(x, 14)) for x in table.classes]
    lower = np.where(np.tri(count, dtype=bool), table.mean, np.nan)
    figure.colorbar(ax.pcolormesh(lower, cmap="YlGnBu", edgecolors="white", lw=0.5), label="ED")
    size, turned = "small" if count <= 12 else "x-small", max(map(len, names)) > 2
    ax.set_xticks(np.arange(count) + 0.5, names, rotation=90 * turned, fontsize=size)
    ax.set_yticks(np.arange(count) + 0.5, names, fontsize=size)
    ax.invert_yaxis()
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    return figure


def path(shown: ShownPath, reading: Reading) -> Figure:
    """The blends of its two examples, above the outputs between them and their polynomials."""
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
    ax.set_ylabel("output" if config.output == "raw" or config.scale_free else "probability")
    return figure
