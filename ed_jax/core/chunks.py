"""What both measuring functions do: draw paths, tally a group of them, probe, and sum up."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax.core.config import EDConfig
from ed_jax.core.degree import Head, Terms, fit_and_ed, path_terms, weighted_size
from ed_jax.core.errors import refuse_if, spoiled
from ed_jax.core.estimate import EDEstimate, mean_and_stderr
from ed_jax.core.kernels.positions import over_positions
from ed_jax.core.measured import IN_TRAINING, Group, Measured, Named, float64_if_any
from ed_jax.core.nodes import refuse_outside, sample_nodes
from ed_jax.core.numerics import safe_divide, upcast
from ed_jax.core.outputs import (
    activate,
    activated_twice,
    are_probabilities,
    by_path,
    centred_and_size,
    kept_positions,
)
from ed_jax.core.sharding import automatic

# Noise of this share of the outputs' range adds some percent to ED at the measuring preset.
_NOISE_TOLERANCE = 1e-3


class Tally(NamedTuple):
    """What is kept of each path: means over its kept positions."""

    ed: jax.Array
    tail: jax.Array  # The part of `ed` that is in the top quarter of degrees.
    spectrum: jax.Array
    missed: jax.Array  # Squared error of the fit.
    variance: jax.Array  # Squared deviation from the path's mean.
    broken: jax.Array  # Whether an output is not finite.
    logits: jax.Array  # Whether the outputs are unlike what the activation gives.
    size: Any = None  # Of the outputs at the ends, in the scale-free form.
    node_range: Any = None  # [2]: the least node and the greatest.
    kept: Any = None  # The share of positions.


def draw_paths(
    key: jax.Array, numbers: jax.Array, num_examples: int, config: EDConfig
) -> tuple[jax.Array, jax.Array]:
    """The nodes `[P, r]` and the random pairs `[P, 2]` of the paths with these serial numbers.

    A path depends on the key and its number alone, and not on how paths are grouped.
    """

    def draw(number: jax.Array) -> tuple[jax.Array, jax.Array]:
        node_key, first_key, second_key = jax.random.split(jax.random.fold_in(key, number), 3)
        first = jax.random.randint(first_key, (), 0, num_examples, jnp.int32)
        offset = jax.random.randint(second_key, (), 1, num_examples, jnp.int32)
        alphas = sample_nodes(node_key, config.num_nodes, nodes=config.nodes)
        return alphas, jnp.stack([first, (first + offset) % num_examples])

    return jax.vmap(draw)(numbers)


def tally(model: Measured, params: Any, group: Group, chunk_size: int) -> Named:
    """A `Tally` for each of the model's outputs. It sees at most `chunk_size` points at once."""
    found = model.outputs(params, group, chunk_size)
    for name, values in found.items():
        config = model.config_of(name)
        with float64_if_any(values):
            alphas = jnp.asarray(group.paths.alphas, jnp.result_type(group.paths.alphas, values))
            parts = config.degree, config.basis, config.weights
            terms = jax.vmap(lambda alphas, parts=parts: path_terms(alphas, *parts))(alphas)
            own = automatic(_tally, values, alphas, terms, group.where, head=Head.of(config))
        found[name] = jax.device_get(own) if model.on_host else own
    return found


