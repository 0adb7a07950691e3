"""A finished study as a Markdown table, CSV files and plots."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

from etils import epath
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ed_jax import plots, storage
from ed_jax.analysis import correlation, tables
from ed_jax.plots import PERCENT
from ed_jax.runs.log import read_metrics
from ed_jax.studies import statistics
from ed_jax.studies.design import Study, describe
from ed_jax.studies.statistics import (
    Outcome,
    Summary,
    baseline_of,
    summarize,
    title,
    unit,
    validation_score,
)


def write_report(study: Study, outcomes: Sequence[Outcome], folder: epath.Path) -> str:
    """Writes `NAME.md`, `NAME.csv`, `NAME_runs.csv` and the plots, and returns the Markdown."""
    if any(variant.pool for variant in study.variants):
        return _write_pools(study, outcomes, folder)
    text = markdown(study, outcomes)
    files = {
        ".md": text,
        ".csv": tables.to_csv(variant_rows(study, outcomes)),
        "_runs.csv": tables.to_csv(run_rows(outcomes)),
        ".png": plots.to_png(figure(study, outcomes)),
    }
    if len({outcome.flops for outcome in outcomes if math.isfinite(outcome.flops)}) > 1:
        files["_cost.png"] = plots.to_png(gain_against_cost(study, outcomes))
    if any(run.main_score == "return" for outcome in outcomes for run in outcome.runs):
        files["_curves.png"] = plots.to_png(learning_curves(outcomes, folder))
    storage.write_own(folder, {study.name + end: content for end, content in files.items()})
    return text


def _write_pools(study: Study, outcomes: Sequence[Outcome], folder: epath.Path) -> str:
    """Writes `NAME.md`, `NAME_runs.csv` and a plot for each pool, and returns the Markdown."""
    keys = sorted({key for variant in study.variants for key in variant.overrides})
    pools: dict[str, list[correlation.Model]] = {variant.pool: [] for variant in study.variants}
    rows, diverged = [], []
    for variant, outcome in zip(study.variants, outcomes, strict=True):
        settings = tuple(outcome.settings[key] for key in keys)
        for run in outcome.runs:
            figures = {k: v for k, v in (run.results or {}).items() if isinstance(v, float)}
            rows.append(
                {"pool": variant.pool, **dict(zip(keys, settings, strict=True)), "seed": run.seed}
                | {"diverged": run.results is None, "folder": run.folder, **figures}
            )
            if run.results:
                pools[variant.pool].append(
                    correlation.Model(variant.name, settings, run.results, run.seed)
                )
            else:
                diverged.append(f"{variant.name}, seed {run.seed}")
    text = "\n".join(
        f"{tables.escape(pool)}: {correlation.markdown(pools[pool])}" for pool in pools
    )
    if diverged:
        text += f"\nDiverged, and left out: {tables.escape('; '.join(diverged))}.\n"
    files: dict[str, str | bytes] = {".md": text, "_runs.csv": tables.to_csv(rows)}
    for pool, models in pools.items():
        name = re.sub(r"\W+", "_", pool.lower()).strip("_")
        files[f"_{name}.png"] = plots.to_png(correlation.figure(models))
    storage.write_own(folder, {study.name + end: content for end, content in files.items()})
    return text


def markdown(study: Study, outcomes: Sequence[Outcome]) -> str:
    """The study's table, and that of its trials."""
    context = [m for m in ("train_accuracy", "train_return", "ed") if m not in study.metrics]
    header = ["Variant", "Chosen"]
    for metric in study.metrics:
        header += [title(metric), "Difference [95%]"]
    rows = [[*header, *map(title, context), "Step FLOPs"]]
    for outcome in outcomes:
        baseline = baseline_of(outcome, outcomes)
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
    samples = [statistics.sample(o.runs, metric) for o in outcomes for metric in study.metrics]
    known = [sample.left_out is not None for sample in samples if len(sample.values)]
    covered = "the seeds and the examples" if any(known) else "the seeds only"
    partly = " (the seeds only, where a run stored no jackknife)" * (any(known) and not all(known))
    text = tables.markdown(rows) + (
        f"\nMean ± standard deviation over seeds {', '.join(map(str, study.seeds))}. Differences "
        f"from {reference} are paired, and their intervals cover {covered}{partly}.\n"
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
    for outcome in (outcome for outcome in outcomes if outcome.trials):
        groups = itertools.groupby(outcome.trials, key=lambda run: run.choice)
        if doubt := statistics.doubt([list(runs) for _, runs in groups]):
            text += f"\nFor {tables.escape(outcome.name)}: {doubt}.\n"
    return text


def _spread(summary: Summary, metric: str) -> str:
    if not summary.values:
        return ""
    mean, std = unit(metric) * summary.mean, unit(metric) * summary.std
    shape = f".{_decimals(mean)}f"
    return f"{mean:{shape}}" if math.isnan(std) else f"{mean:{shape}} ± {std:{shape}}"


def _decimals(size: float) -> int:
    """Two, or as many as show two digits of something small."""
    return min(max(1 - math.floor(math.log10(abs(size))), 2), 12) if abs(size) > 0 else 2


def _change(summary: Summary, metric: str) -> str:
    mean, margin = unit(metric) * summary.difference, unit(metric) * summary.margin
    if math.isnan(margin):
        return "" if math.isnan(mean) else f"{mean:+.2f}"
    shape = f"+.{_decimals(margin)}f"
    return f"{mean:{shape}} [{mean - margin:{shape}}, {mean + margin:{shape}}]"


def _trials(outcome: Outcome) -> str:
    cells = []
    for choice, runs in itertools.groupby(outcome.trials, key=lambda run: run.choice):
        group = list(runs)
        score = unit(group[0].main_score) * validation_score(group)
        values = " / ".join(f"{v:g}" if isinstance(v, float) else str(v) for v in choice.values())
        cells.append(
            f"{values}: "
            + (
                f"{score:{'.1f' if abs(score) >= 1 else '.3g'}}"
                if math.isfinite(score)
                else "diverged"
            )
        )
    return f"{' / '.join(outcome.choice)} = {'; '.join(cells)}"


def variant_rows(study: Study, outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
    """A row of figures for each variant."""
    rows = []
    for outcome in outcomes:
        baseline = baseline_of(outcome, outcomes)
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


def run_rows(outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
    """A row for each run and trial."""
    rows = []
    for outcome in outcomes:
        for run in [*(run for run in outcome.trials if run not in outcome.runs), *outcome.runs]:
            reported = run in outcome.runs
            scores = {
                name: value
                for name, value in (run.results or {}).items()
                # Rejected trials show no test score, which would invite choosing on it.
                if name.endswith((*PERCENT, "loss", "return_stderr", f"_{run.main_score}"))
                or name in ("ed", "ed_stderr", "steps_per_second")
                or name.endswith(("_mae", "_r2"))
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
