"""Checks of the penalty's arguments: their shapes, the anchors, and a user's own parts."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax.core.anchors import as_anchors
from ed_jax.core.checks.activation import SUM_TOLERANCE, refuse_probabilities
from ed_jax.core.config import EDConfig
from ed_jax.core.errors import Flaw, InputError, check_memory, refuse_if
from ed_jax.core.numerics import Array, PyTree, upcast
from ed_jax.core.outputs import kept_positions
from ed_jax.core.paths import Paths, path_function
from ed_jax.core.sharding import with_auto_sharding


def check_rows(where: Any, context: PyTree, size: int) -> None:
    """Requires `size` rows of a boolean `where` and of every array in `context`, if given."""
    shape, dtype = getattr(where, "shape", None), getattr(where, "dtype", None)
    if where is not None and (not shape or shape[0] != size or dtype != np.bool_):
        given = f"a {type(where).__name__}" if shape is None else f"{dtype}{list(shape)}"
        raise InputError(
            f"where must be a boolean array [{size}, ...], such as `mask == 1`, not {given}."
        )
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(context)]
    if any(shape[:1] != (size,) for shape in shapes):
        raise InputError(
            f"Every array of context needs {size} rows, as the inputs have; got shapes "
            f"{shapes[:8]}. Let the model close over whatever all examples share."
        )


def check_batch(
    size: int, targets: Array | None, outputs: Array | None, where: Any, context: PyTree
) -> None:
    """Checks what `ed_penalty` takes beside a batch of `size` inputs."""
    check_rows(where, context, size)
    if outputs is None:
        return
    if targets is not None:
        raise InputError("Paths are anchored at targets or at outputs; pass only one of them.")
    if outputs.shape[:1] != (size,) or not jnp.issubdtype(outputs.dtype, jnp.floating):
        raise InputError(
            f"outputs must be what f returns for the {size} examples, not {outputs.dtype}"
            f"{list(outputs.shape)}. Labels go in targets."
        )


def check_sampling(size: int, targets: Array | None, num_paths: int, num_nodes: int) -> None:
    """Checks that these paths can be drawn between `size` examples."""
    if targets is not None and targets.shape[:1] != (size,):
        raise InputError(
            f"targets must be integer labels or values with one row for each of the {size} "
            f"examples, not {targets.dtype}{list(targets.shape)}."
        )
    if targets is not None and num_nodes < 3:
        raise InputError("Anchors take up both of 2 nodes; set num_nodes to at least 3.")
    check_memory(num_paths * num_nodes, "The paths' nodes", "lower num_paths or num_nodes")


def check_paths(paths: Paths, where: Any, context: PyTree, config: EDConfig) -> None:
    """Checks that paths from the user suit the config, the mask and the context."""
    num_paths, num_nodes = paths.alphas.shape
    if num_nodes != config.num_nodes:
        raise InputError(
            f"The paths have {num_nodes} nodes, and the config has num_nodes={config.num_nodes} "
            f"and degree={config.degree}; pass the config that they were drawn for."
        )
    if (paths.y1 is None) != (paths.y2 is None):
        raise InputError("A path is anchored at both ends or at neither; set both y1 and y2.")
    check_rows(where, context, num_paths)


def refuse_loose_anchors(paths: Paths) -> Flaw:
    """Refuses targets on paths whose first and last nodes are not their ends."""
    if paths.y1 is None:
        return False
    return refuse_if(
        ((paths.alphas[:, 0] != 0) | (paths.alphas[:, -1] != 1)).any(),
        "Targets stand in for the outputs at α = 0 and 1, but the paths' first and last nodes lie "
        "elsewhere. Draw them with sample_paths(targets=...) or sample_nodes(anchored=True).",
    )


def refuse_bad_parts(paths: Paths, config: EDConfig) -> list[Flaw]:
    """Refuses settings, and a function for `path`, that a penalty cannot use."""
    if config.scale_free:
        raise InputError("The ranking form is for measuring; give the penalty an EDConfig().")
    flaws = []
    if paths.y1 is not None and callable(config.path):
        path = path_function(config.path)
        flaws.append(
            refuse_if(
                with_auto_sharding(_is_reversed, paths.x1, paths.x2, path=path),
                "The function for path gives x1 at α = 0, where the anchor of x2 stands. It must "
                "give x1 at α = 1, as α·x1 + (1 − α)·x2 does; swap the two.",
            )
        )
    return flaws


def refuse_nodes_outside(alphas: Array) -> Flaw:
    """Refuses nodes that lie beyond their path's ends."""
    return refuse_if(
        _any_outside(alphas),
        "Nodes must lie in [0, 1]. Map a t in [−1, 1] to (t + 1) / 2, and to go past a path's "
        "ends, stretch α in the function for path.",
    )


