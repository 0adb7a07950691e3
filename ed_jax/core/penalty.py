"""ED as a differentiable penalty on a batch, and the ramp of its weight."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ed_jax.core.anchors import as_anchors, from_outputs, refuse_unreachable, with_anchors
from ed_jax.core.batches import as_array, as_batch, check_rows, count_examples
from ed_jax.core.config import EDConfig
from ed_jax.core.degree import Head, Terms, ed_by_kernel, path_terms
from ed_jax.core.errors import InputError, check_fits, check_number, refuse_if, spoiled
from ed_jax.core.inspection import call_inspected
from ed_jax.core.kernels.positions import scalar_over_positions
from ed_jax.core.nodes import refuse_outside, sample_nodes
from ed_jax.core.numerics import PyTree, upcast
from ed_jax.core.outputs import (
    SUM_TOLERANCE,
    activate,
    activated_twice,
    are_probabilities,
    by_path,
    kept_positions,
)
from ed_jax.core.pairs import checked_pairs, pair_examples, take_pairs
from ed_jax.core.paths import Paths, outputs_along, refuse_reversed
from ed_jax.core.sharding import automatic


def ed_penalty(
    f: Callable[..., jax.Array],
    inputs: PyTree,
    key: jax.Array,
    *,
    targets: ArrayLike | None = None,
    outputs: ArrayLike | None = None,
    where: Any = None,
    context: PyTree = None,
    pairs: ArrayLike | None = None,
    config: EDConfig = EDConfig(),
    pairing: str = "random",
) -> jax.Array:
    """The mean ED of `f` on paths between a batch's examples, to add to any loss.

    Args:
      f: maps a batch to `[n]`, `[n, C]` or `[n, ..., C]`. With more than two axes, each position
        (a token, a pixel) has paths of its own. It must take batches of any size, apply no
        dropout, whose noise reads as high degree, and not update BatchNorm's statistics.
      inputs: a float array, or a pytree of them, with one row for each example.
      key: a PRNG key; use a new one at every step.
      targets: values of the outputs' shape, or integer labels of that shape without `C`. They
        anchor the paths: they stand in for the outputs at both ends, so `f` sees `r − 2` points
        a path, not `r`.
      outputs: `f(inputs)`, if your loss has it already, to anchor the paths in place of `targets`.
        That saves as much, and needs no labels. The gradient flows through them.
      where: boolean `[B, ...]`. Only positions that are true at both ends count. Targets at the
        others may be anything. With none left, the penalty is 0.
      context: a pytree with one row for each example, which is not blended: a mask, a time step.
        The model is called as `f(x, context)`, and all points of a path get the context of `x1`.
      pairs: integers `[P, 2]`, the rows of each path's `x1` and `x2`, in place of `pairing` and
        of `config.num_paths`.
      config: the settings of the method.
      pairing: `random`, or `adjacent` for a shuffled batch that is sharded over devices.

    Returns:
      A scalar. Values that would be refused, such as a label out of range, make it NaN if they
      are traced. A call outside `jax.jit` then names the cause.

    Examples:
      >>> x = jax.random.normal(jax.random.key(0), (8, 5))
      >>> penalty = lambda f: ed_penalty(f, x, jax.random.key(1), config=EDConfig(output="raw"))
      >>> bool(penalty(lambda x: x**3) > penalty(lambda x: x))
      True
    """
    inputs, targets = as_batch(inputs), as_array(targets)
    where, context = as_batch((where, context), floats=False)
    size = count_examples(inputs)
    check_rows(where, context, size)
    if outputs is not None and targets is not None:
        raise InputError("Paths are anchored at targets or at outputs; pass only one of them.")
    anchors = targets if outputs is None else from_outputs(outputs, where, size, config.output)
    rows = inputs, where, context
    paths = sample_paths(rows, key, targets=anchors, pairs=pairs, config=config, pairing=pairing)
    (x1, where1, context), (x2, where2, _) = paths.x1, paths.x2
    kept = None if where is None else where1 & where2
    given = [] if targets is None else [(targets, where)]
    eds = _eds(f, paths._replace(x1=x1, x2=x2), kept, context, config, given, size)
    flawed = outputs is not None and _refuse_probabilities(
        jnp.asarray(outputs), where, size, config
    )
    return spoiled(automatic(_mean, eds, kept), flawed)


def sample_paths(
    inputs: PyTree,
    key: jax.Array,
    *,
    targets: ArrayLike | None = None,
    pairs: ArrayLike | None = None,
    config: EDConfig = EDConfig(),
    pairing: str = "random",
) -> Paths:
    """The random half of `ed_penalty`: the ends and the nodes of each path.

    Drawn apart from their evaluation, paths can be split over microbatches by `jax.tree.map`, or
    have their ends embedded. They remember their `config`.
    """
    inputs, targets = as_batch(inputs), as_array(targets)
    size = count_examples(inputs)
    if targets is not None and targets.shape[:1] != (size,):
        raise InputError(
            f"targets must be integer labels or values with one row for each of the {size} "
            f"examples, not {targets.dtype}{list(targets.shape)}."
        )
    if targets is not None and config.num_nodes < 3:
        raise InputError("Anchors take up both of 2 nodes; set num_nodes to at least 3.")
    rows, outside = (None, False) if pairs is None else checked_pairs(pairs, size)
    count = (config.num_paths or size // 2) if rows is None else len(rows)
    remedy = "lower num_paths or num_nodes"
    check_fits(np.empty((0, config.num_nodes)), count, "The paths' nodes", remedy)

    pair_key, node_key = jax.random.split(key)
    if rows is None:
        (x1, y1), (x2, y2) = pair_examples((inputs, targets), pair_key, count, pairing=pairing)
    else:
        (x1, y1), (x2, y2) = take_pairs((inputs, targets), rows)
    draw = functools.partial(
        sample_nodes, num_nodes=config.num_nodes, nodes=config.nodes, anchored=targets is not None
    )
    alphas = jax.vmap(draw)(jax.random.split(node_key, count))
    return Paths(spoiled(alphas, outside), x1, x2, y1, y2, config)


def paths_ed(
    f: Callable[..., jax.Array],
    paths: Paths,
    *,
    where: Any = None,
    context: PyTree = None,
    config: EDConfig | None = None,
) -> jax.Array:
    """The deterministic half of `ed_penalty`: the ED of `f` on each path and position, `[P, ...]`.

    Here `where` and `context` have one row for each path. ED is 0 where `where` is false.
    `config` is by default the one that the paths were drawn for.
    """
    config = config or paths.config or EDConfig()
    count, num_nodes = paths.alphas.shape
    if num_nodes != config.num_nodes:
        raise InputError(
            f"The paths have {num_nodes} nodes, and the config has num_nodes={config.num_nodes} "
            f"and degree={config.degree}; pass the config that they were drawn for."
        )
    if (paths.y1 is None) != (paths.y2 is None):
        raise InputError("A path is anchored at both ends or at neither; set both y1 and y2.")
    check_rows(where, context, count)
    given = [] if paths.y1 is None else [(paths.y1, where), (paths.y2, where)]
    loose = bool(given) and refuse_if(
        ((paths.alphas[:, 0] != 0) | (paths.alphas[:, -1] != 1)).any(),
        "Targets stand in for the outputs at α = 0 and 1, but the paths' first and last nodes lie "
        "elsewhere. Draw them with sample_paths(targets=...) or sample_nodes(anchored=True).",
    )
    return spoiled(_eds(f, paths, where, context, config, given, 2 * count), loose)


def _eds(
    f: Callable[..., jax.Array],
    paths: Paths,
    where: Any,
    context: PyTree,
    config: EDConfig,
    given: list[tuple[Any, Any]],
    batch_size: int,
) -> jax.Array:
    """Runs the model and the head. `given` has the user's targets and their masks, to check."""
    if config.scale_free:
        raise InputError("The ranking form is for measuring; give the penalty an EDConfig().")
    values, layer = outputs_along(
        lambda *points: call_inspected(f, points, config.output, batch_size),
        paths,
        config.path,
        context,
    )
    shape, anchors = values.shape[1:] or (1,), None if paths.y1 is None else (paths.y2, paths.y1)
    flaws = [
        refuse_outside(paths.alphas),
        anchors is not None and refuse_reversed(paths, config.path),
        layer != "affine" and _refuse_probabilities(values, where, len(paths.alphas), config),
        *(refuse_unreachable(targets, mask, shape, config.output) for targets, mask in given),
    ]
    alphas = upcast(paths.alphas)
    alphas = alphas.astype(jnp.result_type(alphas, values))
    terms = jax.vmap(lambda a: path_terms(a, config.degree, config.basis, config.weights))(alphas)
    return spoiled(automatic(_head, terms, values, anchors, where, head=Head.of(config)), *flaws)


