"""Studies: many runs of one base config, tuned on validation data and compared over seeds."""

from ed_jax.studies._compare import compare
from ed_jax.studies._run import run_study
from ed_jax.studies.design import Times, Variant, study_config

__all__ = ["Times", "Variant", "compare", "run_study", "study_config"]
