"""A finished study as a Markdown table, CSV files and a plot."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from etils import epath
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ed_jax import plots, storage
from ed_jax.studies import correlation, tables
from ed_jax.studies.design import Study, describe
from ed_jax.studies.engine import Outcome, validation_score
from ed_jax.studies.summary import Summary, summarize, title, unit
from ed_jax.training.metrics import read_metrics


def write_report(study: Study, outcomes: Sequence[Outcome], folder: epath.Path) -> str:
    """Writes `NAME.md`, `NAME.csv`, `NAME_runs.csv` and `NAME.png`, and returns the Markdown."""
    if any(variant.pool for variant in study.variants):
        return correlation.write_report(study, outcomes, folder)
    text = markdown(study, outcomes)
    storage.write_whole(folder / f"{study.name}.md", text)
    storage.write_whole(folder / f"{study.name}.csv", tables.to_csv(_variant_rows(study, outcomes)))
    storage.write_whole(folder / f"{study.name}_runs.csv", tables.to_csv(_run_rows(outcomes)))
    storage.write_whole(folder / f"{study.name}.png", plots.to_png(figure(study, outcomes)))
    if any(run.main_score == "return" for outcome in outcomes for run in outcome.runs):
        curves = plots.to_png(learning_curves(outcomes, folder))
        storage.write_whole(folder / f"{study.name}_curves.png", curves)
    return text


def _baseline(outcome: Outcome, outcomes: Sequence[Outcome]) -> Outcome:
    return next((other for other in outcomes if other.name == outcome.baseline), outcomes[0])


def markdown(study: Study, outcomes: Sequence[Outcome]) -> str:
    context = [m for m in ("train_accuracy", "train_return", "ed") if m not in study.metrics]
    header = ["Variant", "Chosen"]
    for metric in study.metrics:
        header += [title(metric), "Difference [95%]"]
    rows = [[*header, *map(title, context), "Step FLOPs"]]
    for outcome in outcomes:
        baseline = _baseline(outcome, outcomes)
        lost = (
            sum(run.results is None for run in outcome.runs) if outcome.runs else len(study.seeds)
        )
        note = f" ({lost} of {len(study.seeds)} seeds diverged)" if lost else ""
        row = [outcome.name + note, describe(outcome.choice) if outcome.runs else ""]
        for metric in study.metrics:
            summary = summarize(outcome, baseline, metric)
            row += [
                _spread(summary, metric),
                "" if outcome is baseline else _change(summary, metric),
            ]
        row += [_spread(summarize(outcome, baseline, metric), metric) for metric in context]
        rows.append([*row, f"{outcome.flops / baseline.flops:.2f}×"])
    results = next((run.results for run in outcomes[0].runs if run.results), {})
    if majority := results.get("majority_class"):
        scores = {title(m): f"{unit(m) * majority[m]:.2f}" for m in study.metrics if m in majority}
        rows.append(["majority class", *(scores.get(name, "") for name in rows[0][1:])])
    reference = "each row's baseline" if any(o.baseline for o in outcomes) else "the first row"
    text = tables.markdown(rows) + (
        f"\nMean ± standard deviation over seeds {', '.join(map(str, study.seeds))}. Differences "
        f"from {reference} are paired by seed, with t-intervals.\n"
    )
    if absent := results.get("absent_tests"):
        text += f"\nAbsent test sets, without which there is no mean: {', '.join(absent)}.\n"
    tuned = [[outcome.name, _trials(outcome)] for outcome in outcomes if outcome.trials]
    if tuned:
        seeds = ", ".join(map(str, study.tuning_seeds))
        finished = (run for outcome in outcomes for run in outcome.trials if run.results)
        score = title(f"validation_{next((run.main_score for run in finished), 'accuracy')}")
        text += "\n" + tables.markdown(
            [["Variant", f"{score} of each trial, seeds {seeds}"], *tuned]
        )
    return text


def _spread(summary: Summary, metric: str) -> str:
    if not summary.values:
        return ""
    mean = f"{unit(metric) * summary.mean:.2f}"
    return mean if math.isnan(summary.std) else f"{mean} ± {unit(metric) * summary.std:.2f}"


def _change(summary: Summary, metric: str) -> str:
    mean, margin = unit(metric) * summary.difference, unit(metric) * summary.margin
    if math.isnan(margin):
        return "" if math.isnan(mean) else f"{mean:+.2f}"
    return f"{mean:+.2f} [{mean - margin:+.2f}, {mean + margin:+.2f}]"


def _trials(outcome: Outcome) -> str:
    cells = []
    for choice, runs in itertools.groupby(outcome.trials, key=lambda run: run.choice):
        group = list(runs)
        score = unit(group[0].main_score) * validation_score(group)
        values = " / ".join(f"{v:g}" if isinstance(v, float) else str(v) for v in choice.values())
        cells.append(f"{values}: " + (f"{score:.1f}" if math.isfinite(score) else "diverged"))
    return f"{' / '.join(outcome.choice)} = {'; '.join(cells)}"


def _variant_rows(study: Study, outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
    rows = []
    for outcome in outcomes:
        baseline = _baseline(outcome, outcomes)
        row = {
            "variant": outcome.name,
            "chosen": describe(outcome.choice),
            "finished_seeds": sum(run.results is not None for run in outcome.runs),
            "relative_step_flops": outcome.flops / baseline.flops,
        }
        for metric in study.metrics:
            summary = summarize(outcome, baseline, metric)
            row[f"{metric}_mean"], row[f"{metric}_std"] = summary.mean, summary.std
            row[f"{metric}_difference"] = summary.difference
            row[f"{metric}_difference_low"] = summary.difference - summary.margin
            row[f"{metric}_difference_high"] = summary.difference + summary.margin
        rows.append(row)
    return rows


def _run_rows(outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
    rows = []
    for outcome in outcomes:
        for run in [*(run for run in outcome.trials if run not in outcome.runs), *outcome.runs]:
            reported = run in outcome.runs
            scores = {
                name: value
                for name, value in (run.results or {}).items()
                # Rejected trials show no test score, which would invite choosing on it.
                if name.endswith(("accuracy", "loss", "f1", "matthews", "return", "return_stderr"))
                or name in ("ed", "ed_stderr", "steps_per_second")
                if reported or not name.startswith("test")
            }
            which = {"variant": outcome.name, "setting": describe(run.choice), "seed": run.seed}
            state = {"reported": reported, "diverged": run.results is None, "folder": run.folder}
            rows.append(which | state | scores)
    return rows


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
