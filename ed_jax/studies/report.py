"""A finished study as a Markdown table, CSV files and a plot."""

import csv
import io
import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

from etils import epath
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ed_jax import plots, storage
from ed_jax.studies.design import Study, describe
from ed_jax.studies.engine import Outcome, validation_score
from ed_jax.studies.summary import Summary, summarize, title, unit


def write_report(study: Study, outcomes: Sequence[Outcome], folder: epath.Path) -> str:
    """Writes `NAME.md`, `NAME.csv`, `NAME_runs.csv` and `NAME.png`, and returns the Markdown."""
    text = markdown(study, outcomes)
    storage.write_whole(folder / f"{study.name}.md", text)
    storage.write_whole(folder / f"{study.name}.csv", _csv(_variant_rows(study, outcomes)))
    storage.write_whole(folder / f"{study.name}_runs.csv", _csv(_run_rows(outcomes)))
    storage.write_whole(folder / f"{study.name}.png", plots.to_png(figure(study, outcomes)))
    return text


def markdown(study: Study, outcomes: Sequence[Outcome]) -> str:
    baseline = outcomes[0]
    context = [metric for metric in ("train_accuracy", "ed") if metric not in study.metrics]
    header = ["Variant", "Chosen"]
    for metric in study.metrics:
        header += [title(metric), "Difference [95%]"]
    rows = [[*header, *map(title, context), "Step FLOPs"]]
    for outcome in outcomes:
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
    text = _table(rows) + (
        f"\nMean ± standard deviation over seeds {', '.join(map(str, study.seeds))}. Differences "
        "from the first row are paired by seed, with t-intervals.\n"
    )
    tuned = [[outcome.name, _trials(outcome)] for outcome in outcomes if outcome.trials]
    if tuned:
        seeds = ", ".join(map(str, study.tuning_seeds))
        text += "\n" + _table(
            [["Variant", f"Validation accuracy (%) of each trial, seeds {seeds}"], *tuned]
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
        score = validation_score(list(runs))
        values = " / ".join(f"{v:g}" if isinstance(v, float) else str(v) for v in choice.values())
        cells.append(f"{values}: " + (f"{100 * score:.1f}" if score >= 0 else "diverged"))
    return f"{' / '.join(outcome.choice)} = {'; '.join(cells)}"


def _table(rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table that also reads well as text, without its empty columns."""
    columns = [
        [_escape(cell) for cell in column] for column in zip(*rows, strict=True) if any(column[1:])
    ]
    widths = [max(map(len, column)) for column in columns]
    lines = [
        "| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |"
        for row in zip(*columns, strict=True)
    ]
    lines.insert(1, "|" + "|".join("-" * (width + 2) for width in widths) + "|")
    return "\n".join(lines) + "\n"


def _escape(text: str) -> str:
    markup = r"[\\|*`<>$&~]|(?<![^\W_])_|_(?![^\W_])|\](?=\()"
    return re.sub(markup, lambda match: "\\" + match[0], " ".join(text.split()))


def _variant_rows(study: Study, outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
    rows = []
    for outcome in outcomes:
        row = {
            "variant": outcome.name,
            "chosen": describe(outcome.choice),
            "finished_seeds": sum(run.results is not None for run in outcome.runs),
            "relative_step_flops": outcome.flops / outcomes[0].flops,
        }
        for metric in study.metrics:
            summary = summarize(outcome, outcomes[0], metric)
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
                if name.endswith(("accuracy", "loss")) or name in ("ed", "ed_stderr")
                if reported or not name.startswith("test")
            }
            which = {"variant": outcome.name, "setting": describe(run.choice), "seed": run.seed}
            state = {"reported": reported, "diverged": run.results is None, "folder": run.folder}
            rows.append(which | state | scores)
    return rows


def _csv(rows: Sequence[dict[str, Any]]) -> str:
    def cell(value: Any) -> Any:
        if isinstance(value, float):
            return "" if math.isnan(value) else f"{value:.6g}"
        # A spreadsheet would run such text as a formula.
        formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if formula else value

    buffer = io.StringIO()
    writer = csv.DictWriter(
        buffer, list({key: None for row in rows for key in row}), lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows({key: cell(value) for key, value in row.items()} for row in rows)
    return buffer.getvalue()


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
