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
# A name that ends in `_` stands for a family, with one member for each radius.
PREDICTORS = {
    "ed_ranking": "ED, ranking form",
    **{
        f"ed_{output}{how}{pca}": f"ED{of}{said}{', no PCA' * bool(pca)}"
        for output, of in (("softmax", ""), ("raw", " of logits"))
        for how, said in (("", ""), ("_normalized", ", normalised"))
        for pca in ("", "_no_pca")
    },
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
    """One member of a pool."""

    name: str
    settings: tuple[Any, ...]  # Its hyperparameters.
    results: Mapping[str, Any]
    seed: int = 0

    @property
    def gap(self) -> float:
        """Training accuracy less test accuracy."""
        return float(self.results["train_accuracy"] - self.results["test_accuracy"])

    @property
    def fits(self) -> bool:
        """Whether it fits its training set."""
        return bool(self.results["train_accuracy"] >= FITTED)


def predictors(models: Sequence[Model]) -> dict[str, str]:
    """The title of each predictor that all the models have. Sharpness gets its best radius."""
    shared = [
        key
        for key in (models[0].results if models else ())
        if all(isinstance(x := m.results.get(key), float) and math.isfinite(x) for m in models)
    ]
    titles = {}
    for name, title in PREDICTORS.items():
        if name in shared:
            titles[name] = title
        elif family := [key for key in shared if re.fullmatch(rf"{name}[\d.e+-]+", key)]:
            scores = {key: measures.pearson(*_columns(models, key)).value for key in family}
            best = max(family, key=lambda key: -2 if math.isnan(scores[key]) else scores[key])
            titles[best] = f"{title}, ρ={best.removeprefix(name)}"
    return titles


def _columns(models: Sequence[Model], key: str) -> tuple[list[float], list[float]]:
    return [model.results[key] for model in models], [model.gap for model in models]


def markdown(models: Sequence[Model]) -> str:
    """A pool's scores: pooled, within groups, and among the models that fit their training set."""
    fitted = [model for model in models if model.fits]
    text = f"{len(models)} models, of which {len(fitted)} reach {FITTED:.0%} in training.\n"
    if len(models) < 3:
        return text + "A correlation needs three.\n"
    rows = [["Predictor", "Pearson r", "Kendall τ", "Within groups", "r, fitted", "τ, fitted"]]
    for key, title in predictors(models).items():
        columns, among_fitted = _columns(models, key), _columns(fitted, key)
        scores = (
            measures.pearson(*columns),
            measures.kendall(*columns),
            measures.granulated_kendall(*columns, [model.settings for model in models]),
            measures.pearson(*among_fitted),
            measures.kendall(*among_fitted),
        )
        rows.append([title, *map(_cell, scores)])
    return f"{text}\n{tables.markdown(rows)}"


def _cell(score: measures.Score) -> str:
    if math.isnan(score.value):
        return ""
    return f"{score.value:.2f}" + f" [{score.low:.2f}, {score.high:.2f}]" * (score.low < score.high)


def figure(models: Sequence[Model]) -> Figure:
    """Each predictor against the gap."""
    titles = predictors(models)
    result, axes = plots.new_axes(max(len(titles), 1), 2.5, 2.4, columns=5)
    for ax, (key, title) in zip(axes, titles.items(), strict=False):
        fits = [model.fits for model in models]
        plots.plot_predictor(*_columns(models, key), name=title, filled=fits, ax=ax)
    return result
