"""Fits each path of a group, and keeps the few numbers of it that the estimate needs."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax.core.bases import Design, path_design
from ed_jax.core.checks.activation import are_probabilities
from ed_jax.core.checks.noise import epsilon_of_values
from ed_jax.core.config import EDConfig
from ed_jax.core.degree import FitSettings, fit_and_ed, weighted_size
from ed_jax.core.kernels.positions import over_positions
from ed_jax.core.measuring.configs import ByOutput
from ed_jax.core.measuring.groups import Group
from ed_jax.core.measuring.models import Model, Survey, float64_if_any
from ed_jax.core.measuring.ranking import centred_and_size
from ed_jax.core.measuring.sizes import PathOutputs
from ed_jax.core.numerics import safe_divide, upcast
from ed_jax.core.outputs import activate
from ed_jax.core.sharding import with_auto_sharding


class Fits(NamedTuple):
    """The results of a fit. In a `Tally`, they are means over each path's kept positions."""

    ed: jax.Array
    tail: jax.Array  # The part of `ed` that is in the top quarter of degrees.
    spectrum: jax.Array
    missed: jax.Array  # The squared error of the fit.
    variance: jax.Array  # The squared deviation from the path's mean.
    not_finite: jax.Array  # Whether an output is NaN or infinite.
    like_logits: jax.Array  # Whether the outputs are unlike what the activation gives.
    size: jax.Array | None  # Of the outputs at the ends, in the ranking form.


class Tally(NamedTuple):
    """What is kept of each path."""

    fits: Fits
    kept: jax.Array  # The share of positions that count.
    node_range: jax.Array  # [2]: the least node and the greatest.
    rounding: jax.Array  # What one more rounding of the outputs would add to its ED.
    passes: jax.Array  # At how many of its nodes the model ran.


def tally_group(
    model: Model, survey: Survey, chunk_size: int, params: Any, group: Group
) -> ByOutput:
    """Runs the model along a group of paths, and returns a `Tally` for each of its outputs."""
    tallies = ByOutput()
    for name, outputs in model.outputs(params, group, chunk_size).items():
        epsilon = epsilon_of_values(outputs.values) if model.on_host else survey.epsilon
        with float64_if_any(outputs.values):
            tally = tally_output(outputs, group.paths.alphas, model.configs[name], epsilon)
        tallies[name] = jax.device_get(tally) if model.on_host else tally
    return tallies


def tally_output(outputs: PathOutputs, alphas: Any, config: EDConfig, epsilon: float) -> Tally:
    """Fits one output along each path. `epsilon` is the precision that it was rounded to, or 0."""
    alphas = jnp.asarray(alphas, jnp.result_type(alphas, outputs.values))
    designs = jax.vmap(lambda a: path_design(a, config.degree, config.basis, config.weights))(
        alphas
    )
    return with_auto_sharding(
        _tally,
        outputs,
        alphas,
        designs,
        output=config.output,
        scale_free=config.scale_free,
        settings=FitSettings.from_config(config),
        epsilon=epsilon,
    )


@functools.partial(jax.jit, static_argnames=("output", "scale_free", "settings", "epsilon"))
def _tally(
    outputs: PathOutputs,
    alphas: jax.Array,
    designs: Design,
    output: str,
    scale_free: bool,
    settings: FitSettings,
    epsilon: float,
) -> Tally:
    fit = functools.partial(_fit, output=output, scale_free=scale_free, settings=settings)

    def fit_paths(values: jax.Array) -> Fits:
        mean = functools.partial(_mean_over_kept, dtype=alphas.dtype)
        return jax.vmap(mean)(over_positions(fit, designs, values), outputs.kept)

    fits = fit_paths(outputs.values)
    rounding = jnp.zeros_like(fits.ed)
    if epsilon:
        errors = jax.random.uniform(jax.random.key(0), outputs.values.shape, minval=-1) / 2
        rounding = fit_paths(upcast(outputs.values) * (1 + epsilon * errors)).ed - fits.ed
    node_range = jnp.stack([alphas.min(axis=1), alphas.max(axis=1)], axis=1)
    passes = jnp.full(len(alphas), alphas.shape[1], jnp.int32)
    return Tally(fits, outputs.share.astype(alphas.dtype), node_range, rounding, passes)


def _fit(
    design: Design, raw: jax.Array, output: str, scale_free: bool, settings: FitSettings
) -> Fits:
    """Fits the model's outputs `[r, C]` at one position of one path."""
    outputs, size = fitted_outputs(raw, output, scale_free, settings.pca_dim)
    fit, ed = fit_and_ed(design, outputs.astype(design.matrix.dtype), settings)

    degrees = np.arange(len(design.weights))
    top_quarter = jnp.where(4 * degrees > 3 * degrees[-1], design.weights, 0)
    return Fits(
        ed=ed,
        tail=weighted_size(fit.coefficients, top_quarter, settings.normalize),
        spectrum=jnp.abs(fit.coefficients).mean(axis=1),
        missed=jnp.sum((fit.values - fit.fitted) ** 2),
        variance=len(raw) * jnp.var(fit.values - fit.values[:1], axis=0).sum(),
        not_finite=~jnp.isfinite(outputs).all(),
        like_logits=like_logits(raw, output),
        size=size,
    )


def fitted_outputs(
    raw: jax.Array, output: str, scale_free: bool, pca_dim: int
) -> tuple[jax.Array, jax.Array | None]:
    """What is fitted of one path's outputs `[r, C]`, and in the ranking form their size."""
    return centred_and_size(raw, output, pca_dim) if scale_free else (activate(raw, output), None)


def like_logits(raw: jax.Array, output: str) -> jax.Array:
    """Whether some of the outputs `[r, C]` are unlike what the activation gives."""
    if output == "softmax" and raw.shape[1] > 1:
        return ~are_probabilities(raw).all()
    return ~((raw >= 0) & (raw <= 1)).all()


def _mean_over_kept(fits: Fits, kept: jax.Array, dtype: Any) -> Fits:
    """Averages one path's results over the positions, such as tokens, where `kept` is true."""

    def mean(x: jax.Array) -> jax.Array:
        mask = kept.reshape(*kept.shape, *(1,) * (x.ndim - kept.ndim))
        total = x.sum(axis=tuple(range(kept.ndim)), where=mask, dtype=dtype)
        return safe_divide(total, kept.sum().astype(dtype))

    return jax.tree.map(mean, fits)