@jax.jit  # An eager call then compiles one program, and not one for each operation.
def _any_outside(alphas: Array) -> jax.Array:
    return ~jnp.all((alphas >= -1e-6) & (alphas <= 1 + 1e-6))


def _is_reversed(x1: PyTree, x2: PyTree, path: Callable[..., PyTree]) -> jax.Array:
    """Whether the first path runs from `x1` towards `x2` as α rises."""
    x1, x2 = jax.tree.map(lambda x: x[0], (x1, x2))
    ends = jax.tree.leaves(path(x1, x2, jnp.array([0.0, 1.0])))
    firsts, seconds = jax.tree.leaves(x1), jax.tree.leaves(x2)
    if [end.shape[1:] for end in ends] != [first.shape for first in firsts]:
        return jnp.array(False)  # It leads into another space.
    agreements = [
        jnp.sum((upcast(end[1]) - upcast(end[0])) * (upcast(first) - upcast(second)))
        for end, first, second in zip(ends, firsts, seconds, strict=True)
    ]
    return jnp.stack(agreements).sum() < 0


def refuse_bad_anchors(
    targets: Array | None,
    outputs: Array | None,
    where: Any,
    shape: tuple[int, ...],
    config: EDConfig,
) -> Flaw:
    """Checks the values of `targets=` or `outputs=`. One example's outputs have this `shape`."""
    if targets is not None:
        return refuse_unreachable(targets, where, shape or (1,), config.output)
    if outputs is not None and config.output == "softmax":
        return refuse_probabilities(jnp.asarray(outputs), where, len(outputs))
    return False


def refuse_unreachable(targets: Array, where: Any, shape: tuple[int, ...], output: str) -> Flaw:
    """Refuses a target, at any kept position, that outputs `[..., C]` could never reach."""
    if isinstance(targets, jax.Array) or isinstance(where, jax.Array):
        low, high = with_auto_sharding(
            _extremes, jax.lax.stop_gradient(targets), where, shape=shape, output=output, xp=jnp
        )
    else:  # NumPy's values are known even under jit.
        low, high = _extremes(targets, where, shape, output, np)

    are_labels = as_anchors(targets, shape, output).ndim == len(shape)
    if are_labels:
        return refuse_if(
            (low < 0) | (high >= shape[-1]),
            lambda: (
                f"Label {int(low if low < 0 else high)} is out of range for a model with "
                f"{shape[-1]} outputs; labels must lie in 0..{shape[-1] - 1}. To leave out "
                "padding, pass where=labels >= 0."
            ),
        )
    if output == "sigmoid":
        return refuse_if(
            (low < 0) | (high > 1),
            lambda: (
                f'Targets run from {low:g} to {high:g}, but those of output="sigmoid" lie in '
                '[0, 1]. Rescale them, or use output="raw".'
            ),
        )
    if output == "softmax":
        return refuse_if(
            (low < 1 - SUM_TOLERANCE) | (high > 1 + SUM_TOLERANCE),
            lambda: (
                f"A row of targets sums to {high if high - 1 > 1 - low else low:.3g} in size, "
                'which output="softmax" can never give. Use output="sigmoid" for several labels '
                'at once, "raw" for regression, or where= to leave out padding.'
            ),
        )
    return False


def _extremes(
    targets: Array, where: Any, shape: tuple[int, ...], output: str, xp: ModuleType
) -> tuple[Array, Array]:
    """The least and the greatest kept target. For a softmax's rows, the extremes of their sums."""
    values = as_anchors(xp.asarray(targets), shape, output).astype(xp.float32)
    if values.ndim == len(shape):  # They are labels.
        least = most = values
    elif output == "softmax":  # Summing sizes exposes a row with negative entries.
        least, most = values.sum(axis=-1), xp.abs(values).sum(axis=-1)
    else:
        least, most = values.min(axis=-1), values.max(axis=-1)
    kept = True if where is None else kept_positions(xp.asarray(where), shape[:-1])
    return least.min(initial=xp.inf, where=kept), most.max(initial=-xp.inf, where=kept)