@functools.partial(jax.jit, static_argnames="head")
def _tally(values: jax.Array, alphas: jax.Array, terms: Terms, where: Any, head: Head) -> Tally:
    num_paths, num_nodes = alphas.shape
    outputs = jax.vmap(lambda piece: by_path(piece, num_paths), out_axes=1)(values)
    outputs = jax.lax.collapse(outputs, 1, 3)[:, :num_nodes]
    kept = _kept(where, outputs)

    def one_path(terms: Terms, raw: jax.Array) -> Tally:
        outputs, size = activate(raw, head.output), None
        if head.scale_free:
            outputs, size = centred_and_size(raw, head.output)
        outputs = outputs.astype(terms.design.dtype)
        fit, ed = fit_and_ed(terms, outputs, head)
        degrees = np.arange(len(terms.weights))
        top = jnp.where(4 * degrees > 3 * degrees[-1], terms.weights, 0)
        several = head.output == "softmax" and raw.shape[1] > 1
        alike = are_probabilities(raw) if several else (raw >= 0) & (raw <= 1)
        return Tally(
            ed=ed,
            tail=weighted_size(fit.coefficients, top, head.normalize),
            spectrum=jnp.abs(fit.coefficients).mean(axis=1),
            missed=jnp.sum((fit.values - fit.fitted) ** 2),
            variance=num_nodes * jnp.var(fit.values - fit.values[:1], axis=0).sum(),
            broken=~jnp.isfinite(outputs).all(),
            logits=~alike.all(),
            size=size,
        )

    def over_kept(found: Tally, kept: jax.Array, alphas: jax.Array) -> Tally:
        def mean(x: jax.Array) -> jax.Array:
            mask = kept.reshape(*kept.shape, *(1,) * (x.ndim - kept.ndim))
            total = x.sum(axis=tuple(range(kept.ndim)), where=mask, dtype=alphas.dtype)
            return safe_divide(total, kept.sum().astype(alphas.dtype))

        node_range = jnp.stack([alphas.min(), alphas.max()])
        share = kept.mean(dtype=alphas.dtype)
        return jax.tree.map(mean, found)._replace(node_range=node_range, kept=share)

    return jax.vmap(over_kept)(over_positions(one_path, terms, outputs), kept, alphas)


def _kept(where: Any, outputs: jax.Array) -> jax.Array:
    where = jnp.ones(len(outputs), bool) if where is None else where
    return kept_positions(where, outputs.shape[2:-1])


