"""The plots of a finished study."""

from collections.abc import Sequence
from typing import Any

from etils import epath
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ed_jax import plots
from ed_jax.runs.metrics import read_metrics
from ed_jax.studies.design import Study
from ed_jax.studies.engine import Outcome
from ed_jax.studies.summary import Summary, baseline_of, summarize, title, unit


def figure(study: Study, outcomes: Sequence[Outcome]) -> Figure:
    """Each seed as a dot, with the mean ± one standard deviation, and the baseline dashed."""
    height = 3.6 if study.curve else 1.2 + 0.3 * len(outcomes)
    width = 6.5 if len(study.metrics) == 1 else 4.2
    result, axes = plots.new_axes(len(study.metrics), width, height)
    for ax, metric in zip(axes, study.metrics, strict=True):
        summaries = [summarize(outcome, outcomes[0], metric) for outcome in outcomes]
        if study.curve:
            _draw_curve(ax, [o.settings[study.curve] for o in outcomes], summaries, metric)
            ax.set_xlabel(study.curve)
        else:
            _draw_rows(ax, [outcome.name for outcome in outcomes], summaries, metric)
    return result


def gain_against_cost(study: Study, outcomes: Sequence[Outcome]) -> Figure:
    """Each row's gain in the first metric, ± its standard deviation, against a step's FLOPs."""
    result, (ax,) = plots.new_axes(1, 8.5, 4.2)
    metric = study.metrics[0]
    for number, outcome in enumerate(outcomes):
        baseline = baseline_of(outcome, outcomes)
        summary = summarize(outcome, baseline, metric)
        cost, gain = outcome.flops / baseline.flops, unit(metric) * summary.difference
        style: Any = {"marker": "osD^v"[number % 5], "color": f"C{(number + number // 10) % 10}"}
        style |= {"ls": "", "elinewidth": 0.6, "label": plots.literal(outcome.name)}
        ax.errorbar(cost, gain, unit(metric) * summary.std, **style)
    ax.axhline(0, color="0.6", ls="--", lw=1)
    ax.set(xlabel="Step FLOPs, relative to the baseline", ylabel=f"Gain: {title(metric)}")
    ax.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5), fontsize="small")
    return result


def learning_curves(outcomes: Sequence[Outcome], folder: epath.Path) -> Figure:
    """Each seed's return in its rollouts (lines) and on unseen levels (dots), by baseline."""
    groups: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        groups.setdefault(outcome.baseline, []).append(outcome)
    result, axes = plots.new_axes(len(groups), 6.5, 3.8, columns=2)
    for ax, group in zip(axes, groups.values(), strict=True):
        for number, outcome in enumerate(group):
            for i, run in enumerate(outcome.runs):
                rows = read_metrics(folder / run.folder)
                label = None if i else plots.literal(outcome.name)
                for key, style in (("episode_return", "-"), ("validation_return", "o")):
                    points = [(row["env_steps"], row[key]) for row in rows if key in row]
                    ax.plot(*zip(*points, strict=True), style, color=f"C{number}", label=label)
                    label = None
        ax.set(xlabel="environment steps", ylabel="return")
        ax.legend(frameon=False)
    return result


def _draw_rows(ax: Axes, names: Sequence[str], summaries: Sequence[Summary], metric: str) -> None:
    scale = unit(metric)
    for row, summary in enumerate(summaries):
        values = [scale * value for value in summary.values.values()]
        ax.plot(values, [row] * len(values), ".", color="0.6")
        ax.errorbar(scale * summary.mean, row, xerr=scale * summary.std, fmt="o", color="C0")
    ax.axvline(scale * summaries[0].mean, color="0.6", ls="--", lw=1)
    ax.set_yticks(range(len(names)), [plots.literal(name) for name in names])
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.set_xlabel(title(metric))


def _draw_curve(ax: Axes, xs: Sequence[float], summaries: Sequence[Summary], metric: str) -> None:
    scale = unit(metric)
    points = sorted(
        ((x, s) for x, s in zip(xs, summaries, strict=True) if x > 0), key=lambda p: p[0]
    )
    for x, summary in points:
        ax.plot(
            [x] * len(summary.values),
            [scale * v for v in summary.values.values()],
            ".",
            color="0.6",
        )
    means, stds = [scale * s.mean for _, s in points], [scale * s.std for _, s in points]
    ax.errorbar([x for x, _ in points], means, stds, fmt="o-", color="C0")
    ax.axhline(scale * summaries[0].mean, color="0.6", ls="--", lw=1)
    ax.set_xscale("log")
    ax.set_ylabel(title(metric))
