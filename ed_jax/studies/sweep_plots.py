"""The plots of a finished sweep."""

from collections.abc import Sequence

from etils import epath
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ed_jax import plots
from ed_jax.runs.log import read_metrics
from ed_jax.studies.design import Study
from ed_jax.studies.formatting import title, unit
from ed_jax.studies.outcomes import Outcome, Summary, baseline_of, summarize

_MARKERS = "osD^v"
_GREY = "0.6"


def scores(study: Study, outcomes: Sequence[Outcome]) -> Figure:
    """Plots each seed as a dot, with the mean ± one standard deviation, and the baseline dashed."""
    height = 3.6 if study.curve else 1.2 + 0.3 * len(outcomes)
    width = 6.5 if len(study.metrics) == 1 else 4.2
    figure, axes = plots.new_axes(len(study.metrics), width, height)
    for ax, metric in zip(axes, study.metrics, strict=True):
        summaries = [summarize(outcome, outcomes[0], metric) for outcome in outcomes]
        if study.curve:
            positions = [outcome.settings[study.curve] for outcome in outcomes]
            _draw_curve(ax, positions, summaries, metric)
            ax.set_xlabel(study.curve)
        else:
            _draw_rows(ax, [outcome.name for outcome in outcomes], summaries, metric)
    return figure


def _draw_rows(ax: Axes, names: Sequence[str], summaries: Sequence[Summary], metric: str) -> None:
    """Draws one variant below another."""
    scale = unit(metric)
    for row, summary in enumerate(summaries):
        values = [scale * value for value in summary.values.values()]
        ax.plot(values, [row] * len(values), ".", color=_GREY)
        ax.errorbar(scale * summary.mean, row, xerr=scale * summary.std, fmt="o", color="C0")
    ax.axvline(scale * summaries[0].mean, color=_GREY, ls="--", lw=1)
    ax.set_yticks(range(len(names)), [plots.literal(name) for name in names])
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.set_xlabel(title(metric))


def _draw_curve(ax: Axes, xs: Sequence[float], summaries: Sequence[Summary], metric: str) -> None:
    """Draws the variants along a logarithmic axis, which leaves out those at 0."""
    scale = unit(metric)
    points = [(x, summary) for x, summary in zip(xs, summaries, strict=True) if x > 0]
    points.sort(key=lambda point: point[0])
    for x, summary in points:
        values = [scale * value for value in summary.values.values()]
        ax.plot([x] * len(values), values, ".", color=_GREY)
    means = [scale * summary.mean for _, summary in points]
    stds = [scale * summary.std for _, summary in points]
    ax.errorbar([x for x, _ in points], means, stds, fmt="o-", color="C0")
    ax.axhline(scale * summaries[0].mean, color=_GREY, ls="--", lw=1)
    ax.set_xscale("log")
    ax.set_ylabel(title(metric))


def gain_against_cost(study: Study, outcomes: Sequence[Outcome]) -> Figure:
    """Plots each row's gain in the first metric, ± its standard deviation, against step FLOPs."""
    figure, (ax,) = plots.new_axes(1, 8.5, 4.2)
    metric = study.metrics[0]
    for number, outcome in enumerate(outcomes):
        baseline = baseline_of(outcome, outcomes)
        summary = summarize(outcome, baseline, metric)
        # The ten colours shift by one each time round, so that they meet other markers.
        colour = (number + number // 10) % 10
        ax.errorbar(
            outcome.flops / baseline.flops,
            unit(metric) * summary.difference,
            unit(metric) * summary.std,
            marker=_MARKERS[number % len(_MARKERS)],
            color=f"C{colour}",
            ls="",
            elinewidth=0.6,
            label=plots.literal(outcome.name),
        )
    ax.axhline(0, color=_GREY, ls="--", lw=1)
    ax.set(xlabel="Step FLOPs, relative to the baseline", ylabel=f"Gain: {title(metric)}")
    ax.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5), fontsize="small")
    return figure


def learning_curves(outcomes: Sequence[Outcome], folder: epath.Path) -> Figure:
    """Plots the returns of PPO runs, with one panel for the variants that share a baseline."""
    by_baseline: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        by_baseline.setdefault(outcome.baseline, []).append(outcome)
    figure, axes = plots.new_axes(len(by_baseline), 6.5, 3.8, columns=2)
    for ax, group in zip(axes, by_baseline.values(), strict=True):
        for number, outcome in enumerate(group):
            _draw_returns(ax, outcome, folder, colour=f"C{number}")
        ax.set(xlabel="environment steps", ylabel="return")
        ax.legend(frameon=False)
    return figure


def _draw_returns(ax: Axes, outcome: Outcome, folder: epath.Path, colour: str) -> None:
    """Draws each seed's return in its rollouts as a line, and on unseen levels as dots."""
    label: str | None = plots.literal(outcome.name)
    for run in outcome.runs:
        log = read_metrics(folder / run.folder)
        for key, style in (("episode_return", "-"), ("validation_return", "o")):
            points = [(row["env_steps"], row[key]) for row in log if key in row]
            ax.plot(*zip(*points, strict=True), style, color=colour, label=label)
            label = None  # The legend names each variant once.
