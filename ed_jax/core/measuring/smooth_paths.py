"""`kernel="auto"` when measuring: runs the model at a quarter of a smooth path's nodes.

The outputs at the other nodes are read off a curve (`kernels/interpolation.py`). If that curve
fails its test, the model runs at a second quarter. If the curve through those fails too, the path
is rough, and the model runs at all of its nodes.

One call of the model has the same quarter of each path in the group, so the model is compiled once.
Calls go on until the group's roughest path is done. At the default sizes, a group is one path.
"""

import dataclasses
import functools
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
from ed_jax.core.measuring.configs import ByOutput
from ed_jax.core.measuring.groups import Group
from ed_jax.core.measuring.models import Model, Survey, float64_if_any
from ed_jax.core.measuring.programs import Program
from ed_jax.core.measuring.sizes import PathOutputs
from ed_jax.core.measuring.tally import Tally, fitted_outputs, like_logits, tally_output
from ed_jax.core.numerics import safe_divide, upcast
from ed_jax.core.sharding import with_auto_sharding

_MIN_NODES, _NODES_PER_DEGREE = 160, 5
# A curve fails if its expected error passes this share of the path's ED, summed over the fitted
# axes. It is the most at which steps and ripples of any size moved the mean ED by under 1.5%.
_TOLERANCE = 3.2e-4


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


def tally_group(model: Model, chunk_size: int, params: Any, group: Group) -> ByOutput:
    """Runs the model along a group of paths, and returns a `Tally` for each of its outputs."""
    config = model.configs.shared
    quarters = interpolation.node_quarters(config.num_nodes, config.nodes == "uniform")
    alphas = group.paths.alphas

    def fit_config(name: Any) -> EDConfig:
        """Without what the fit ignores, which would recompile it and keep a user's path alive."""
        return dataclasses.replace(model.configs[name], path="line", num_paths=None)

    def evaluate(nodes: Any) -> ByOutput:
        """Each output at these nodes of every path."""
        if model.on_host:
            return model.outputs(params, group.at_nodes(alphas[:, nodes]), chunk_size)
        chosen = with_auto_sharding(_at_nodes, alphas, nodes, like=alphas, rows=len(alphas))
        return model.outputs(params, group.at_nodes(chosen), chunk_size)

    def judge(known: ByOutput, num_run: Any, needed: Any) -> tuple[ByOutput, jax.Array]:
        """Returns the tallies after `num_run` quarters, and how many quarters each path needs."""
        tallies, fails = ByOutput(), jnp.zeros(len(alphas), bool)
        num_used = jnp.minimum(needed, num_run)
        passes = jnp.full(len(alphas), jnp.minimum(num_run * quarters.shape[1], config.num_nodes))
        for name, outputs in known.items():
            epsilon = epsilon_of_values(outputs.values[:, quarters[0]]) if model.on_host else 0.0
            with float64_if_any(outputs.values):
                tally, has_failed = _tally(outputs, alphas, num_used, fit_config(name), epsilon)
            tallies[name] = tally._replace(passes=passes)
            fails |= has_failed
        return tallies, jnp.where(fails & (needed == num_run), 2 * needed, needed)

    run = _on_host if model.on_host else _traced
    return run(evaluate, judge, quarters, np.ones(len(alphas), np.int32), config.num_nodes)


def _on_host(
    evaluate: Callable[..., Any],
    judge: Callable[..., Any],
    quarters: np.ndarray,
    needed: np.ndarray,
    num_nodes: int,
) -> ByOutput:
    known = ByOutput()
    for num_run, nodes in enumerate(quarters, 1):
        for name, outputs in evaluate(nodes).items():
            if name not in known:
                room = np.repeat(np.zeros_like(outputs.values[:, :1]), num_nodes, axis=1)
                known[name] = outputs._replace(values=room)
            known[name].values[:, nodes] = outputs.values
        if num_run in needed:
            tallies, needed = jax.device_get(judge(known, np.int32(num_run), needed))
        if needed.max() == num_run:
            break
    return tallies


def _traced(
    evaluate: Callable[..., Any],
    judge: Callable[..., Any],
    quarters: np.ndarray,
    needed: np.ndarray,
    num_nodes: int,
) -> ByOutput:
    """`_on_host` as one loop, in which the model and the fit each stand once."""
    evaluator = Program(evaluate, quarters[0])
    counts = np.arange(1, QUARTERS + 1, dtype=np.int32)

    def with_room_for_all_nodes(outputs: PathOutputs) -> PathOutputs:
        return outputs._replace(values=jnp.repeat(outputs.values[:, :1], num_nodes, axis=1))

    known = ByOutput((name, with_room_for_all_nodes(x)) for name, x in _zeros(evaluator).items())
    judger = Program(judge, known, counts[0], needed)

    def run(state: Any, num_run: jax.Array, nodes: jax.Array) -> Any:
        known, _, needed = state
        known = ByOutput(
            (name, with_auto_sharding(_stored, known[name], outputs, nodes))
            for name, outputs in evaluator.inline(nodes).items()
        )
        return _varying_alike(known, *judger.inline(known, num_run, needed))

    def run_if_needed(state: Any, quarter: tuple[Any, Any]) -> tuple[Any, None]:
        (_, _, needed), (num_run, _) = state, quarter
        is_needed = needed.max() >= num_run
        return jax.lax.cond(is_needed, run, lambda state, *_: state, state, *quarter), None

    no_tallies, zeros = _zeros(judger)
    start = _varying_alike(known, no_tallies, zeros + needed)
    (_, tallies, _), _ = jax.lax.scan(run_if_needed, start, (counts, quarters))
    return tallies


