"""Measurements of several models or checkpoints as a table, JSON, plots and a page."""

from collections.abc import Sequence

import numpy as np
from etils import epath

from ed_jax import plots, storage
from ed_jax.analysis import correlation, tables
from ed_jax.analysis.run_measurement import Measurement
from ed_jax.core.measuring.estimate import CONVERGED_TAIL
from ed_jax.reporting import figures
from ed_jax.reporting.page import Report

FILE, PAGE = "measurements.json", "report.html"
_MAX_CURVES = 10
_SCORES = {"accuracy": "(%)", "rmse": "RMSE", "mean_average_precision": "mAP (%)"}
_ALIKE = 0.01  # In the training accuracy, R² or mean average precision.


def write_records(found: Sequence[Measurement], folder: epath.Path) -> None:
    """Writes `measurements.json`."""
    storage.write_own(folder, {FILE: [_record(measurement) for measurement in found]})


def write_report(found: Sequence[Measurement], folder: epath.Path) -> str:
    """Writes the page and the plots, and returns the tables."""
    last = list({m.reading.name: m for m in found}.values())
    notes = []
    if len(last) > 1:
        why = _why_not_ranked(last)
        last = last if why else sorted(last, key=lambda m: m.figures["ed_ranking"])
        notes = [why or _ranked(last)]
    readings = []
    for m in last:
        rows = [{"step": x.step, **x.figures} for x in found if x.reading.name == m.reading.name]
        history = rows if len(rows) > 1 else m.reading.history
        readings.append(m.reading._replace(history=history, scores=_scores(m)))
    shown = next(reading for reading in readings if reading.paths)
    drawn = {"spectrum": figures.spectra(readings[:_MAX_CURVES])}
    drawn["path"] = figures.path(shown.paths[0], shown)
    if len(last) < len(found):
        drawn["training"] = figures.history(readings[:_MAX_CURVES])
    text = _table([x for m in last for x in found if x.reading.name == m.reading.name])
    if notes:
        text += (
            f"{tables.escape(notes[0])}\nLowest ED: {tables.escape(_lowest(last, 'estimate'))}\n"
        )
    pool = [
        correlation.Model(m.reading.name, (), {_form(m): m.figures["ed"], **m.figures})
        for m in last
        if "test_accuracy" in m.figures
    ]
    if len(pool) > 2:
        text += f"\nCorrelation with the generalisation gap: {correlation.markdown(pool)}"
        drawn["predictors"] = correlation.figure(pool)
    storage.write_own(folder, {f"{name}.png": plots.to_png(x) for name, x in drawn.items()})
    title = "Effective degree" + f" of {last[0].reading.name}" * (len(last) == 1)
    Report(readings, title, notes).save(folder / PAGE)
    return text


def _why_not_ranked(found: Sequence[Measurement]) -> str:
    start = "These models cannot be ranked"
    if len({(m.data, m.reading.ranking.config.output) for m in found}) > 1:
        return f"{start}, as their data or their outputs differ."
    scores = ("accuracy", "r2", "mean_average_precision")
    score = next((s for s in scores if all(f"train_{s}" in m.figures for m in found)), "")
    if not score:
        return f"{start}: without labels, it is unknown whether they have fitted alike."
    fits = [m.figures[f"train_{score}"] for m in found]
    if max(fits) - min(fits) <= _ALIKE + 1e-9:
        return ""
    low, high = (plots.format_score(score, x) for x in (min(fits), max(fits)))
    return (
        f"{start}, as they have not fitted alike: their training {plots.score_words(score)} runs "
        f"from {low} to {high}."
    )


def _ranked(found: Sequence[Measurement]) -> str:
    unfitted = min(m.figures.get("train_accuracy", 1) for m in found) < correlation.FITTED
    return (
        f"They have fitted alike, and are in the order of the ranking form. First is "
        f"{_lowest(found, 'ranking')}"
        + " Its evidence is from models that fit 99% of their data, as these do not."
        * unfitted
    )


def _lowest(found: Sequence[Measurement], form: str) -> str:
    """Compares the two lowest path by path, where they were measured on the same paths."""
    low, high = sorted((m.reading for m in found), key=lambda r: float(getattr(r, form)))[:2]
    first, second = getattr(high, form), getattr(low, form)
    mean, stderr, how = first.mean - second.mean, np.hypot(first.stderr, second.stderr), ""
    if np.array_equal(first.pairs, second.pairs):
        stderr, how = (first - second).stderr, ", paired by path"
    verdict = "" if mean > 2 * stderr else " That is within the noise."
    return f"{low.name}, below {high.name} by {mean:.3g} ± {stderr:.2g}{how}.{verdict}"


def _form(measurement: Measurement) -> str:
    config = measurement.reading.estimate.config
    return f"ed_{config.output}{'_normalized' * config.normalize}"


def _record(measurement: Measurement) -> dict[str, object]:
    estimate = measurement.reading.estimate
    return {
        "model": measurement.reading.name,
        "step": measurement.step,
        **measurement.figures,
        **measurement.settings,
        "ed_settings": measurement.settings["ed_settings"] | {"num_paths": len(estimate.per_path)},
        "spectrum": estimate.spectrum.tolist(),
        "per_path": estimate.per_path.tolist(),
    }


def _scores(measurement: Measurement) -> dict[str, str]:
    return {
        f"{split.title()} {shown}": plots.format_score(score, value).rstrip("%")
        for score, shown in _SCORES.items()
        for split in ("train", "test")
        if (value := measurement.figures.get(f"{split}_{score}")) is not None
    }


def _table(found: Sequence[Measurement]) -> str:
    rivals = [
        key
        for key in found[0].figures
        if key.startswith(tuple(correlation.PREDICTORS))
        and not key.endswith(("_stderr", "train_loss"))
        and key not in (_form(found[0]), "ed_ranking")
    ]
    scores = list({name: None for measurement in found for name in _scores(measurement)})
    rows = [["Model", "Step", "ED", "Ranking form", "Paths", "Tail", *scores, *rivals]]
    for measurement in found:
        (name, estimate, ranking, *_), step, own = measurement[:3]
        rows.append(
            [name, f"{step:,}" if step else ""]
            + [f"{x.mean:.4g} ± {x.stderr:.2g}" for x in (estimate, ranking)]
            + [str(len(estimate.per_path)), f"{estimate.tail:.1%}"]
            + [_scores(measurement).get(score, "") for score in scores]
            + [f"{own[key]:.4g}" if key in own else "" for key in rivals]
        )
    config = found[0].reading.estimate.config
    outputs = " or ".join(dict.fromkeys(m.reading.estimate.config.output for m in found))
    return tables.markdown(rows) + (
        f"\nED ± its standard error, at r={config.num_nodes}, K={config.degree}, "
        f"pca_dim={config.pca_dim}, on {outputs} outputs. Tail is the share of ED in the top "
        f"quarter of degrees: above {CONVERGED_TAIL:.0%}, ED still grows with measure.degree.\n"
    )
