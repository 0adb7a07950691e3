"""Plots of runs and of measurements, and the wording of scores.

Each `plot_` function draws on the given axes, or on new ones, and returns them. Each `_figure`
function returns a whole figure. `rows` are the lines of a run's `metrics.jsonl`.
"""

import dataclasses
import io
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from ed_jax.core.compiling import Effort, jit_with
from ed_jax.core.config import EDConfig
from ed_jax.core.degree import effective_degree, fit_path
from ed_jax.core.measuring.estimate import EDEstimate

Rows = Sequence[Mapping[str, Any]]
# A score whose name ends in one of these is a share, and is shown in percent.
PERCENT = ("accuracy", "f1", "matthews", "average_precision", "calibration_error", "confidence")
_SPELLING = dict(ed="ED", f1="F1", matthews="Matthews", rmse="RMSE", mae="MAE", r2="R²")
# Metrics of single training batches are noisy, so they are drawn in grey.
_BATCH_METRICS = ("task_loss", "accuracy", "ed_penalty")
_GREY = "0.65"
_NUM_BLENDS = 7  # The pictures above a path.
_BLEND_MARGIN = 0.03  # On each side of one, as a share of its width.

_Panels = dict[str, dict[str, str]]  # For each panel's title, its metrics and their labels.


def score_words(name: str) -> str:
    """Spells a score's name in words, such as `test F1` for `test_f1`."""
    return " ".join(_SPELLING.get(word, word) for word in name.split("_"))


def score_title(name: str) -> str:
    """Spells a score's name in words, with a capital letter first."""
    words = score_words(name)
    return words[0].upper() + words[1:]


def format_score(name: str, value: float) -> str:
    """Formats a score's value. A fraction, such as an accuracy, is shown in percent."""
    return format(value, ".2%" if name.endswith(PERCENT) else ".4g")


