"""From the tallies of all paths to the estimate, which is refused if it would mislead."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ed_jax.core.checks.activation import Ending, activated_twice
from ed_jax.core.checks.arguments import refuse_nodes_outside
from ed_jax.core.compiling import Effort, jit_with
from ed_jax.core.config import EDConfig
from ed_jax.core.errors import Flaw, RoundingError, nan_if, refuse_if
from ed_jax.core.measuring.configs import ByOutput, OutputConfigs, about_output
from ed_jax.core.measuring.estimate import EDEstimate, mean_and_stderr
from ed_jax.core.measuring.models import Survey
from ed_jax.core.measuring.tally import Tally
from ed_jax.core.numerics import safe_divide

# The share of ED that one more rounding of a model's outputs may add.
_MAX_ROUNDING = 0.02


class _Faults(NamedTuple):
    nothing_kept: jax.Array
    outputs_not_finite: jax.Array
    no_unit: jax.Array
    ed_not_finite: jax.Array
    like_probabilities: jax.Array
    inflated_by_rounding: jax.Array


def summarize(
    configs: OutputConfigs, survey: Survey, tallies: ByOutput, pairs: Any, *flaws: Flaw
) -> Any:
    """The `EDEstimate`, or for a model that returns a dict, a dict of them."""
    estimates = {}
    for name, tally in tallies.items():
        config = dataclasses.replace(configs[name], num_paths=len(pairs))
        estimate, faults = jit_with(Effort.NONE, _estimate)(tally, pairs)
        nodes_outside = refuse_nodes_outside(tally.node_range)
        refused = _refuse(faults, name, config, survey.endings[name])
        estimates[name] = nan_if(estimate, *flaws, nodes_outside, *refused)._replace(config=config)
    return estimates.get(None, estimates)


def _estimate(tally: Tally, pairs: jax.Array) -> tuple[EDEstimate, _Faults]:
    fits, weights = tally.fits, tally.kept
    counted = weights > 0

    def average(x: jax.Array) -> jax.Array:
        return jnp.sum(x * weights.reshape(-1, *(1,) * (x.ndim - 1)), axis=0) / weights.sum()

    eds, spectra, sizes, no_unit = fits.ed, fits.spectrum, None, jnp.array(False)
    if fits.size is not None:  # The ranking form is in units of the mean size.
        unit = average(fits.size)
        eds, spectra, sizes = (safe_divide(x, unit) for x in (eds, spectra, fits.size))
        no_unit = ~fits.size.any() & fits.ed.any()
    mean, stderr = mean_and_stderr(eds, weights, sizes)
    estimate = EDEstimate(
        mean=mean,
        stderr=stderr,
        per_path=jnp.where(counted, eds, jnp.nan),
        spectrum=average(spectra),
        residual=safe_divide(average(fits.missed), average(fits.variance)),
        config=None,
        pairs=pairs,
        spectra=jnp.where(counted[:, None], spectra, jnp.nan),
        tail=safe_divide(average(fits.tail), average(fits.ed)),
        kept=weights,
        sizes=sizes,
        passes=tally.passes,
    )
    return estimate, _Faults(
        nothing_kept=~counted.any(),
        outputs_not_finite=fits.not_finite.any(),
        no_unit=no_unit,
        ed_not_finite=~jnp.isfinite(mean),
        like_probabilities=~fits.like_logits.any() & fits.variance.any(),
        inflated_by_rounding=average(tally.rounding) > _MAX_ROUNDING * average(fits.ed),
    )


def _refuse(faults: _Faults, name: Any, config: EDConfig, ending: Ending) -> list[Flaw]:
    def refuse(fault: jax.Array, message: str) -> Flaw:
        return refuse_if(fault, about_output(name, message))

    flaws = [
        refuse(
            faults.nothing_kept,
            "where is never true at both ends of a path, so nothing was measured. It marks the "
            "positions to keep; if it is right, raise num_paths.",
        ),
        refuse(
            faults.outputs_not_finite,
            "The model gave NaN or infinite outputs. Check its parameters and the data, and any "
            "function for path.",
        ),
        refuse(
            faults.no_unit,
            "The outputs have no margin or spread on the data, so there is nothing to divide "
            "their ED by. Use EDConfig.for_measuring().",
        ),
        refuse(
            faults.ed_not_finite,
            "The outputs are finite, but their ED is not. Check any function for basis or "
            "weights, or scale the outputs down.",
        ),
    ]
    # Rows that always sum to 1 are no accident. But one logit may well stay within [0, 1].
    surely_rows = config.output == "softmax" and not config.scale_free
    if config.output != "raw" and (surely_rows or ending is Ending.UNKNOWN):
        flaws.append(refuse(faults.like_probabilities, activated_twice(config.output)))
    rounding = (
        "The model rounds to bfloat16 or float16, and the steps that this leaves along a path are "
        "a real share of its ED. Let it compute in float32, without autocast or cuDNN's attention."
    )
    flaws.append(
        refuse_if(faults.inflated_by_rounding, about_output(name, rounding), RoundingError)
    )
    return flaws
