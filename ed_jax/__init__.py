"""Effective Degree (ED): measure and penalise how far a model is from linear.

Importing this package loads the method only, which needs jax, numpy and chex.
"""

from typing import TYPE_CHECKING, Any

from ed_jax.core.bases import basis_matrix
from ed_jax.core.config import EDConfig
from ed_jax.core.degree import PathFit, effective_degree, fit_path, path_ed
from ed_jax.core.errors import InputError
from ed_jax.core.fit import fit_coefficients
from ed_jax.core.measuring.estimate import EDByClass, EDDifference, EDEstimate
from ed_jax.core.measuring.from_source import measure_ed
from ed_jax.core.measuring.in_memory import estimate_ed
from ed_jax.core.nodes import sample_nodes
from ed_jax.core.pairs import nearest_pairs, pair_examples, pairs_across_classes, pairs_within_class
from ed_jax.core.paths import Paths, interpolate
from ed_jax.core.pca import pca_scores
from ed_jax.core.penalty import ed_penalty, paths_ed, ramp_schedule, sample_paths

if TYPE_CHECKING:
    from ed_jax.reporting.page import Report, report

__version__ = "0.2.0"

__all__ = [
    "EDByClass",
    "EDConfig",
    "EDDifference",
    "EDEstimate",
    "InputError",
    "PathFit",
    "Paths",
    "Report",
    "basis_matrix",
    "ed_penalty",
    "effective_degree",
    "estimate_ed",
    "fit_coefficients",
    "fit_path",
    "interpolate",
    "measure_ed",
    "nearest_pairs",
    "pair_examples",
    "pairs_across_classes",
    "pairs_within_class",
    "path_ed",
    "paths_ed",
    "pca_scores",
    "ramp_schedule",
    "report",
    "sample_nodes",
    "sample_paths",
]


def __getattr__(name: str) -> Any:
    """The report needs matplotlib and jinja2, so it is imported when it is first used."""
    if name not in ("Report", "report"):
        raise AttributeError(f"module 'ed_jax' has no attribute {name!r}")
    from ed_jax.reporting import page

    return getattr(page, name)
