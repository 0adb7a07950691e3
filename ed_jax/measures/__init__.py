"""Rival predictors of generalisation, and the scores that compare predictors.

Each predictor is a pure function of one batch of training data.
"""

from ed_jax.measures.predictors import jacobian_norms, l2_norm, mixup_hits
from ed_jax.measures.scoring import Score, granulated_kendall, kendall, pearson
from ed_jax.measures.worst_case import normalize_logits, sharpness

__all__ = [
    "Score",
    "granulated_kendall",
    "jacobian_norms",
    "kendall",
    "l2_norm",
    "mixup_hits",
    "normalize_logits",
    "pearson",
    "sharpness",
]