def new_axes(
    count: int = 1, width: float = 4.2, height: float = 3.4, *, columns: int | None = None
) -> tuple[Figure, list[Axes]]:
    """Makes a figure that needs no display, with `count` axes. Sizes are in inches.

    They lie in rows of `columns`, or else in one row.
    """
    columns = min(columns or count, count)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(columns * width, rows * height), layout="constrained")
    axes = [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _single_axes() -> Axes:
    _, (ax,) = new_axes()
    return ax


def to_png(figure: Figure) -> bytes:
    """Renders a figure as the bytes of a PNG file."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()


def literal(text: str) -> str:
    """Escapes `$` and a leading `_`, so that matplotlib shows the text as it is."""
    escaped = text.replace("$", r"\$")
    if text.startswith("_"):  # A legend leaves such a label out.
        return "\N{ZERO WIDTH SPACE}" + escaped
    return escaped


def plot_metric(rows: Rows, name: str, *, ax: Axes | None = None, **style: Any) -> Axes:
    """Plots one metric over the steps, in a band of its standard error if that was logged."""
    ax = ax or _single_axes()
    ax.set_xlabel("step")
    logged = [row for row in rows if row.get(name) is not None]
    if not logged:
        return ax

    steps = [row["step"] for row in logged]
    values = np.array([row[name] for row in logged])
    style.setdefault("label", name.replace("_", " "))
    style.setdefault("marker", "." if len(logged) < 30 else "")
    (line,) = ax.plot(steps, values, **style)
    errors = np.array([row.get(f"{name}_stderr") or 0 for row in logged])
    if errors.any():
        ax.fill_between(
            steps, values - errors, values + errors, color=line.get_color(), alpha=0.2, lw=0
        )
    ax.legend(frameon=False)
    return ax


def training_figure(rows: Rows, *, score: str = "accuracy") -> Figure:
    """Draws a run's loss, main score and ED, and any other measures, such as sharpness."""
    panels = _basic_panels(score)
    rows_with_predictors = [row for row in rows if "l2_norm" in row]
    if len(rows_with_predictors) > 1:
        panels = _logged_panels(panels | _ed_variant_panels(), rows)
        panels |= _rival_panels(rows_with_predictors[-1])

    figure, axes = new_axes(len(panels), columns=3)
    for ax, (title, labels) in zip(axes, panels.items(), strict=True):
        colors = (f"C{i}" for i in range(len(labels)))
        for name, label in labels.items():
            color = _GREY if name in _BATCH_METRICS else next(colors)
            plot_metric(rows, name, ax=ax, label=label, color=color)
        ax.set_title(title)
    return figure


def _basic_panels(score: str) -> _Panels:
    batch_score = "task_loss" if score == "loss" else score
    return {
        "Loss": {
            "task_loss": "training batches",
            "train_loss": "train",
            "validation_loss": "validation",
        },
        score_title(score): {
            batch_score: "training batches",
            f"train_{score}": "train",
            f"validation_{score}": "validation",
        },
        "Effective degree": {"ed_penalty": "penalty", "ed": "measured"},
    }


def _ed_variant_panels() -> _Panels:
    return {
        "ED of the softmax": {"ed_softmax": "PCA", "ed_softmax_no_pca": "no PCA"},
        "ED of the logits": {"ed_raw": "PCA", "ed_raw_no_pca": "no PCA"},
        "Normalised ED": {
            "ed_softmax_normalized": "softmax",
            "ed_softmax_normalized_no_pca": "softmax, no PCA",
            "ed_raw_normalized": "logits",
            "ed_raw_normalized_no_pca": "logits, no PCA",
        },
        "Ranking form": {"ed_ranking": "ED ÷ margin"},
    }


def _logged_panels(panels: _Panels, rows: Rows) -> _Panels:
    """Keeps the panels of which at least one metric was logged."""
    logged = {name for row in rows for name in row}
    return {title: labels for title, labels in panels.items() if labels.keys() & logged}


def _rival_panels(row: Mapping[str, Any]) -> _Panels:
    """Lays out the rival predictors, with a curve for each radius of sharpness in the row."""

    def label_radii(prefix: str) -> dict[str, str]:
        matches = [re.fullmatch(rf"{prefix}_([\d.e+-]+)", name) for name in row]
        return {match[0]: f"ρ={match[1]}" for match in matches if match}

    return {
        "Sharpness": label_radii("sharpness"),
        "Adaptive sharpness": label_radii("adaptive_sharpness"),
        "L2 norm": {"l2_norm": "parameters"},
    }


def returns_figure(rows: Rows) -> Figure:
    """Draws a policy's returns on training levels and on unseen ones, its entropy and its ED."""
    figure, (returns, entropy, ed) = new_axes(3)
    plot_metric(rows, "episode_return", ax=returns, label="rollouts", color=_GREY)
    plot_metric(rows, "train_return", ax=returns, label="training levels")
    plot_metric(rows, "validation_return", ax=returns, label="unseen levels")
    plot_metric(rows, "entropy", ax=entropy)
    plot_metric(rows, "ed_penalty", ax=ed, label="penalty", color=_GREY)
    plot_metric(rows, "ed", ax=ed, label="measured")
    for ax, title in ((returns, "Return"), (entropy, "Entropy"), (ed, "Effective degree")):
        ax.set(title=title, xlabel="rollout")
    return figure


def interpolation_figure(rows: Rows) -> Figure:
    """Draws the accuracies along the line from the pretrained weights to the fine-tuned ones."""
    figure, (ax,) = new_axes(1, 6.5, 4)
    shares = [row["share"] for row in rows]
    accuracy_names = [name for name in rows[0] if name.endswith("_accuracy")]
    for name in accuracy_names:
        label = name.removesuffix("_accuracy").replace("_", " ")
        ax.plot(shares, [100 * row[name] for row in rows], ".-", label=label)
    ax.set(xlabel="share of the fine-tuned weights", ylabel="accuracy (%)")
    ax.legend(frameon=False)
    return figure


def plot_ed(rows: Rows, *, ax: Axes | None = None, **style: Any) -> Axes:
    """Plots measured ED over training, from the rows of `metrics.jsonl`."""
    ax = plot_metric(rows, "ed", ax=ax, **{"label": "ED", **style})
    ax.set_ylabel("ED")
    return ax


def plot_spectrum(estimate: EDEstimate, *, label: str = "", ax: Axes | None = None) -> Axes:
    """Plots the mean size of each degree's coefficient, from degree 1, on a log scale."""
    ax = ax or _single_axes()
    sizes = np.asarray(estimate.spectrum)[1:]
    ax.plot(np.arange(1, len(sizes) + 1), sizes, ".-", label=literal(label))
    ax.set(xlabel="degree k", ylabel="mean |c_k|", yscale="log" if sizes.any() else "linear")
    ax.locator_params(axis="x", integer=True)
    ax.yaxis.set_major_formatter("{x:g}")
    if label:
        ax.legend(frameon=False)
    return ax


def plot_predictor(
    values: ArrayLike,
    gaps: ArrayLike,
    *,
    name: str = "ED",
    filled: ArrayLike = True,
    ax: Axes | None = None,
) -> Axes:
    """Plots a predictor against the generalisation gap, with a point for each model.

    Args:
      values: the predictor's value for each model.
      gaps: each model's gap, as a fraction. It is shown in points.
      name: the predictor's name.
      filled: whether a model's point is filled, for all models or for each.
      ax: where to draw.
    """
    ax = ax or _single_axes()
    x = np.asarray(values, float)
    faces = np.where(np.broadcast_to(filled, x.shape), "C0", "none").tolist()
    ax.scatter(x, 100 * np.asarray(gaps), s=18, facecolors=faces, edgecolors="C0")
    spans_decades = x.min() > 0 and x.max() > 30 * x.min()
    ax.set(xlabel=literal(name), ylabel="gap (points)", xscale="log" if spans_decades else "linear")
    return ax


def plot_path(
    alphas: ArrayLike,
    outputs: ArrayLike,
    *,
    config: EDConfig = EDConfig.for_measuring(),
    images: ArrayLike | None = None,
    names: Sequence[str] = (),
    ax: Axes | None = None,
) -> Axes:
    """Plots one path: its three largest outputs as dots, their polynomials as lines, and its ED.

    Args:
      alphas: the nodes `[r]`, in order.
      outputs: `[r, C]`, after the softmax if there is one.
      config: the settings of the fit.
      images: the inputs at α = 0 and 1, as uint8 or floats in [0, 1]. Blends go above the axes.
      names: the outputs' names.
      ax: where to draw.
    """
    ax = ax or _single_axes()
    nodes = np.asarray(alphas)
    values = np.asarray(outputs)
    fitted, ed = jax.device_get(jit_with(Effort.NONE, _fitted_and_ed)(nodes, values, config))
    sizes = np.abs(values) if config.output == "raw" else values
    for column in np.argsort(-sizes.max(axis=0))[:3]:
        label = literal(names[column][:30]) if names else f"output {column}"
        (line,) = ax.plot(nodes, fitted[:, column], lw=1.5, label=label)
        ax.plot(nodes, values[:, column], ".", ms=4, color=line.get_color())
    ax.legend(title=None if config.scale_free else f"ED {ed:.2f}", framealpha=0.9, edgecolor="none")
    ax.set(xlabel="α", xlim=(-1 / 12, 13 / 12))  # These margins centre each blend above its α.
    if images is not None:
        _draw_blends(np.asarray(images), ax)
    return ax


def _draw_blends(ends: np.ndarray, ax: Axes) -> None:
    """Draws evenly spaced blends of two images in a strip above the axes."""
    if ends.dtype == np.uint8:
        ends = ends / 255
    first, last = ends
    height, width = first.shape[:2]
    strip = ax.inset_axes((0, 1.02, 1, 0.25))
    for i, alpha in enumerate(np.linspace(0, 1, _NUM_BLENDS)):
        blend = np.squeeze((1 - alpha) * first + alpha * last).clip(0, 1)
        left, right = i + _BLEND_MARGIN, i + 1 - _BLEND_MARGIN
        strip.imshow(blend, cmap="gray", vmin=0, vmax=1, extent=(left, right, 0, 1))
    strip.set(xlim=(0, _NUM_BLENDS), aspect=(1 - 2 * _BLEND_MARGIN) * height / width)
    strip.axis("off")


def _fitted_and_ed(nodes: Any, values: Any, config: EDConfig) -> tuple[jax.Array, jax.Array]:
    # The curves are fitted without PCA, so that each belongs to one output. ED follows the config.
    without_pca = dataclasses.replace(config, pca_dim=0)
    fitted = fit_path(nodes, values, **without_pca.fit_options).fitted
    coefficients = fit_path(nodes, values, **config.fit_options).coefficients
    ed = effective_degree(coefficients, weights=config.weights, normalize=config.normalize)
    return fitted, ed


def plot_path_outputs(
    alphas: ArrayLike, outputs: ArrayLike, names: Mapping[int, str], *, ax: Axes | None = None
) -> Axes:
    """Plots outputs `[r, C]` along a path. The classes in `names` get colours, and others grey."""
    ax = ax or _single_axes()
    values = np.asarray(outputs)
    ax.plot(alphas, np.delete(values, list(names), axis=1), color="0.7", lw=1)
    for column, name in names.items():
        ax.plot(alphas, values[:, column], lw=2, label=literal(name))
    ax.legend(frameon=False)
    ax.set_xlabel("α")
    return ax
