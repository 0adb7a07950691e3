"""ED as a differentiable penalty on a batch, and the ramp of its weight.

`ed_penalty` draws paths with `sample_paths`, runs the model along them, and takes the mean of
`_ed_at_one_position`, which activates the outputs, anchors them, and ends in
`degree.path_ed_from_design`, which is the body of `path_ed`.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ed_jax.core.anchors import anchors_from_outputs, as_anchors, with_anchors
from ed_jax.core.bases import Design, path_design
from ed_jax.core.batches import as_array, as_batch, count_examples
from ed_jax.core.checks import arguments as check_arguments
from ed_jax.core.checks import model as check_model
from ed_jax.core.config import EDConfig
from ed_jax.core.degree import FitSettings, path_ed_from_design
from ed_jax.core.errors import Flaw, check_number, nan_if
from ed_jax.core.kernels.positions import scalar_over_positions
from ed_jax.core.nodes import sample_nodes
from ed_jax.core.numerics import PyTree, upcast
from ed_jax.core.outputs import activate, by_path, kept_positions
from ed_jax.core.pairs import checked_pairs, pair_examples, take_pairs
from ed_jax.core.paths import Paths, points_along
from ed_jax.core.sharding import with_auto_sharding


def ed_penalty(
    f: Callable[..., jax.Array],
    inputs: PyTree,
    key: jax.Array,
    *,
    targets: ArrayLike | None = None,
    outputs: ArrayLike | None = None,
    where: ArrayLike | None = None,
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
        That saves as much, and needs no labels. The gradient flows through them. With `context`
        they stand in at `x1` only, because the outputs at `x2` belong to another context.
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
    inputs, labels, own_outputs = as_batch(inputs), as_array(targets), as_array(outputs)
    mask, context = as_batch((where, context), floats=False)
    batch_size = count_examples(inputs)
    check_arguments.check_batch(batch_size, labels, own_outputs, mask, context)

    # Pair the examples, and draw the nodes. Each example's mask and context travel with it.
    anchors = labels
    if own_outputs is not None:
        anchors = anchors_from_outputs(own_outputs, mask, config.output)
    examples = inputs, mask, context
    paths = sample_paths(
        examples, key, targets=anchors, pairs=pairs, config=config, pairing=pairing
    )
    (x1, mask1, path_context), (x2, mask2, _) = paths.x1, paths.x2
    paths = paths._replace(x1=x1, x2=x2)
    kept = None if mask is None else mask1 & mask2
    if own_outputs is not None and context is not None:
        paths = paths._replace(y2=None)  # The model runs at x2 again, with the path's context.

    # Run the model along the paths.
    points = points_along(paths, config.path, path_context)
    path_outputs = f(*points)
    flaws = _check_model(f, points, path_outputs, paths, kept, config, batch_size)
    if callable(config.nodes) or pairs is not None:  # Bad pairs make the nodes NaN.
        flaws.append(check_arguments.refuse_nodes_outside(paths.alphas))
    shape = path_outputs.shape[1:]
    flaws.append(check_arguments.refuse_bad_anchors(labels, own_outputs, mask, shape, config))

    # Fit each path, and take the mean. A flaw is a fault that could not raise under `jax.jit`.
    eds = _ed_of_paths(paths, path_outputs, kept, config)
    return nan_if(with_auto_sharding(_mean_where, eds, kept), *flaws)


def sample_paths(
    inputs: PyTree,
    key: jax.Array,
    *,
    targets: ArrayLike | None = None,
    pairs: ArrayLike | None = None,
    config: EDConfig = EDConfig(),
    pairing: str = "random",
) -> Paths:
    """Draws the two examples and the nodes of each path, as `ed_penalty` does.

    Drawn apart from their evaluation, paths can be split over microbatches by `jax.tree.map`, or
    have their ends embedded. They remember their `config`.
    """
    inputs, anchors = as_batch(inputs), as_array(targets)
    batch_size = count_examples(inputs)
    rows, rows_outside = (None, False) if pairs is None else checked_pairs(pairs, batch_size)
    num_paths = (config.num_paths or batch_size // 2) if rows is None else len(rows)
    check_arguments.check_sampling(batch_size, anchors, num_paths, config.num_nodes)

    pair_key, node_key = jax.random.split(key)
    if rows is None:
        (x1, y1), (x2, y2) = pair_examples((inputs, anchors), pair_key, num_paths, pairing=pairing)
    else:
        (x1, y1), (x2, y2) = take_pairs((inputs, anchors), rows)
    draw_nodes = functools.partial(
        sample_nodes, num_nodes=config.num_nodes, nodes=config.nodes, anchored=anchors is not None
    )
    alphas = jax.vmap(draw_nodes)(jax.random.split(node_key, num_paths))
    return Paths(nan_if(alphas, rows_outside), x1, x2, y1, y2, config)


def paths_ed(
    f: Callable[..., jax.Array],
    paths: Paths,
    *,
    where: ArrayLike | None = None,
    context: PyTree = None,
    config: EDConfig | None = None,
) -> jax.Array:
    """Runs `f` along the paths from `sample_paths`, and returns the ED of each path.

    The result is `[P, ...]`. Here `where` and `context` have one row for each path. ED is 0 where
    `where` is false. `config` is by default the one that the paths were drawn for.
    """
    config = config or paths.config or EDConfig()
    check_arguments.check_paths(paths, where, context, config)
    loose_anchors = check_arguments.refuse_loose_anchors(paths)

    points = points_along(paths, config.path, context)
    outputs = f(*points)
    flaws = _check_model(f, points, outputs, paths, where, config, 2 * len(paths.alphas))
    flaws.append(check_arguments.refuse_nodes_outside(paths.alphas))
    shape = outputs.shape[1:]
    for targets in (paths.y1, paths.y2):
        flaws.append(check_arguments.refuse_bad_anchors(targets, None, where, shape, config))
    return nan_if(_ed_of_paths(paths, outputs, where, config), loose_anchors, *flaws)


def _ed_of_paths(
    paths: Paths, outputs: jax.Array, where: ArrayLike | None, config: EDConfig
) -> jax.Array:
    """The ED `[P, ...]` of each path and position, from the model's outputs at all points."""
    alphas = upcast(paths.alphas)
    alphas = alphas.astype(jnp.result_type(alphas, outputs))
    designs = jax.vmap(lambda a: path_design(a, config.degree, config.basis, config.weights))(
        alphas
    )
    return with_auto_sharding(
        _ed_at_every_position,
        designs,
        outputs,
        (paths.y2, paths.y1),  # α rises along a path, so it starts at x2 and ends at x1.
        where,
        output=config.output,
        settings=FitSettings.from_config(config),
    )


