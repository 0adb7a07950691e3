"""Writes a finished sweep as Markdown tables, CSV files and plots."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from ed_jax import plots, storage
from ed_jax.analysis import correlation, tables
from ed_jax.studies import statistics, sweep_plots
from ed_jax.studies.design import Study, describe, describe_value
from ed_jax.studies.formatting import NumberFormat, decimals_for, is_percent, title, unit
from ed_jax.studies.outcomes import Outcome, Summary, baseline_of, group_by_choice, summarize
from ed_jax.studies.statistics import Result, validation_score

# The table shows these beside the study's own metrics.
_FURTHER_METRICS = ("train_accuracy", "train_return", "ed")


def write_report(study: Study, outcomes: Sequence[Outcome], folder: epath.Path) -> str:
    """Writes `NAME.md`, `NAME.csv`, `NAME_runs.csv` and the plots, and returns the Markdown."""
    if any(variant.pool for variant in study.variants):
        return _write_pools(study, outcomes, folder)
    text = markdown(study, outcomes)
    files = {
        f"{study.name}.md": text,
        f"{study.name}.csv": tables.to_csv(variant_rows(study, outcomes)),
        f"{study.name}_runs.csv": tables.to_csv(run_rows(outcomes)),
        f"{study.name}.png": plots.to_png(sweep_plots.scores(study, outcomes)),
    }
    step_costs = {outcome.flops for outcome in outcomes if math.isfinite(outcome.flops)}
    if len(step_costs) > 1:
        figure = sweep_plots.gain_against_cost(study, outcomes)
        files[f"{study.name}_cost.png"] = plots.to_png(figure)
    if any(run.main_score == "return" for outcome in outcomes for run in outcome.runs):
        figure = sweep_plots.learning_curves(outcomes, folder)
        files[f"{study.name}_curves.png"] = plots.to_png(figure)
    storage.write_own(folder, files)
    return text


def _write_pools(study: Study, outcomes: Sequence[Outcome], folder: epath.Path) -> str:
    """Writes `NAME.md`, `NAME_runs.csv` and a plot for each pool, and returns the Markdown."""
    varied_keys = sorted({key for variant in study.variants for key in variant.overrides})
    pools: dict[str, list[correlation.Model]] = {variant.pool: [] for variant in study.variants}
    rows = []
    diverged = []
    for variant, outcome in zip(study.variants, outcomes, strict=True):
        settings = {key: outcome.settings[key] for key in varied_keys}
        for run in outcome.runs:
            rows.append(_pool_row(variant.pool, settings, run))
            if run.results:
                values = tuple(settings.values())
                pools[variant.pool].append(
                    correlation.Model(variant.name, values, run.results, run.seed)
                )
            else:
                diverged.append(f"{variant.name}, seed {run.seed}")
    text = "\n".join(
        f"{tables.escape(pool)}: {correlation.markdown(models)}" for pool, models in pools.items()
    )
    if diverged:
        text += f"\nDiverged, and left out: {tables.escape('; '.join(diverged))}.\n"
    files: dict[str, str | bytes] = {
        f"{study.name}.md": text,
        f"{study.name}_runs.csv": tables.to_csv(rows),
    }
    for pool, models in pools.items():
        suffix = re.sub(r"\W+", "_", pool.lower()).strip("_")
        files[f"{study.name}_{suffix}.png"] = plots.to_png(correlation.figure(models))
    storage.write_own(folder, files)
    return text


def _pool_row(pool: str, settings: Mapping[str, Any], run: Result) -> dict[str, Any]:
    results = run.results or {}
    return {
        "pool": pool,
        **settings,
        "seed": run.seed,
        "diverged": run.results is None,
        "folder": run.folder,
        **{name: value for name, value in results.items() if isinstance(value, float)},
    }


def markdown(study: Study, outcomes: Sequence[Outcome]) -> str:
    """Writes the table of the variants and that of their trials, each with its notes."""
    # What concerns the data is the same in every run.
    any_results = next((run.results for run in outcomes[0].runs if run.results), {})
    blocks = [
        _variants_table(study, outcomes, any_results.get("majority_class")),
        _intervals_note(study, outcomes),
    ]
    if absent := any_results.get("absent_tests"):
        blocks.append(f"Absent test sets, without which there is no mean: {', '.join(absent)}.\n")
    tuned = [outcome for outcome in outcomes if outcome.trials]
    if tuned:
        blocks.append(_trials_table(study, tuned))
    for outcome in tuned:
        if doubt := statistics.doubt(group_by_choice(outcome.trials)):
            blocks.append(f"For {tables.escape(outcome.name)}: {doubt}.\n")
    return "\n".join(blocks)


def _variants_table(
    study: Study, outcomes: Sequence[Outcome], majority_scores: Mapping[str, float] | None
) -> str:
    """Tabulates each variant, and the scores of always predicting the commonest class, if known."""
    further = [metric for metric in _FURTHER_METRICS if metric not in study.metrics]
    header = ["Variant", "Chosen"]
    for metric in study.metrics:
        header += [title(metric), "Difference [95%]"]
    header += [*map(title, further), "Step FLOPs"]
    rows = [
        _variant_cells(study, outcome, baseline_of(outcome, outcomes), further)
        for outcome in outcomes
    ]
    if majority_scores:
        by_heading = {
            title(metric): NumberFormat(decimals=2).number(unit(metric) * majority_scores[metric])
            for metric in study.metrics
            if metric in majority_scores
        }
        rows.append(["majority class", *(by_heading.get(heading, "") for heading in header[1:])])
    return tables.markdown([header, *rows])


def _variant_cells(
    study: Study, outcome: Outcome, baseline: Outcome, further: Sequence[str]
) -> list[str]:
    if outcome.runs:
        diverged = sum(run.results is None for run in outcome.runs)
        chosen = describe(outcome.choice)
    else:
        diverged = len(study.seeds)
        chosen = ""
    note = f" ({diverged} of {len(study.seeds)} seeds diverged)" if diverged else ""
    cells = [outcome.name + note, chosen]
    for metric in study.metrics:
        summary = summarize(outcome, baseline, metric)
        cells.append(_spread(summary, metric))
        cells.append("" if outcome is baseline else _difference(summary, metric))
    cells += [_spread(summarize(outcome, baseline, metric), metric) for metric in further]
    return [*cells, f"{outcome.flops / baseline.flops:.2f}×"]


def _number_format(size: float, signed: bool = False) -> NumberFormat:
    """Chooses two decimals, or as many as show two digits of a small `size`."""
    return NumberFormat(decimals_for(size, digits=2, at_least=2), signed)


def _spread(summary: Summary, metric: str) -> str:
    mean = unit(metric) * summary.mean
    return _number_format(mean).spread(mean, unit(metric) * summary.std)


def _difference(summary: Summary, metric: str) -> str:
    mean = unit(metric) * summary.difference
    margin = unit(metric) * summary.margin
    if math.isnan(margin):
        return NumberFormat(decimals=2, signed=True).number(mean)
    return _number_format(margin, signed=True).interval(mean, mean - margin, mean + margin)


def _intervals_note(study: Study, outcomes: Sequence[Outcome]) -> str:
    """Says what the table's spreads and intervals cover."""
    samples = [
        statistics.sample(outcome.runs, metric) for outcome in outcomes for metric in study.metrics
    ]
    has_jackknife = [sample.left_out is not None for sample in samples if len(sample.values)]
    if not any(has_jackknife):
        covered = "the seeds only"
    elif all(has_jackknife):
        covered = "the seeds and the examples"
    else:
        covered = "the seeds and the examples (the seeds only, where a run stored no jackknife)"
    names_baselines = any(outcome.baseline for outcome in outcomes)
    reference = "each row's baseline" if names_baselines else "the first row"
    return (
        f"Mean ± standard deviation over seeds {', '.join(map(str, study.seeds))}. Differences "
        f"from {reference} are paired, and their intervals cover {covered}.\n"
    )


