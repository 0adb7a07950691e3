"""Plots. Each function draws on given axes, or on new ones, and returns them."""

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

from ed_jax.core.config import EDConfig
from ed_jax.core.degree import effective_degree, fit_path
from ed_jax.core.measuring.estimate import EDEstimate

Rows = Sequence[Mapping[str, Any]]
PERCENT = ("accuracy", "f1", "matthews", "average_precision", "calibration_error", "confidence")
_SPELLING = dict(ed="ED", f1="F1", matthews="Matthews", rmse="RMSE", mae="MAE", r2="R²")


def score_words(name: str) -> str:
    """A score's name in words."""
    return " ".join(_SPELLING.get(word, word) for word in name.split("_"))


def score_title(name: str) -> str:
    """The same as a heading."""
    return score_words(name)[0].upper() + score_words(name)[1:]


def format_score(name: str, value: float) -> str:
    """A score's value, with a share in percent."""
    return format(value, ".2%" if name.endswith(PERCENT) else ".4g")


def new_axes(
    count: int = 1, width: float = 4.2, height: float = 3.4, *, columns: int | None = None
) -> tuple[Figure, list[Axes]]:
    """Axes in rows of `columns`, or in one row, on a figure that needs no display."""
    columns = min(columns or count, count)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(columns * width, rows * height), layout="constrained")
    axes = [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def to_png(figure: Figure) -> bytes:
    """A figure as the bytes of an image file."""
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


def training_figure(rows: Rows, *, score: str = "accuracy") -> Figure:
    """A run's loss, main score and ED, and the rival predictors if it tracked them."""
    panels = {
        "Loss": {
            "task_loss": "training batches",
            "train_loss": "train",
            "validation_loss": "validation",
        },
        score_title(score): {
            "task_loss" if score == "loss" else score: "training batches",
            f"train_{score}": "train",
            f"validation_{score}": "validation",
        },
        "Effective degree": {"ed_penalty": "penalty", "ed": "measured"},
    }
    tracked = [row for row in rows if "l2_norm" in row]
    if len(tracked) > 1:
        for title, output in (("ED of the softmax", "softmax"), ("ED of the logits", "raw")):
            panels[title] = {f"ed_{output}": "PCA", f"ed_{output}_no_pca": "no PCA"}
        panels["Normalised ED"] = {
            f"ed_{output}_normalized{suffix}": words + more
            for output, words in (("softmax", "softmax"), ("raw", "logits"))
            for suffix, more in (("", ""), ("_no_pca", ", no PCA"))
        }
        panels["Ranking form"] = {"ed_ranking": "ED ÷ margin"}
        panels = {title: own for title, own in panels.items() if any(own.keys() & r for r in rows)}
        for title, prefix in (("Sharpness", ""), ("Adaptive sharpness", "adaptive_")):
            found = [re.fullmatch(rf"{prefix}sharpness_([\d.e+-]+)", key) for key in tracked[-1]]
            panels[title] = {match[0]: f"ρ={match[1]}" for match in found if match}
        panels["L2 norm"] = {"l2_norm": "parameters"}
    figure, axes = new_axes(len(panels), columns=3)
    for ax, (title, labels) in zip(axes, panels.items(), strict=True):
        colors = (f"C{i}" for i in range(len(labels)))
        for name, label in labels.items():
            color = "0.65" if name in ("task_loss", "accuracy", "ed_penalty") else next(colors)
            plot_metric(rows, name, ax=ax, label=label, color=color)
        ax.set_title(title)
    return figure


def returns_figure(rows: Rows) -> Figure:
    """A policy's returns on training levels and on unseen ones, its entropy and its ED."""
    figure, (returns, entropy, ed) = new_axes(3)
    plot_metric(rows, "episode_return", ax=returns, label="rollouts", color="0.65")
    plot_metric(rows, "train_return", ax=returns, label="training levels")
    plot_metric(rows, "validation_return", ax=returns, label="unseen levels")
    plot_metric(rows, "entropy", ax=entropy)
    plot_metric(rows, "ed_penalty", ax=ed, label="penalty", color="0.65")
    plot_metric(rows, "ed", ax=ed, label="measured")
    for ax, title in ((returns, "Return"), (entropy, "Entropy"), (ed, "Effective degree")):
        ax.set(title=title, xlabel="rollout")
    return figure


def interpolation_figure(rows: Rows) -> Figure:
    """The accuracies between the pretrained weights and the fine-tuned ones."""
    figure, (ax,) = new_axes(1, 6.5, 4)
    shares = [row["share"] for row in rows]
    for name in (name for name in rows[0] if name.endswith("_accuracy")):
        label = name.removesuffix("_accuracy").replace("_", " ")
        ax.plot(shares, [100 * row[name] for row in rows], ".-", label=label)
    ax.set(xlabel="share of the fine-tuned weights", ylabel="accuracy (%)")
    ax.legend(frameon=False)
    return figure


def plot_ed(rows: Rows, *, ax: Axes | None = None, **style: Any) -> Axes:
    """Measured ED over training, from the rows of `metrics.jsonl`."""
    ax = plot_metric(rows, "ed", ax=ax, **{"label": "ED", **style})
    ax.set_ylabel("ED")
    return ax


def plot_spectrum(estimate: EDEstimate, *, label: str = "", ax: Axes | None = None) -> Axes:
    """The mean size of each degree's coefficient, from degree 1, on a log scale."""
    ax = ax or new_axes()[1][0]
    sizes = np.asarray(estimate.spectrum)[1:]
    ax.plot(np.arange(1, len(sizes) + 1), sizes, ".-", label=literal(label))
    ax.set(xlabel="degree k", ylabel="mean |c_k|", yscale="log" if sizes.any() else "linear")
    ax.locator_params(axis="x", integer=True)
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
    """A predictor against the generalisation gap, which is a fraction. One point is one model."""
    ax = ax or new_axes()[1][0]
    x = np.asarray(values, float)
    faces = np.where(np.broadcast_to(filled, x.shape), "C0", "none").tolist()
    ax.scatter(x, 100 * np.asarray(gaps), s=18, facecolors=faces, edgecolors="C0")
    wide = x.min() > 0 and x.max() > 30 * x.min()
    ax.set(xlabel=literal(name), ylabel="gap (points)", xscale="log" if wide else "linear")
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
    """One path: its three largest outputs as dots, their polynomials as lines, and its ED.

    Args:
      alphas: the nodes `[r]`, in order.
      outputs: `[r, C]`, after the softmax if there is one.
      config: the settings of the fit.
      images: the inputs at α = 0 and 1, as uint8 or floats in [0, 1]. Blends go above the axes.
      names: of the outputs.
      ax: where to draw.
    """
    ax = ax or new_axes()[1][0]
    nodes, values = np.asarray(alphas), np.asarray(outputs)
    fitted, ed = jax.device_get(_fitted_and_ed(nodes, values, config))
    sizes = np.abs(values) if config.output == "raw" else values
    for column in np.argsort(-sizes.max(axis=0))[:3]:
        label = literal(names[column][:30]) if names else f"output {column}"
        (line,) = ax.plot(nodes, fitted[:, column], lw=1.5, label=label)
        ax.plot(nodes, values[:, column], ".", ms=4, color=line.get_color())
    ax.legend(title=None if config.scale_free else f"ED {ed:.2f}", framealpha=0.9, edgecolor="none")
    ax.set(xlabel="α", xlim=(-1 / 12, 13 / 12))
    if images is not None:
        ends = np.asarray(images)
        first, last = ends / 255 if ends.dtype == np.uint8 else ends
        for i, alpha in enumerate(np.linspace(0, 1, 7)):
            inset = ax.inset_axes((i / 7 + 0.004, 1.02, 1 / 7 - 0.008, 0.25))
            blend = np.squeeze((1 - alpha) * first + alpha * last).clip(0, 1)
            inset.imshow(blend, cmap="gray", vmin=0, vmax=1)
            inset.axis("off")
    return ax


@jax.jit
def _fitted_and_ed(nodes: Any, values: Any, config: EDConfig) -> tuple[jax.Array, jax.Array]:
    fitted = fit_path(nodes, values, **dataclasses.replace(config, pca_dim=0).fit_options).fitted
    coefficients = fit_path(nodes, values, **config.fit_options).coefficients
    return fitted, effective_degree(
        coefficients, weights=config.weights, normalize=config.normalize
    )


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
