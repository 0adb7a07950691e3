"""`kernel="auto"` when measuring: runs the model at a quarter of a smooth path's nodes.

The outputs at the other nodes are read off a curve (`kernels/interpolation.py`). A path on which
that curve fails its test is rough, and the model then runs at its other three quarters too.

A call of the model has one slot for each path of the group, and a slot holds a quarter of a path.
So every call has the same shape, and the model is compiled once.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.ad import zeros_like_aval

from ed_jax.core.checks.noise import epsilon_of_values
from ed_jax.core.config import EDConfig
from ed_jax.core.kernels import interpolation
from ed_jax.core.kernels.interpolation import QUARTERS
from ed_jax.core.measuring import sizes
from ed_jax.core.measuring.configs import ByOutput
from ed_jax.core.measuring.groups import Group
from ed_jax.core.measuring.models import Model, Survey, float64_if_any
from ed_jax.core.measuring.programs import Program
from ed_jax.core.measuring.sizes import PathOutputs
from ed_jax.core.measuring.tally import Tally, fitted_outputs, like_logits, tally_output
from ed_jax.core.numerics import safe_divide, upcast
from ed_jax.core.sharding import with_auto_sharding

_MIN_NODES, _NODES_PER_DEGREE = 160, 5
# A path is rough if the curve's expected error passes this share of its ED, summed over the fitted
# axes. It is the most at which steps and ripples of any size moved the mean ED by under 1.5%.
_TOLERANCE = 3.2e-4
_LATER_QUARTERS = QUARTERS - 1


def applies(model: Model, survey: Survey) -> bool:
    """Whether all outputs have settings for which the curve has been found accurate."""
    configs = [model.configs[name] for name in survey.endings]
    return not survey.fixed_batch and not survey.epsilon and all(map(_suits, configs))


def _suits(config: EDConfig) -> bool:
    shipped = not any(map(callable, (config.nodes, config.basis, config.weights)))
    enough_nodes = config.num_nodes >= max(_MIN_NODES, _NODES_PER_DEGREE * config.degree)
    # Without a softmax or a sigmoid, a network's kinks are much of its ED.
    activated = config.output != "raw" or config.scale_free
    return config.kernel == "auto" and shipped and enough_nodes and activated


def paths_at_once(model: Model, survey: Survey, chunk_size: int, num_paths: int) -> int:
    """The size of a group. With a multiple of 3 slots, a rough path wastes none."""
    num_nodes = model.configs.shared.num_nodes
    slots = sizes.paths_at_once(chunk_size, math.ceil(num_nodes / QUARTERS), num_paths)
    slots = min(slots, max(sizes.MAX_NUMBERS // (num_nodes * survey.outputs_per_point), 1))
    return slots - slots % _LATER_QUARTERS or 1


def tally_group(model: Model, chunk_size: int, params: Any, group: Group) -> ByOutput:
    """Runs the model along a group of paths, and returns a `Tally` for each of its outputs."""
    config = model.configs.shared
    quarters = interpolation.node_quarters(config.num_nodes, config.nodes == "uniform")
    num_paths = len(group.numbers)

    def evaluate(paths: Any, quarter: Any) -> ByOutput:
        """Each output at the given quarter of the given path, for each slot."""
        if model.on_host:
            slots = _slots(group, paths, quarters[quarter])
        else:
            nodes = jnp.asarray(quarters)[quarter]
            slots = with_auto_sharding(_slots, group, paths, nodes, like=group, rows=num_paths)
        return model.outputs(params, slots, chunk_size)

    def judge(known: ByOutput, in_full: Any) -> tuple[ByOutput, jax.Array]:
        """The tallies, and which paths are rough."""
        tallies, rough = ByOutput(), jnp.zeros(num_paths, bool)
        for name, outputs in known.items():
            epsilon = epsilon_of_values(outputs.values[:, 0]) if model.on_host else 0.0
            with float64_if_any(outputs.values):
                tallies[name], is_rough = _tally(
                    outputs, group.paths.alphas, in_full, model.configs[name], epsilon
                )
            rough |= is_rough
        return tallies, rough

    return (_on_host if model.on_host else _traced)(evaluate, judge, num_paths)


def _on_host(evaluate: Callable[..., Any], judge: Callable[..., Any], num_paths: int) -> ByOutput:
    first = evaluate(np.arange(num_paths), np.zeros(num_paths, int))
    known = ByOutput(
        (name, x._replace(values=np.repeat(x.values[:, None], QUARTERS, axis=1)))
        for name, x in first.items()
    )
    tallies, rough = jax.device_get(judge(known, np.zeros(num_paths, bool)))
    for call in range(1, QUARTERS):
        paths, quarter, used = jax.device_get(_work(call, rough))
        if used.any():
            for name, outputs in evaluate(paths, quarter).items():
                known[name].values[paths[used], quarter[used]] = outputs.values[used]
    return jax.device_get(judge(known, rough)[0]) if rough.any() else tallies


def _traced(evaluate: Callable[..., Any], judge: Callable[..., Any], num_paths: int) -> ByOutput:
    """`_on_host` as one loop, in which the model and the fit each stand once."""
    slots = np.zeros(num_paths, np.int32)
    evaluator = Program(evaluate, slots, slots)

    def with_room_for_all_quarters(outputs: PathOutputs) -> PathOutputs:
        return outputs._replace(values=jnp.repeat(outputs.values[:, None], QUARTERS, axis=1))

    known = ByOutput((name, with_room_for_all_quarters(x)) for name, x in _zeros(evaluator).items())
    judger = Program(judge, known, slots.astype(bool))

    def run(call: jax.Array, known: ByOutput, tallies: ByOutput, rough: jax.Array) -> Any:
        paths, quarter, used = _work(call, rough)
        places = jnp.where(used, paths, num_paths)  # An unused slot is written nowhere.
        known = ByOutput(
            (name, with_auto_sharding(_stored, known[name], outputs, places, quarter))
            for name, outputs in evaluator.inline(paths, quarter).items()
        )
        tallies, is_rough = judger.inline(known, rough)
        return _varying_alike(known, tallies, jnp.where(call == 0, is_rough, rough))

    def run_if_needed(state: Any, call: jax.Array) -> tuple[Any, None]:
        _, _, used = _work(call, state[2])
        return jax.lax.cond(used.any(), run, lambda call, *state: state, call, *state), None

    start = _varying_alike(known, *_zeros(judger))
    (_, tallies, _), _ = jax.lax.scan(run_if_needed, start, jnp.arange(QUARTERS))
    return tallies


def _varying_alike(known: ByOutput, tallies: ByOutput, rough: jax.Array) -> Any:
    """Changes no value. Under `jax.shard_map`, all then vary over the devices as `rough` does."""
    return jax.tree.map(lambda x: jnp.where(rough[0], x, x), (known, tallies, rough))


def _zeros(program: Program) -> Any:
    """Zeros of exactly the types that a program returns."""
    leaves = [zeros_like_aval(variable.aval) for variable in program.jaxpr.outvars]
    return jax.tree.unflatten(jax.tree.structure(program.shapes), leaves)


@jax.jit
def _work(call: jax.Array, rough: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each slot's path and quarter in one call of the model, and whether the slot is used.

    Call 0 has the first quarter of every path. Later ones have the rest of the rough paths.
    """
    slots = jnp.arange(len(rough), dtype=jnp.int32)
    rank, quarter = jnp.divmod((call - 1) * len(rough) + slots, _LATER_QUARTERS)
    path = (jnp.cumsum(rough)[None] <= rank[:, None]).sum(axis=1, dtype=jnp.int32)
    return (
        jnp.where(call == 0, slots, path % len(rough)),
        jnp.where(call == 0, 0, 1 + quarter).astype(jnp.int32),
        (call == 0) | (rank < rough.sum()),
    )