def _trials_table(study: Study, tuned: Sequence[Outcome]) -> str:
    main_scores = (run.main_score for outcome in tuned for run in outcome.trials if run.results)
    heading = title(f"validation_{next(main_scores, 'accuracy')}")
    seeds = ", ".join(map(str, study.tuning_seeds))
    header = ["Variant", f"{heading} of each trial, seeds {seeds}"]
    return tables.markdown([header, *([outcome.name, _trials_cell(outcome)] for outcome in tuned)])


def _trials_cell(outcome: Outcome) -> str:
    """Writes a variant's trials as `key = value: score; value: score`."""
    trials = []
    for runs in group_by_choice(outcome.trials):
        values = " / ".join(map(describe_value, runs[0].choice.values()))
        trials.append(f"{values}: {_trial_score(runs)}")
    return f"{' / '.join(outcome.choice)} = {'; '.join(trials)}"


def _trial_score(runs: Sequence[Result]) -> str:
    score = unit(runs[0].main_score) * validation_score(runs)
    if not math.isfinite(score):
        return "diverged"
    return f"{score:.1f}" if abs(score) >= 1 else f"{score:.3g}"


def variant_rows(study: Study, outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
    """Lists the rows of `NAME.csv`, one for each variant."""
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
            row[f"{metric}_mean"] = summary.mean
            row[f"{metric}_std"] = summary.std
            row[f"{metric}_difference"] = summary.difference
            row[f"{metric}_difference_low"] = summary.difference - summary.margin
            row[f"{metric}_difference_high"] = summary.difference + summary.margin
        rows.append(row)
    return rows


def run_rows(outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
    """Lists the rows of `NAME_runs.csv`, one for each trial and each reported run."""
    rows = []
    for outcome in outcomes:
        unreported = [run for run in outcome.trials if run not in outcome.runs]
        rows += [_run_row(outcome.name, run, reported=False) for run in unreported]
        rows += [_run_row(outcome.name, run, reported=True) for run in outcome.runs]
    return rows


def _run_row(variant: str, run: Result, reported: bool) -> dict[str, Any]:
    row = {
        "variant": variant,
        "setting": describe(run.choice),
        "seed": run.seed,
        "reported": reported,
        "diverged": run.results is None,
        "folder": run.folder,
    }
    for name, value in (run.results or {}).items():
        # Rejected trials show no test score, which would invite choosing on it.
        hidden = not reported and name.startswith("test")
        if _is_listed(name, run.main_score) and not hidden:
            row[name] = value
    return row


def _is_listed(name: str, main_score: str) -> bool:
    """Says whether an entry of `results.json` gets a column in `NAME_runs.csv`."""
    endings = ("loss", "return_stderr", "_mae", "_r2", f"_{main_score}")
    is_score = is_percent(name) or name.endswith(endings)
    return is_score or name in ("ed", "ed_stderr", "steps_per_second")