def _varying_alike(known: ByOutput, tallies: ByOutput, needed: jax.Array) -> Any:
    """Changes no value. Under `jax.shard_map`, all then vary over the devices as `needed` does."""
    return jax.tree.map(lambda x: jnp.where(needed[0] > 0, x, x), (known, tallies, needed))


def _zeros(program: Program) -> Any:
    """Zeros of exactly the types that a program returns."""
    leaves = [zeros_like_aval(variable.aval) for variable in program.jaxpr.outvars]
    return jax.tree.unflatten(jax.tree.structure(program.shapes), leaves)


def _at_nodes(alphas: jax.Array, nodes: jax.Array) -> jax.Array:
    return alphas[:, nodes]


def _stored(known: PathOutputs, new: PathOutputs, nodes: jax.Array) -> PathOutputs:
    return new._replace(values=known.values.at[:, nodes].set(new.values))


@functools.partial(jax.jit, static_argnames=("config", "epsilon"))
def _tally(
    known: PathOutputs, alphas: Any, num_quarters: Any, config: EDConfig, epsilon: float
) -> tuple[Tally, jax.Array]:
    """Fits one output from each path's first `num_quarters`, and says whose curves fail."""
    alphas = jnp.asarray(alphas, jnp.result_type(alphas, known.values))
    values, errors, are_logits = with_auto_sharding(
        _completed,
        known,
        alphas,
        num_quarters,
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
    # Twice the nodes leave half as much of the error in the fit.
    is_accurate = errors <= tolerance * num_quarters * size  # It is false for NaN.
    fits = tally.fits._replace(like_logits=are_logits)  # A curve may leave [0, 1].
    return tally._replace(fits=fits), ~is_accurate


def _completed(
    known: PathOutputs,
    alphas: jax.Array,
    num_quarters: jax.Array,
    uniform: bool,
    output: str,
    scale_free: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each path: the outputs at all nodes, the test's error, and whether they are logits."""
    first_quarter = interpolation.node_quarters(alphas.shape[1], uniform)[0]

    def error_at_one_position(readings: jax.Array) -> jax.Array:
        fitted = jax.vmap(lambda x: fitted_outputs(x, output, scale_free, pca_dim=1)[0])(readings)
        return _expected_error(jnp.linalg.norm(fitted[1:] - fitted[:1], axis=2))

    def one_path(values: jax.Array, kept: jax.Array, alphas: jax.Array, count: jax.Array) -> Any:
        curve, readings = interpolation.curves(alphas, values, count > 1, uniform)
        by_position = readings.reshape(*readings.shape[:2], -1, readings.shape[-1])
        errors = jax.vmap(error_at_one_position, in_axes=2)(by_position)
        error = safe_divide(errors.sum(where=kept.ravel()), kept.sum())

        first = values[first_quarter].reshape(by_position.shape[1:])
        are_logits = jax.vmap(lambda x: like_logits(x, output), in_axes=1)(first)
        error = jnp.where(_has_a_plateau(first, kept.ravel()), jnp.inf, error)
        completed = jnp.where(count == QUARTERS, upcast(values), curve)
        return completed, error, are_logits.any(where=kept.ravel())

    return jax.vmap(one_path)(known.values, known.kept, alphas, num_quarters)


def _has_a_plateau(values: jax.Array, kept: jax.Array) -> jax.Array:
    """Whether two neighbouring nodes have the very same outputs `[n, positions, C]`.

    Such a model moves in steps, as trees do, and no curve shows a step that lies between two nodes.
    """
    return (values[1:] == values[:-1]).all(axis=(1, 2), where=kept[None, :, None]).any()


def _expected_error(distances: jax.Array) -> jax.Array:
    """Extrapolates the curve's error from those `[2, n]` through every second and fourth node.

    Twice the nodes shrink the error of a smooth path by about the same factor each time. They do
    not shrink that of steps and ripples. The factor is taken from the errors' square roots, so that
    one sharp turn does not hide a ripple along the rest of the path.
    """
    by_second, by_fourth = jnp.sqrt(distances).mean(axis=1)
    return jnp.sqrt(jnp.mean(distances[0] ** 2)) * safe_divide(by_second, by_fourth) ** 2