def _slots(group: Group, paths: Any, nodes: Any) -> Group:
    alphas = group.paths.alphas[paths[:, None], nodes]
    return jax.tree.map(lambda x: x[paths], group).at_nodes(alphas)


def _stored(known: PathOutputs, new: PathOutputs, paths: Any, quarter: Any) -> PathOutputs:
    return PathOutputs(
        known.values.at[paths, quarter].set(new.values, mode="drop"),
        known.kept.at[paths].set(new.kept, mode="drop"),
        known.share.at[paths].set(new.share, mode="drop"),
    )


def _tally(
    known: PathOutputs, alphas: Any, in_full: Any, config: EDConfig, epsilon: float
) -> tuple[Tally, jax.Array]:
    """Fits one output `[P, 4, n, ...]`. A path that is not `in_full` has only one quarter."""
    alphas = jnp.asarray(alphas, jnp.result_type(alphas, known.values))
    values, errors, are_logits = with_auto_sharding(
        _completed,
        known,
        alphas,
        in_full,
        uniform=config.nodes == "uniform",
        output=config.output,
        scale_free=config.scale_free,
    )
    tally = tally_output(known._replace(values=values), alphas, config, epsilon)

    width = values.shape[-1]
    axes = min(config.pca_dim or width, width)
    size = axes * tally.fits.spectrum @ np.arange(config.degree + 1, dtype=np.float32)
    # A fit of a lower degree averages more of the error away.
    tolerance = _TOLERANCE * config.num_nodes / (_NODES_PER_DEGREE * config.degree)
    smooth = errors <= tolerance * size  # It is false for NaN.
    passes = jnp.where(in_full, config.num_nodes, known.values.shape[2])
    fits = tally.fits._replace(like_logits=are_logits)  # A curve may leave [0, 1].
    return tally._replace(fits=fits, passes=passes), ~smooth


