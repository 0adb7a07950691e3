"""Writes measurements of several models or checkpoints as a table, JSON, plots and a page."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from etils import epath
from matplotlib.figure import Figure

from ed_jax import plots, storage
from ed_jax.analysis import correlation, tables
from ed_jax.analysis.run_measurement import Measurement
from ed_jax.core.measuring.estimate import CONVERGED_TAIL
from ed_jax.reporting import figures
from ed_jax.reporting.page import Report
from ed_jax.reporting.reading import Reading

FILE = "measurements.json"
PAGE = "report.html"
_MAX_CURVES = 10
# The heading of each score's column, which follows "Train" or "Test".
_SCORE_HEADINGS = {"accuracy": "(%)", "rmse": "RMSE", "mean_average_precision": "mAP (%)"}
# Models have fitted alike if one of these training scores differs by no more than the tolerance.
_FIT_SCORES = ("accuracy", "r2", "mean_average_precision")
_FIT_TOLERANCE = 0.01


def write_records(measurements: Sequence[Measurement], folder: epath.Path) -> None:
    """Writes `measurements.json`."""
    storage.write_own(folder, {FILE: [_record(measurement) for measurement in measurements]})


def write_report(measurements: Sequence[Measurement], folder: epath.Path) -> str:
    """Writes the page and the plots, and returns the tables as Markdown.

    Measurements with the same name are checkpoints of one model, and the last stands for it.
    """
    checkpoints: dict[str, list[Measurement]] = {}
    for measurement in measurements:
        checkpoints.setdefault(measurement.reading.name, []).append(measurement)
    models, notes = _rank([series[-1] for series in checkpoints.values()])
    series_by_rank = [checkpoints[model.reading.name] for model in models]

    readings = [_reading_with_history(series) for series in series_by_rank]
    drawings = _draw(readings, with_history=len(models) < len(measurements))
    text = _table([checkpoint for series in series_by_rank for checkpoint in series])
    if notes:
        text += f"{tables.escape(notes[0])}\n"
        text += f"Lowest ED: {tables.escape(_describe_lowest(models, 'estimate'))}\n"

    pool = [_pool_member(model) for model in models if "test_accuracy" in model.figures]
    if len(pool) > 2:
        text += f"\nCorrelation with the generalisation gap: {correlation.markdown(pool)}"
        drawings["predictors"] = correlation.figure(pool)

    pictures = {f"{name}.png": plots.to_png(drawing) for name, drawing in drawings.items()}
    storage.write_own(folder, pictures)
    title = "Effective degree"
    if len(models) == 1:
        title += f" of {models[0].reading.name}"
    Report(readings, title, notes).save(folder / PAGE)
    return text


def _reading_with_history(checkpoints: Sequence[Measurement]) -> Reading:
    """Returns the last checkpoint's reading, with its scores and its figures over time.

    A lone checkpoint keeps the history from its run's log.
    """
    last = checkpoints[-1]
    reading = last.reading._replace(scores=_score_cells(last))
    if len(checkpoints) == 1:
        return reading
    history = [{"step": checkpoint.step, **checkpoint.figures} for checkpoint in checkpoints]
    return reading._replace(history=history)


def _draw(readings: Sequence[Reading], with_history: bool) -> dict[str, Figure]:
    """Draws the plots, and returns each under its file's stem."""
    detailed = next(reading for reading in readings if reading.paths)
    drawings = {
        "spectrum": figures.spectra(readings[:_MAX_CURVES]),
        "path": figures.path(detailed.paths[0], detailed),
    }
    if with_history:
        drawings["training"] = figures.history(readings[:_MAX_CURVES])
    return drawings


def _pool_member(model: Measurement) -> correlation.Model:
    results = {_predictor_key(model): model.figures["ed"], **model.figures}
    return correlation.Model(model.reading.name, settings=(), results=results)


def _rank(models: list[Measurement]) -> tuple[list[Measurement], list[str]]:
    """Sorts models by the ranking form of ED if they can be compared, and adds a note on that."""
    if len(models) < 2:
        return models, []
    if reason := _why_not_ranked(models):
        return models, [reason]
    ranked = sorted(models, key=lambda model: model.figures["ed_ranking"])
    note = (
        "They have fitted alike, and are in the order of the ranking form. First is "
        f"{_describe_lowest(ranked, 'ranking')}"
    )
    if min(model.figures.get("train_accuracy", 1) for model in ranked) < correlation.FITTED:
        note += " Its evidence is from models that fit 99% of their data, as these do not."
    return ranked, [note]