def _ed_at_every_position(
    designs: Design,
    outputs: jax.Array,
    anchors: PyTree,
    where: jax.Array | None,
    output: str,
    settings: FitSettings,
) -> jax.Array:
    outputs = by_path(outputs, len(designs.matrix))  # [P, n, ..., C]
    shape = outputs.shape[2:]
    anchors = jax.tree.map(lambda targets: as_anchors(targets, shape, output), anchors)
    kept = None if where is None else kept_positions(where, shape[:-1])
    ed = functools.partial(_ed_at_one_position, output=output, settings=settings)
    # This is `jax.vmap` over paths and positions, in less memory.
    return scalar_over_positions(ed, designs, outputs, anchors, kept)


def _ed_at_one_position(
    design: Design,
    outputs: jax.Array,
    anchors: PyTree,
    kept: jax.Array | None,
    output: str,
    settings: FitSettings,
) -> jax.Array:
    """The method for one path at one position, from the model's outputs `[n, C]` there."""
    if kept is not None:  # Padding may hold NaN, which must not reach the gradient.
        outputs, anchors = jax.tree.map(
            lambda x: jnp.where(kept, x, jnp.zeros_like(x)), (outputs, anchors)
        )
    outputs = activate(outputs, output).astype(design.matrix.dtype)
    outputs = with_anchors(outputs, *anchors)  # [r, C]
    ed = path_ed_from_design(design, outputs, settings)
    return ed if kept is None else jnp.where(kept, ed, 0)


def _mean_where(eds: jax.Array, where: jax.Array | None) -> jax.Array:
    if where is None:
        return eds.mean()
    return eds.sum() / jnp.maximum(kept_positions(where, eds.shape[1:]).sum(), 1)


def _check_model(
    f: Callable[..., jax.Array],
    points: tuple[PyTree, ...],
    outputs: jax.Array,
    paths: Paths,
    where: ArrayLike | None,
    config: EDConfig,
    batch_size: int,
) -> list[Flaw]:
    """Refuses a model, or a function of the config, that would give a wrong number."""
    return [
        *check_arguments.refuse_bad_parts(paths, config),
        *check_model.refuse_misuse(
            f, points, outputs, where, len(paths.alphas), batch_size, config.output
        ),
    ]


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
