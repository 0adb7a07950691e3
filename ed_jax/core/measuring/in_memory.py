"""`estimate_ed`: a measurement as one pure function, of data that is held in memory."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ed_jax.core.batches import as_batch, count_examples
from ed_jax.core.checks.arguments import check_rows
from ed_jax.core.config import EDConfig
from ed_jax.core.errors import Flaw, check_integer, numbers_per_row
from ed_jax.core.measuring import probe, routes, sizes
from ed_jax.core.measuring.configs import ByOutput, Configs, OutputConfigs
from ed_jax.core.measuring.groups import (
    Group,
    Rows,
    count_paths,
    draw_nodes,
    numbered_rows,
    path_drawer,
)
from ed_jax.core.measuring.models import ModelFn, TracedModel
from ed_jax.core.measuring.params import wrap_static
from ed_jax.core.measuring.programs import Program
from ed_jax.core.measuring.sizes import DEFAULT_CHUNK_SIZE
from ed_jax.core.measuring.summary import summarize
from ed_jax.core.numerics import PyTree
from ed_jax.core.pairs import checked_pairs, take_pairs
from ed_jax.core.sharding import with_auto_sharding

_MAX_COPIED = 2**24  # The most numbers that are copied out of the data.


def estimate_ed(
    apply_fn: ModelFn,
    params: Any,
    data: PyTree,
    key: jax.Array,
    *,
    where: ArrayLike | None = None,
    context: PyTree = None,
    pairs: ArrayLike | None = None,
    config: Configs = EDConfig.for_measuring(),
    embed: ModelFn | None = None,
    chunk_size: int = DEFAULT_CHUNK_SIZE,
    precision: str | None = "highest",
) -> Any:
    """Estimates a model's ED on random paths between the examples of `data`.

    It is pure. Each call traces the model anew, and compiles only if it computes something else:
    other weights, or a fresh lambda, cost no compilation. The ends of each path are drawn
    independently, so the standard error is that over keys for this `data`. For a progress bar, use
    `measure_ed`, which takes the same arguments.

    Args:
      apply_fn: `apply_fn(params, batch)` returns `[n]`, `[n, C]` or `[n, ..., C]`, or a dict of
        such arrays, in inference mode. Each position has paths of its own.
      params: a pytree of arrays, or an NNX or Equinox module. Sharded arrays stay sharded.
      data: an array, a data frame, or a pytree of them, with one row for each example.
      key: a PRNG key. With one key, different models are measured on the same paths.
      where: boolean `[len(data), ...]`. Only positions that are true at both ends count.
      context: a pytree with one row for each example, which is not blended. The model is called
        as `apply_fn(params, batch, context)`, with the context of each path's `x1`.
      pairs: integers `[P, 2]`, the rows of each path's `x1` and `x2`, in place of random ones.
      config: the settings of the method, in which `pairs` overrules `num_paths`. For a model that
        returns a dict it may be a dict too, whose configs agree on the paths and the nodes.
      embed: `embed(params, batch)` maps the ends into the space where paths are drawn.
        `apply_fn` then takes points of that space.
      chunk_size: the most points the model sees at once, which changes the result only by
        rounding. It sees fewer if one of its arrays would pass 512 MiB. If the outputs along a
        path would pass that, as a language model's do, each path keeps a sample of its positions.
      precision: the default precision of the model's own matrix products, whose rounding
        would read as high degree. None leaves JAX's setting alone. For the same reason, a model
        that is written for bfloat16 or float16 is run in float32.

    Returns:
      An `EDEstimate`, or a dict of them. What would be refused for its values, such as a model
      in training mode, is NaN under `jax.jit`.

    Examples:
      >>> data = jnp.array([[0.0], [2.0]])
      >>> config = EDConfig.for_measuring(num_paths=4, output="raw")
      >>> result = estimate_ed(lambda w, x: w * x, 3.0, data, jax.random.key(0), config=config)
      >>> round(float(result), 2)  # The line 3 + 3t has c_1 = 3.
      3.0
    """
    model = TracedModel(apply_fn, embed, OutputConfigs(config), precision)
    shared = model.configs.shared
    rows = Rows(as_batch(data, floats=embed is None), *as_batch((where, context), floats=False))
    num_examples = count_examples(rows.inputs)
    check_integer("chunk_size", chunk_size, 1)
    check_rows(rows.where, rows.context, num_examples)
    given_pairs = None
    pairs_out_of_range: Flaw = False
    if pairs is not None:
        given_pairs, pairs_out_of_range = checked_pairs(pairs, num_examples)
    num_paths = count_paths(shared, given_pairs, num_examples)
    params = wrap_static(params)

    # If the nodes would take much memory, each group draws its own.
    has_few_nodes = num_paths * shared.num_nodes <= sizes.MAX_NODES_DRAWN
    nodes, random_pairs = path_drawer(key, shared, num_examples, num_paths, has_few_nodes)(0)
    ends = random_pairs if given_pairs is None else given_pairs
    rows, places = _only_the_ends(rows, ends)

    def take_group(rows: Rows, places: Any, nodes: Any, key: jax.Array, numbers: Any) -> Group:
        pairs = with_auto_sharding(numbered_rows, places, numbers)
        if nodes is None:
            alphas = draw_nodes(key, numbers, shared)
        else:
            alphas = with_auto_sharding(numbered_rows, nodes, numbers)
        return Group.between(numbers, alphas, *take_pairs(rows, pairs))

    # Trace the model once, to learn its sizes. They decide how many paths run at once.
    numbers = np.arange(sizes.paths_at_once(chunk_size, shared.num_nodes, num_paths))
    first_group = jax.eval_shape(take_group, rows, places, nodes, key, numbers)
    survey = model.survey(params, first_group, chunk_size)
    chunk_size = sizes.points_at_once(chunk_size, survey.numbers_per_point)
    group_size = sizes.paths_at_once(chunk_size, shared.num_nodes, num_paths)

    def measure(
        params: Any, rows: Rows, places: Any, nodes: Any, key: jax.Array
    ) -> tuple[ByOutput, Any]:
        def measure_group(start: jax.Array) -> ByOutput:
            group = take_group(rows, places, nodes, key, start + jnp.arange(group_size))
            return routes.tally_group(model, survey, chunk_size, params, group)

        by_group = jax.lax.map(measure_group, jnp.arange(0, num_paths, group_size))
        # The last group was filled up with further paths, which are dropped here.
        by_path = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:num_paths], by_group)

        alphas = jnp.asarray(probe.probe_nodes(model, num_paths, chunk_size))
        probed = take_group(rows, places, nodes, key, jnp.arange(len(alphas))).at_nodes(alphas)
        return by_path, probe.depends_on_batch(model, survey, params, probed)

    arguments = params, rows, places, nodes, key
    effort = sizes.effort_for(num_paths * shared.num_nodes, survey.numbers_per_point)
    tallies, depends_on_batch = Program(measure, *arguments, effort=effort)(*arguments)
    in_training = probe.refuse_training_mode(depends_on_batch)
    return summarize(model.configs, survey, tallies, ends, pairs_out_of_range, in_training)


def _only_the_ends(rows: Rows, pairs: Any) -> tuple[Rows, Any]:
    """Returns examples, and the places `[P, 2]` of the paths' ends among them.

    Small examples are copied out, so that data of any length shares one compiled measurement.
    """
    if pairs.size * numbers_per_row(rows) > _MAX_COPIED:
        return rows, pairs
    copied = with_auto_sharding(_take_rows, rows, pairs, like=rows, rows=pairs.size)
    return copied, np.arange(pairs.size, dtype=np.int32).reshape(-1, 2)


@jax.jit
def _take_rows(rows: Rows, pairs: jax.Array) -> Rows:
    return jax.tree.map(lambda x: x[pairs.ravel()], rows)