def _why_not_ranked(models: Sequence[Measurement]) -> str:
    """Says why the models cannot be ranked, or returns an empty string if they can."""
    opening = "These models cannot be ranked"
    setups = {(model.data, model.reading.ranking.config.output) for model in models}
    if len(setups) > 1:
        return f"{opening}, as their data or their outputs differ."
    shared_scores = [
        score for score in _FIT_SCORES if all(f"train_{score}" in model.figures for model in models)
    ]
    if not shared_scores:
        return f"{opening}: without labels, it is unknown whether they have fitted alike."
    score = shared_scores[0]
    fits = [model.figures[f"train_{score}"] for model in models]
    if max(fits) - min(fits) <= _FIT_TOLERANCE + 1e-9:
        return ""
    return (
        f"{opening}, as they have not fitted alike: their training {plots.score_words(score)} runs "
        f"from {plots.format_score(score, min(fits))} to {plots.format_score(score, max(fits))}."
    )


def _describe_lowest(models: Sequence[Measurement], form: Literal["estimate", "ranking"]) -> str:
    """Names the model with the lowest ED in one form, and says how far it is below the next.

    The two are compared path by path if they were measured on the same paths.
    """
    readings = [model.reading for model in models]
    lowest, runner_up = sorted(readings, key=lambda reading: float(getattr(reading, form)))[:2]
    low = getattr(lowest, form)
    high = getattr(runner_up, form)
    difference = high.mean - low.mean
    if np.array_equal(high.pairs, low.pairs):
        stderr = (high - low).stderr
        pairing = ", paired by path"
    else:
        stderr = np.hypot(high.stderr, low.stderr)
        pairing = ""
    text = f"{lowest.name}, below {runner_up.name} by {difference:.3g} ± {stderr:.2g}{pairing}."
    return text if difference > 2 * stderr else f"{text} That is within the noise."


def _predictor_key(measurement: Measurement) -> str:
    """Returns the key in `correlation.PREDICTORS` for the form that the main ED was measured in."""
    config = measurement.reading.estimate.config
    return f"ed_{config.output}_normalized" if config.normalize else f"ed_{config.output}"


def _record(measurement: Measurement) -> dict[str, object]:
    """Returns a measurement's entry in `measurements.json`."""
    estimate = measurement.reading.estimate
    return {
        "model": measurement.reading.name,
        "step": measurement.step,
        "input_shape": list(measurement.input_shape),
        **measurement.figures,
        **measurement.settings,
        "ed_settings": measurement.settings["ed_settings"] | {"num_paths": len(estimate.per_path)},
        "spectrum": estimate.spectrum.tolist(),
        "per_path": estimate.per_path.tolist(),
    }


def _score_cells(measurement: Measurement) -> dict[str, str]:
    """Formats the scores that a measurement has, each under its column's heading."""
    cells = {}
    for score, heading in _SCORE_HEADINGS.items():
        for split in ("train", "test"):
            value = measurement.figures.get(f"{split}_{score}")
            if value is not None:
                cells[f"{split.title()} {heading}"] = plots.format_score(score, value).rstrip("%")
    return cells


def _table(measurements: Sequence[Measurement]) -> str:
    """Returns a Markdown table with a row for each measurement, and its caption."""
    rivals = _rival_keys(measurements[0])
    all_headings = [heading for row in measurements for heading in _score_cells(row)]
    score_headings = list(dict.fromkeys(all_headings))
    header = ["Model", "Step", "ED", "Ranking form", "Paths", "Tail", *score_headings, *rivals]
    rows = [_row(measurement, score_headings, rivals) for measurement in measurements]

    configs = [measurement.reading.estimate.config for measurement in measurements]
    outputs = " or ".join(dict.fromkeys(config.output for config in configs))
    first = configs[0]
    shapes = " or ".join(dict.fromkeys(str(list(row.input_shape)) for row in measurements))
    return tables.markdown([header, *rows]) + (
        f"\nED ± its standard error, at r={first.num_nodes}, K={first.degree}, "
        f"pca_dim={first.pca_dim}, on {outputs} outputs. Tail is the share of ED in the top "
        f"quarter of degrees: above {CONVERGED_TAIL:.0%}, ED still grows with measure.degree. "
        f"The ranking form has settings of its own. One input has the shape {shapes}.\n"
    )


def _rival_keys(measurement: Measurement) -> list[str]:
    """Lists the predictors among a measurement's figures that need a column of their own."""
    already_shown = (_predictor_key(measurement), "ed_ranking")
    return [
        key
        for key in measurement.figures
        if key.startswith(tuple(correlation.PREDICTORS))
        and not key.endswith(("_stderr", "train_loss"))
        and key not in already_shown
    ]


def _row(
    measurement: Measurement, score_headings: Sequence[str], rivals: Sequence[str]
) -> list[str]:
    estimate = measurement.reading.estimate
    ranking = measurement.reading.ranking
    scores = _score_cells(measurement)
    values = measurement.figures
    return [
        measurement.reading.name,
        f"{measurement.step:,}" if measurement.step else "",
        f"{estimate.mean:.4g} ± {estimate.stderr:.2g}",
        f"{ranking.mean:.4g} ± {ranking.stderr:.2g}",
        str(len(estimate.per_path)),
        f"{estimate.tail:.1%}",
        *(scores.get(heading, "") for heading in score_headings),
        *(f"{values[key]:.4g}" if key in values else "" for key in rivals),
    ]
