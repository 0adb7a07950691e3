"""Effective Degree (ED): measure and penalise how far a model is from linear.

Each public name is imported when it is first used, so that `ed-jax --help` need not wait for jax.
The method needs only jax, numpy and chex. The report also needs matplotlib and jinja2.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ed_jax.core.bases import basis_matrix
    from ed_jax.core.config import EDConfig
    from ed_jax.core.degree import PathFit, effective_degree, fit_path, path_ed
    from ed_jax.core.errors import InputError
    from ed_jax.core.fit import fit_coefficients
    from ed_jax.core.measuring.estimate import EDByClass, EDDifference, EDEstimate
    from ed_jax.core.measuring.from_source import measure_ed
    from ed_jax.core.measuring.in_memory import estimate_ed
    from ed_jax.core.nodes import sample_nodes
    from ed_jax.core.pairs import (
        nearest_pairs,
        pair_examples,
        pairs_across_classes,
        pairs_within_class,
    )
    from ed_jax.core.paths import Paths, interpolate
    from ed_jax.core.pca import pca_scores
    from ed_jax.core.penalty import ed_penalty, paths_ed, ramp_schedule, sample_paths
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

_DEFINED_IN = {
    "EDByClass": "ed_jax.core.measuring.estimate",
    "EDConfig": "ed_jax.core.config",
    "EDDifference": "ed_jax.core.measuring.estimate",
    "EDEstimate": "ed_jax.core.measuring.estimate",
    "InputError": "ed_jax.core.errors",
    "PathFit": "ed_jax.core.degree",
    "Paths": "ed_jax.core.paths",
    "Report": "ed_jax.reporting.page",
    "basis_matrix": "ed_jax.core.bases",
    "ed_penalty": "ed_jax.core.penalty",
    "effective_degree": "ed_jax.core.degree",
    "estimate_ed": "ed_jax.core.measuring.in_memory",
    "fit_coefficients": "ed_jax.core.fit",
    "fit_path": "ed_jax.core.degree",
    "interpolate": "ed_jax.core.paths",
    "measure_ed": "ed_jax.core.measuring.from_source",
    "nearest_pairs": "ed_jax.core.pairs",
    "pair_examples": "ed_jax.core.pairs",
    "pairs_across_classes": "ed_jax.core.pairs",
    "pairs_within_class": "ed_jax.core.pairs",
    "path_ed": "ed_jax.core.degree",
    "paths_ed": "ed_jax.core.penalty",
    "pca_scores": "ed_jax.core.pca",
    "ramp_schedule": "ed_jax.core.penalty",
    "report": "ed_jax.reporting.page",
    "sample_nodes": "ed_jax.core.nodes",
    "sample_paths": "ed_jax.core.penalty",
}


def __getattr__(name: str) -> Any:
    if name not in _DEFINED_IN:
        raise AttributeError(f"module 'ed_jax' has no attribute {name!r}")
    value = getattr(importlib.import_module(_DEFINED_IN[name]), name)
    globals()[name] = value  # Later uses then find it without this function.
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