def probe_nodes(model: Measured, count: int, chunk_size: int, ways: int = 1) -> np.ndarray:
    """The nodes of the few paths that `probe` takes, in a measurement of `count` paths.

    They make one batch of the measurement's own size, unless that would add over 2% to its work.
    """
    num_nodes = model.config.num_nodes
    paths = min(max(chunk_size // num_nodes, 1), math.ceil(count / ways))
    size = paths * math.ceil(num_nodes / math.ceil(num_nodes / (chunk_size // paths)))
    if not model.on_host:  # On the host, a model's batch may be fixed.
        size = min(size, 4 * max(count * num_nodes // (400 * ways), 1))
    paths = next(n for n in range(min(4, size), size + 1) if size % n == 0)
    alphas = np.linspace(0.1, 0.9, size * ways, dtype=np.float32)
    return alphas.reshape(-1, paths * ways).T


def probe(model: Measured, params: Any, group: Group) -> jax.Array:
    """Whether a point's output depends on where it stands in a batch, or on the other points.

    The model sees the group twice. The second time, half of its paths stand in other places.
    """
    count, size = len(group.paths.alphas), group.paths.alphas.size
    orders = np.stack([np.arange(count), (np.arange(count) + 1) % max(count // 2, 1)])

    def outputs(order: jax.Array) -> Named:
        if model.on_host:
            return model.outputs(params, _take(group, order), size)
        return model.outputs(params, automatic(_take, group, order, like=group, rows=count), size)

    differing = [
        automatic(_differ, values, orders[1], group.where, output=model.config_of(name).output)
        for name, values in model.map(outputs, orders).items()
    ]
    return jnp.stack(differing).any()


def _take(group: Group, order: Any) -> Group:
    return jax.tree.map(lambda x: x[order], group)


@functools.partial(jax.jit, static_argnames="output")
def _differ(values: jax.Array, order: jax.Array, where: Any, output: str) -> jax.Array:
    """`values` is `[2, 1, P·n, ...]`, and its second batch has the first one's paths in `order`."""
    rounding = 32 * jnp.finfo(jnp.float32).eps
    if jnp.issubdtype(values.dtype, jnp.floating):
        rounding = max(rounding, 2 * float(jnp.finfo(values.dtype).eps))
    first, second = (by_path(upcast(batch[0]), len(order)) for batch in values)
    kept = _kept(where, first)[:, None, ..., None]
    if output == "softmax":  # A class that is masked out by −1e9 says nothing of the scale.
        first, second = (jnp.maximum(x, x.max(-1, keepdims=True) - 100) for x in (first, second))
    counted = kept & jnp.isfinite(first)
    spread = first.max((0, 1), initial=-jnp.inf, where=counted)
    spread -= first.min((0, 1), initial=jnp.inf, where=counted)
    tolerance = _NOISE_TOLERANCE * spread.max() + rounding * jnp.abs(first).max(
        initial=0, where=counted
    )
    return (jnp.abs(second - first[order]) > tolerance).any(where=counted[order])


def refuse_training_mode(differs: Any) -> Any:
    """`refuse_if` the `probe` has found a difference."""
    return refuse_if(
        differs,
        "The model gives one point different outputs in different batches, or in different rows "
        f"of one, as dropout and BatchNorm do in training. That would read as degree. {IN_TRAINING}"
        " Pass anything that has a row for each example as context=.",
    )


def summarize(model: Measured, tallies: Named, pairs: Any, *flaws: Any) -> Any:
    """The estimate from the tallies of all paths, or for a model of several outputs a dict."""
    estimates = {}
    for name, found in tallies.items():
        config = dataclasses.replace(model.config_of(name), num_paths=len(pairs))
        estimate, (none_kept, broken, not_finite, no_logits) = _summarize(found, pairs)
        affine = model.layers.get(name) in ("affine", "dot_general")
        sure = config.output == "softmax" and not config.scale_free  # Else it may be one logit.
        suspect = config.output != "raw" and (sure or not affine)
        which = "" if name is None else f"Output {name!r}: "
        own = [
            refuse_outside(found.node_range),
            refuse_if(
                none_kept,
                "where is never true at both ends of a path, so nothing was measured. It marks "
                "the positions to keep; if it is right, raise num_paths.",
            ),
            refuse_if(
                broken,
                f"{which}The model gave NaN or infinite outputs. Check its parameters and the "
                "data, and any function for path.",
            ),
            config.scale_free
            and refuse_if(
                ~found.size.any() & found.ed.any(),
                f"{which}The outputs have no margin or spread on the data, so there is nothing to "
                "divide their ED by. Use EDConfig.for_measuring().",
            ),
            refuse_if(
                not_finite,
                f"{which}The outputs are finite, but their ED is not. Check any function for basis "
                "or weights, or scale the outputs down.",
            ),
            suspect and refuse_if(no_logits, which + activated_twice(config.output)),
        ]
        estimates[name] = spoiled(estimate, *flaws, *own)._replace(config=config)
    return estimates.get(None, estimates)


@jax.jit
def _summarize(found: Tally, pairs: jax.Array) -> tuple[EDEstimate, tuple[jax.Array, ...]]:
    def total(x: jax.Array) -> jax.Array:
        return jnp.sum(x * found.kept.reshape(-1, *(1,) * (x.ndim - 1)), axis=0)

    sizes = None
    if found.size is not None:
        unit = total(found.size) / found.kept.sum()
        scaled = {
            name: safe_divide(getattr(found, name), unit) for name in ("ed", "tail", "spectrum")
        }
        found, sizes = found._replace(**scaled), safe_divide(found.size, unit)
    mean, stderr = mean_and_stderr(found.ed, found.kept, sizes)
    counted = found.kept > 0
    estimate = EDEstimate(
        mean=mean,
        stderr=stderr,
        per_path=jnp.where(counted, found.ed, jnp.nan),
        spectrum=total(found.spectrum) / found.kept.sum(),
        residual=safe_divide(total(found.missed), total(found.variance)),
        config=None,
        pairs=pairs,
        spectra=jnp.where(counted[:, None], found.spectrum, jnp.nan),
        tail=safe_divide(total(found.tail), total(found.ed)),
        kept=found.kept,
        sizes=sizes,
    )
    no_logits = ~found.logits.any() & found.variance.any()
    return estimate, (~counted.any(), found.broken.any(), ~jnp.isfinite(mean), no_logits)