@functools.partial(jax.jit, static_argnames=("uniform", "output", "scale_free"))
def _completed(
    known: PathOutputs,
    alphas: jax.Array,
    in_full: jax.Array,
    uniform: bool,
    output: str,
    scale_free: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each path: the outputs at all nodes, the test's error, and whether they are logits."""
    quarters = interpolation.node_quarters(alphas.shape[1], uniform)
    places = np.unique(quarters.ravel(), return_index=True)[1]

    def one_path(values: jax.Array, kept: jax.Array, alphas: jax.Array, in_full: jax.Array) -> Any:
        first = values[0]
        curve, coarser = interpolation.curves(alphas, quarters[0], first)
        measured = upcast(jax.lax.collapse(values, 0, 2)[places])

        def at_one_position(true: jax.Array, guesses: jax.Array) -> tuple[jax.Array, jax.Array]:
            fit = jax.vmap(lambda x: fitted_outputs(x, output, scale_free, pca_dim=1)[0])
            fitted = fit(jnp.concatenate([true[None], guesses]))
            distances = jnp.linalg.norm(fitted[1:] - fitted[:1], axis=2)
            return _expected_error(distances), like_logits(true, output)

        true = first.reshape(len(first), -1, first.shape[-1])
        guesses = coarser.reshape(len(coarser), *true.shape)
        errors, are_logits = jax.vmap(at_one_position, in_axes=(1, 2))(true, guesses)
        error = safe_divide(errors.sum(where=kept.ravel()), kept.sum())
        return jnp.where(in_full, measured, curve), error, are_logits.any(where=kept.ravel())

    return jax.vmap(one_path)(known.values, known.kept, alphas, in_full)


def _expected_error(distances: jax.Array) -> jax.Array:
    """Extrapolates the curve's error from those `[2, n]` through every second and fourth node.

    Twice the nodes shrink the error of a smooth path by about the same factor each time. They do
    not shrink that of steps and ripples. The factor is taken from the errors' square roots, so that
    one sharp turn does not hide a ripple along the rest of the path.
    """
    by_second, by_fourth = jnp.sqrt(distances).mean(axis=1)
    return jnp.sqrt(jnp.mean(distances[0] ** 2)) * safe_divide(by_second, by_fourth) ** 2
