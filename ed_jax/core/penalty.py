"""ED as a differentiable penalty on a batch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ed_jax.core import _anchors, _outputs
from ed_jax.core._limits import check_fits
from ed_jax.core._positions import scalar_over_positions
from ed_jax.core._sharding import automatic
from ed_jax.core.config import EDConfig
from ed_jax.core.degree import path_ed
from ed_jax.core.errors import InputError
from ed_jax.core.nodes import sample_nodes
from ed_jax.core.paths import PyTree, _run_model, count_examples, pair_examples


class Paths(NamedTuple):
    """A batch of `P` paths. Every array has one row for each path."""

    alphas: jax.Array  # [P, r]
    x1: PyTree  # The inputs at α = 1,
    x2: PyTree  # and at α = 0.
    y1: jax.Array | None = None  # Their targets, if the paths are anchored.
    y2: jax.Array | None = None


def ed_penalty(
    f: Callable[..., jax.Array],
    inputs: PyTree,
    key: jax.Array,
    *,
    targets: ArrayLike | None = None,
    outputs: ArrayLike | None = None,
    where: Any = None,
    context: PyTree = None,
    config: EDConfig = EDConfig(),
    pairing: str = "random",
) -> jax.Array:
    """The mean ED of `f` on paths between a batch's examples, to add to any loss.

    Args:
      f: maps a batch to `[n]`, `[n, C]` or `[n, ..., C]`. With more than two axes, each position
        (a token, a pixel) has paths of its own. `f` is called once. It should apply no dropout,
        whose noise reads as high degree, and should not update BatchNorm's statistics.
      inputs: a float array, or a pytree of them, with one row for each example.
      key: a PRNG key; use a new one at every step.
      targets: values of the outputs' shape, or integer labels of that shape without `C`. They
        anchor the paths: they stand in for the outputs at both ends, so `f` sees `r − 2` points
        a path, not `r`. A label outside `0..C − 1` is an error, or gives NaN if it is traced.
      outputs: `f(inputs)`, if your loss has it already, to anchor the paths in place of `targets`.
        That saves as much, and needs no labels. The gradient flows through them.
      where: boolean `[B, ...]`. Only positions that are true at both ends count. Targets at the
        others may be anything. With none left, the penalty is 0.
      context: a pytree with one row for each example, which is not blended: a mask, a time step.
        The model is called as `f(x, context)`, and all points of a path get the context of `x1`.
        Never let `f` close over such rows, for its batch is not in the order of yours.
      config: the settings of the method.
      pairing: `random`, or `adjacent` for a shuffled batch that is sharded over devices.

    Returns:
      A scalar.

    Examples:
      >>> x = jax.random.normal(jax.random.key(0), (8, 5))
      >>> penalty = lambda f: ed_penalty(f, x, jax.random.key(1), config=EDConfig(output="raw"))
      >>> bool(penalty(lambda x: x**3) > penalty(lambda x: x))
      True
    """
    size, targets = count_examples(inputs), _as_array(targets)
    _outputs.check_rows(where, context, size)
    if outputs is not None:
        if targets is not None:
            raise InputError("Paths are anchored at targets or at outputs; pass only one of them.")
        targets = _anchors.from_outputs(outputs, where, size, config.output)
    rows = (inputs, where, context)
    paths = sample_paths(rows, key, targets=targets, config=config, pairing=pairing)
    (x1, where1, context), (x2, where2, _) = paths.x1, paths.x2
    kept = None if where is None else where1 & where2
    paths = paths._replace(x1=x1, x2=x2)
    values = _evaluate(f, paths, context, config, [(targets, where)])
    return automatic(_mean_ed, values, *_head(paths), kept, config=config)


def sample_paths(
    inputs: PyTree,
    key: jax.Array,
    *,
    targets: ArrayLike | None = None,
    config: EDConfig = EDConfig(),
    pairing: str = "random",
) -> Paths:
    """The random half of `ed_penalty`: the ends and the nodes of each path.

    Drawn apart from their evaluation, paths can be split over microbatches, or have their
    ends embedded.
    """
    size, targets = count_examples(inputs), _as_array(targets)
    if targets is not None:
        if targets.shape[:1] != (size,):
            raise InputError(
                f"targets must be integer labels or values with one row for each of the {size} "
                f"examples, not {targets.dtype}{list(targets.shape)}."
            )
        if config.num_nodes < 3:
            raise InputError("Anchors take up both of 2 nodes; set num_nodes to at least 3.")
    num_paths = size // 2 if config.num_paths is None else config.num_paths
    remedy = "lower num_paths or num_nodes"
    check_fits(np.empty((0, config.num_nodes)), num_paths, "The paths' nodes", remedy)
    pair_key, node_key = jax.random.split(key)
    (x1, y1), (x2, y2) = pair_examples((inputs, targets), pair_key, num_paths, pairing=pairing)
    draw = functools.partial(
        sample_nodes, num_nodes=config.num_nodes, nodes=config.nodes, anchored=targets is not None
    )
    return Paths(jax.vmap(draw)(jax.random.split(node_key, num_paths)), x1, x2, y1, y2)


def paths_ed(
    f: Callable[..., jax.Array],
    paths: Paths,
    *,
    where: Any = None,
    context: PyTree = None,
    config: EDConfig = EDConfig(),
) -> jax.Array:
    """The deterministic half of `ed_penalty`: the ED of `f` on each path and position, `[P, ...]`.

    Here `where` and `context` have one row for each path. ED is 0 where `where` is false.
    """
    _outputs.check_rows(where, context, len(paths.alphas))
    values = _evaluate(f, paths, context, config, [(paths.y1, where), (paths.y2, where)])
    return automatic(_position_eds, values, *_head(paths), where, config=config)


def _as_array(targets: Any) -> Any:
    """Leaves known values known, even under `jax.jit`."""
    if targets is None or isinstance(targets, jax.Array):
        return targets
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(targets))
    return jnp.asarray(targets) if traced else np.asarray(targets)


def _head(paths: Paths) -> tuple[jax.Array, tuple[jax.Array, jax.Array] | None]:
    """The nodes, and the targets at the first and last of them."""
    return paths.alphas, None if paths.y1 is None or paths.y2 is None else (paths.y2, paths.y1)


def _evaluate(
    f: Callable[..., jax.Array],
    paths: Paths,
    context: PyTree,
    config: EDConfig,
    given: list[tuple[Any, Any]],
) -> jax.Array:
    """Runs the model, and checks its outputs against the `given` targets and their masks."""
    alphas, anchors = _head(paths)
    nodes = alphas if anchors is None else alphas[:, 1:-1]
    values = _run_model(f, paths.x1, paths.x2, nodes, context, config.output)
    for targets, where in given if anchors else ():
        _anchors.check_anchors(targets, where, values.shape[1:] or (1,), config.output)
    if config.output == "softmax":
        _outputs.warn_of_second_softmax(_outputs.are_probabilities(values))
    return values


def _position_eds(
    values: jax.Array, alphas: jax.Array, anchors: Any, where: Any, config: EDConfig
) -> jax.Array:
    outputs = _outputs.by_path(values, len(alphas))
    shape = outputs.shape[2:]
    anchors = jax.tree.map(lambda y: _anchors.as_anchors(y, shape, config.output), anchors)
    kept = None if where is None else _outputs.kept_positions(where, shape[:-1])

    def one_path(alphas: jax.Array, outputs: jax.Array, anchors: Any, kept: Any) -> jax.Array:
        if kept is not None:  # Before any arithmetic, so that a NaN reaches no gradient.
            outputs, anchors = jax.tree.map(
                lambda x: jnp.where(kept, x, jnp.zeros_like(x)), (outputs, anchors)
            )
        outputs = _outputs.activate(outputs, config.output)
        if anchors is not None:
            start, end = (_anchors.anchor_row(y, shape[-1], outputs.dtype) for y in anchors)
            outputs = jnp.concatenate([start[None], outputs, end[None]])
        ed = path_ed(
            alphas, outputs, **config.fit_options, normalize=config.normalize, kernel=config.kernel
        )
        return ed if kept is None else jnp.where(kept, ed, 0)

    return scalar_over_positions(one_path, alphas, outputs, anchors, kept)


def _mean_ed(
    values: jax.Array, alphas: jax.Array, anchors: Any, where: Any, config: EDConfig
) -> jax.Array:
    eds = _position_eds(values, alphas, anchors, where, config)
    if where is None:
        return eds.mean()
    return eds.sum() / jnp.maximum(_outputs.kept_positions(where, eds.shape[1:]).sum(), 1)
