"""Measurements of several models or checkpoints as a table, JSON and plots."""

from collections.abc import Sequence

import numpy as np
from etils import epath
from matplotlib.figure import Figure

from ed_jax import plots, storage
from ed_jax.analysis import correlation, tables
from ed_jax.analysis.measure import ExamplePath, Measurement
from ed_jax.core.estimate import CONVERGED_TAIL

FILE = "measurements.json"
_MAX_LABELS = 10


def write_records(found: Sequence[Measurement], folder: epath.Path) -> None:
    """Writes `measurements.json`."""
    storage.write_own(folder, {FILE: [_record(measurement) for measurement in found]})


def write_report(found: Sequence[Measurement], path: ExamplePath, folder: epath.Path) -> str:
    """Writes the plots, and returns the tables. `path` is the first model's."""
    figures = {"spectrum": _spectra(found)}
    figures["path"], (ax,) = plots.new_axes(1, 6.5, 4.6)
    (alphas, outputs, images, names), config = path, found[0].estimate.config
    plots.plot_path(alphas, outputs, config=config, images=images, names=names, ax=ax)
    text = _table(found)
    last = {measurement.name: measurement for measurement in found}
    if len(last) < len(found):
        figures["training"] = _over_training(found)
    if len(last) > 1:
        text += _simplest(list(last.values()))
    pool = [
        correlation.Model(m.name, (), {_form(m): m.figures["ed"], **m.figures})
        for m in last.values()
        if "test_accuracy" in m.figures
    ]
    if len(pool) > 2:
        text += f"\nCorrelation with the generalisation gap: {correlation.markdown(pool)}"
        figures["predictors"] = correlation.figure(pool)
    storage.write_own(folder, {f"{name}.png": plots.to_png(x) for name, x in figures.items()})
    return text


def _form(measurement: Measurement) -> str:
    config = measurement.estimate.config
    return f"ed_{config.output}{'_normalized' * config.normalize}"


def _record(measurement: Measurement) -> dict[str, object]:
    estimate = measurement.estimate
    return {
        "model": measurement.name,
        "step": measurement.step,
        **measurement.figures,
        **measurement.settings,
        "ed_settings": measurement.settings["ed_settings"] | {"num_paths": len(estimate.per_path)},
        "spectrum": estimate.spectrum.tolist(),
        "per_path": estimate.per_path.tolist(),
    }


def _table(found: Sequence[Measurement]) -> str:
    rivals = [
        key
        for key in found[0].figures
        if key.startswith(tuple(correlation.PREDICTORS))
        and not key.endswith(("_stderr", "train_loss"))
        and key != _form(found[0])
    ]
    main = (s for s in ("rmse", "mean_average_precision") if f"train_{s}" in found[0].figures)
    score = next(main, "accuracy")
    shown = {"accuracy": "(%)", "rmse": "RMSE", "mean_average_precision": "mAP (%)"}[score]
    rows = [["Model", "Step", "ED", "Paths", "Tail", f"Train {shown}", f"Test {shown}", *rivals]]
    for name, step, estimate, figures, _ in found:
        scores = (figures.get(f"{split}_{score}") for split in ("train", "test"))
        rows.append(
            [
                name,
                f"{step:,}" if step else "",
                f"{estimate.mean:.4g} ± {estimate.stderr:.2g}",
                str(len(estimate.per_path)),
                f"{estimate.tail:.1%}",
                *("" if x is None else plots.format_score(score, x).rstrip("%") for x in scores),
                *(f"{figures[key]:.4g}" if key in figures else "" for key in rivals),
            ]
        )
    config = found[0].estimate.config
    return tables.markdown(rows) + (
        f"\nED ± its standard error, at r={config.num_nodes}, K={config.degree}, "
        f"pca_dim={config.pca_dim}, on {config.output} outputs. Tail is the share of ED in the top "
        f"quarter of degrees: above {CONVERGED_TAIL:.0%}, ED still grows with measure.degree.\n"
    )


def _simplest(found: Sequence[Measurement]) -> str:
    """Compares the two lowest path by path, since all are measured on the same paths."""
    low, high = sorted(found, key=lambda measurement: measurement.figures["ed"])[:2]
    count = min(len(low.estimate.per_path), len(high.estimate.per_path))
    gaps = np.asarray(high.estimate.per_path[:count] - low.estimate.per_path[:count])
    stderr = gaps.std(ddof=1) / np.sqrt(count)
    verdict = "" if gaps.mean() > 2 * stderr else " That is within the noise."
    return (
        f"Lowest ED: {tables.escape(low.name)}, below {tables.escape(high.name)} by "
        f"{gaps.mean():.3g} ± {stderr:.2g}, paired by path.{verdict}\n"
    )


def _spectra(found: Sequence[Measurement]) -> Figure:
    figure, (ax,) = plots.new_axes(1, 6.5, 4)
    for name, step, estimate, *_ in found:
        label = f"{name[-40:]}, step {step:,}" if step else name[-40:]
        plots.plot_spectrum(estimate, label=label if len(found) <= _MAX_LABELS else "", ax=ax)
    return figure


def _over_training(found: Sequence[Measurement]) -> Figure:
    figure, (ax,) = plots.new_axes(1, 6.5, 4)
    for name in dict.fromkeys(measurement.name for measurement in found):
        rows = [{"step": m.step, **m.figures} for m in found if m.name == name]
        plots.plot_ed(rows, label=plots.literal(name[-40:]), ax=ax)
    return figure