def _head(terms: Terms, values: jax.Array, anchors: Any, where: Any, head: Head) -> jax.Array:
    outputs = by_path(values, len(terms.design))
    shape = outputs.shape[2:]
    anchors = jax.tree.map(lambda y: as_anchors(y, shape, head.output), anchors)
    kept = None if where is None else kept_positions(where, shape[:-1])

    def one_path(terms: Terms, outputs: jax.Array, anchors: Any, kept: Any) -> jax.Array:
        if kept is not None:  # Before any arithmetic, so that a NaN reaches no gradient.
            outputs, anchors = jax.tree.map(
                lambda x: jnp.where(kept, x, jnp.zeros_like(x)), (outputs, anchors)
            )
        outputs = activate(outputs, head.output).astype(terms.design.dtype)
        ed = ed_by_kernel(terms, with_anchors(outputs, *anchors) if anchors else outputs, head)
        return ed if kept is None else jnp.where(kept, ed, 0)

    return scalar_over_positions(one_path, terms, outputs, anchors, kept)


def _mean(eds: jax.Array, where: Any) -> jax.Array:
    if where is None:
        return eds.mean()
    return eds.sum() / jnp.maximum(kept_positions(where, eds.shape[1:]).sum(), 1)


def _refuse_probabilities(values: jax.Array, where: Any, count: int, config: EDConfig) -> Any:
    return config.output == "softmax" and refuse_if(
        automatic(_look_like_probabilities, jax.lax.stop_gradient(values), where, count=count),
        activated_twice(config.output),
    )


