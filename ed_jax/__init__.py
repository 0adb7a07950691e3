"""Effective Degree (ED): measure and penalise how far a model is from linear.

Importing this package loads the method only, which needs jax, numpy and chex.
"""

from ed_jax import _compat
from ed_jax.core.bases import basis_matrix
from ed_jax.core.config import EDConfig
from ed_jax.core.degree import PathFit, effective_degree, fit_path, path_ed
from ed_jax.core.errors import InputError
from ed_jax.core.estimate import EDEstimate, estimate_ed
from ed_jax.core.fit import fit_coefficients
from ed_jax.core.measure import measure_ed
from ed_jax.core.nodes import sample_nodes
from ed_jax.core.paths import interpolate, pair_examples
from ed_jax.core.pca import pca_scores
from ed_jax.core.penalty import Paths, ed_penalty, paths_ed, sample_paths
from ed_jax.core.schedule import ramp_schedule

_compat.install()

__version__ = "0.1.0"

__all__ = [
    "EDConfig",
    "EDEstimate",
    "InputError",
    "PathFit",
    "Paths",
    "basis_matrix",
    "ed_penalty",
    "effective_degree",
    "estimate_ed",
    "fit_coefficients",
    "fit_path",
    "interpolate",
    "measure_ed",
    "pair_examples",
    "path_ed",
    "paths_ed",
    "pca_scores",
    "ramp_schedule",
    "sample_nodes",
    "sample_paths",
]
