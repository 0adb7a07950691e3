"""Studies: many runs of one base config, tuned on validation data and compared over seeds."""

from ed_jax.studies.comparison import compare
from ed_jax.studies.design import Times, Variant, study_config
from ed_jax.studies.sweep import run_study

__all__ = ["Times", "Variant", "compare", "run_study", "study_config"]