def _look_like_probabilities(values: jax.Array, where: Any, count: int) -> jax.Array:
    """It reads one kept position of each of `count` paths, which is slight for a language model."""
    outputs = by_path(values, count)
    where = jnp.ones(count, bool) if where is None else where
    kept = kept_positions(where, outputs.shape[2:-1]).reshape(count, -1)
    outputs = outputs.reshape(*outputs.shape[:2], kept.shape[1], outputs.shape[-1])
    rows = jnp.take_along_axis(outputs, kept.argmax(axis=1)[:, None, None, None], axis=2)[:, :, 0]
    used = kept.any(axis=1)
    # A few rows of logits can come near a distribution by chance.
    tolerance = jnp.where(used.sum() * rows.shape[1] < 8, 1e-5, SUM_TOLERANCE)
    return used.any() & are_probabilities(rows, tolerance).all(where=used[:, None])


def ramp_schedule(weight: ArrayLike, ramp_steps: int) -> Callable[[ArrayLike], jax.Array]:
    """An optax schedule for λ: `weight · sin(π/2 · min(step / ramp_steps, 1))`.

    Args:
      weight: the final λ. It may be traced.
      ramp_steps: the length of the quarter sine; 0 gives a constant.

    Examples:
      >>> schedule = ramp_schedule(4.0, 300)
      >>> [round(float(schedule(step)), 3) for step in (0, 100, 300, 1000)]
      [0.0, 2.0, 4.0, 4.0]
    """
    check_number("ramp_steps", ramp_steps)

    def schedule(step: ArrayLike) -> jax.Array:
        step = jnp.asarray(step)
        progress = jnp.clip(step / ramp_steps, 0, 1) if ramp_steps else jnp.ones(step.shape)
        return jnp.sin(jnp.pi / 2 * progress) * weight

    return schedule
