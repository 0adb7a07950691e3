"""Which predictor follows the generalisation gap? The table and plots for pools of models."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from ed_jax import measures, plots
from ed_jax.analysis import tables

# A model fits its training set from this accuracy on.
FITTED = 0.99
# The title of each predictor, by its key in a run's results. A key that ends in `_` stands for a
# family, with one member for each radius.
PREDICTORS = {
    "ed_ranking": "ED, ranking form",
    "ed_softmax": "ED",
    "ed_softmax_no_pca": "ED, no PCA",
    "ed_softmax_normalized": "ED, normalised",
    "ed_softmax_normalized_no_pca": "ED, normalised, no PCA",
    "ed_raw": "ED of logits",
    "ed_raw_no_pca": "ED of logits, no PCA",
    "ed_raw_normalized": "ED of logits, normalised",
    "ed_raw_normalized_no_pca": "ED of logits, normalised, no PCA",
    "sharpness_": "sharpness",
    "sharpness_over_margin_": "sharpness of logits ÷ margin",
    "adaptive_sharpness_": "adaptive sharpness",
    "adaptive_sharpness_over_margin_": "adaptive sharpness of logits ÷ margin",
    "l2_norm": "L2 norm",
    "jacobian_norm": "Jacobian norm",
    "jacobian_norm_over_margin": "Jacobian norm ÷ margin",
    "mixup_accuracy": "mixup accuracy",
    "logit_margin": "margin",
    "logit_spread_over_margin": "logits' deviation ÷ margin",
    "train_loss": "training loss",
}


class Model(NamedTuple):
    """One trained model in a pool, which is a set of models that are compared together."""

    name: str
    settings: tuple[Any, ...]  # Its hyperparameters.
    results: Mapping[str, Any]
    seed: int = 0

    @property
    def gap(self) -> float:
        """The generalisation gap, which is training accuracy less test accuracy."""
        return float(self.results["train_accuracy"] - self.results["test_accuracy"])

    @property
    def fits(self) -> bool:
        """Whether it fits its training set."""
        return bool(self.results["train_accuracy"] >= FITTED)


def predictors(models: Sequence[Model]) -> dict[str, str]:
    """Returns the title of each predictor that all the models have, by its key.

    Of a family such as sharpness, it picks the radius that follows the gap best.
    """
    shared_keys = _shared_keys(models)
    titles = {}
    for name, title in PREDICTORS.items():
        if name in shared_keys:
            titles[name] = title
            continue
        family = [key for key in shared_keys if re.fullmatch(rf"{name}[\d.e+-]+", key)]
        if family:
            best_key = _best_correlated(models, family)
            titles[best_key] = f"{title}, ρ={best_key.removeprefix(name)}"
    return titles


def _shared_keys(models: Sequence[Model]) -> list[str]:
    """Lists the keys under which every model's results have a finite float."""
    if not models:
        return []

    def is_finite_float(value: Any) -> bool:
        return isinstance(value, float) and math.isfinite(value)

    return [
        key
        for key in models[0].results
        if all(is_finite_float(model.results.get(key)) for model in models)
    ]


def _best_correlated(models: Sequence[Model], keys: Sequence[str]) -> str:
    """Picks the predictor with the highest Pearson correlation. One without any comes last."""

    def pearson(key: str) -> float:
        value = measures.pearson(*_values_and_gaps(models, key)).value
        return -math.inf if math.isnan(value) else value

    return max(keys, key=pearson)


def _values_and_gaps(models: Sequence[Model], key: str) -> tuple[list[float], list[float]]:
    return [model.results[key] for model in models], [model.gap for model in models]


def markdown(models: Sequence[Model]) -> str:
    """Tabulates each predictor's correlation with the gap.

    It is given over all models, within groups, and among the models that fit their training set.
    """
    fitted = [model for model in models if model.fits]
    text = f"{len(models)} models, of which {len(fitted)} reach {FITTED:.0%} in training.\n"
    if len(models) < 3:
        return text + "A correlation needs three.\n"
    rows = [["Predictor", "Pearson r", "Kendall τ", "Within groups", "r, fitted", "τ, fitted"]]
    for key, title in predictors(models).items():
        values, gaps = _values_and_gaps(models, key)
        fitted_values, fitted_gaps = _values_and_gaps(fitted, key)
        scores = (
            measures.pearson(values, gaps),
            measures.kendall(values, gaps),
            measures.granulated_kendall(values, gaps, [model.settings for model in models]),
            measures.pearson(fitted_values, fitted_gaps),
            measures.kendall(fitted_values, fitted_gaps),
        )
        rows.append([title, *map(_format_score, scores)])
    return f"{text}\n{tables.markdown(rows)}"


def _format_score(score: measures.Score) -> str:
    if math.isnan(score.value):
        return ""
    if score.low < score.high:
        return f"{score.value:.2f} [{score.low:.2f}, {score.high:.2f}]"
    return f"{score.value:.2f}"


def figure(models: Sequence[Model]) -> Figure:
    """Plots each predictor against the gap. Models that fit their training set are filled dots."""
    titles = predictors(models)
    drawing, axes = plots.new_axes(max(len(titles), 1), 2.5, 2.4, columns=5)
    for ax, (key, title) in zip(axes, titles.items(), strict=False):
        fits = [model.fits for model in models]
        values, gaps = _values_and_gaps(models, key)
        plots.plot_predictor(values, gaps, name=title, filled=fits, ax=ax)
    return drawing
