"""A finished study as a Markdown table, CSV files and a plot."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from etils import epath

from ed_jax import plots, storage
from ed_jax.studies import _scores, correlation, tables
from ed_jax.studies.design import Study, describe
from ed_jax.studies.engine import PERCENT, Outcome, validation_score
from ed_jax.studies.figures import figure, gain_against_cost, learning_curves
from ed_jax.studies.summary import Summary, baseline_of, summarize, title, unit


def write_report(study: Study, outcomes: Sequence[Outcome], folder: epath.Path) -> str:
    """Writes `NAME.md`, `NAME.csv`, `NAME_runs.csv` and the plots, and returns the Markdown."""
    if any(variant.pool for variant in study.variants):
        return correlation.write_report(study, outcomes, folder)
    text = markdown(study, outcomes)
    storage.write_whole(folder / f"{study.name}.md", text)
    storage.write_whole(folder / f"{study.name}.csv", tables.to_csv(_variant_rows(study, outcomes)))
    storage.write_whole(folder / f"{study.name}_runs.csv", tables.to_csv(_run_rows(outcomes)))
    storage.write_whole(folder / f"{study.name}.png", plots.to_png(figure(study, outcomes)))
    if len({outcome.flops for outcome in outcomes if math.isfinite(outcome.flops)}) > 1:
        gains = plots.to_png(gain_against_cost(study, outcomes))
        storage.write_whole(folder / f"{study.name}_cost.png", gains)
    if any(run.main_score == "return" for outcome in outcomes for run in outcome.runs):
        curves = plots.to_png(learning_curves(outcomes, folder))
        storage.write_whole(folder / f"{study.name}_curves.png", curves)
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
    samples = [_scores.sample(o.runs, metric) for o in outcomes for metric in study.metrics]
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
        if doubt := _scores.doubt([list(runs) for _, runs in groups]):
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


def _variant_rows(study: Study, outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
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


def _run_rows(outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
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
