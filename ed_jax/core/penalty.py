"""ED as a differentiable penalty on a batch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ed_jax.core.config import EDConfig
from ed_jax.core.degree import path_ed
from ed_jax.core.errors import InputError
from ed_jax.core.nodes import sample_nodes
from ed_jax.core.paths import PyTree, count_examples, pair_examples, path_outputs


class Paths(NamedTuple):
    """A batch of `P` paths. Every array has one row for each path."""

    alphas: jax.Array  # [P, r]
    x1: PyTree  # The inputs at α = 1,
    x2: PyTree  # and at α = 0.
    y1: jax.Array | None = None  # Their targets, if the paths are anchored.
    y2: jax.Array | None = None


def ed_penalty(
    f: Callable[[PyTree], jax.Array],
    inputs: PyTree,
    key: jax.Array,
    *,
    targets: ArrayLike | None = None,
    config: EDConfig = EDConfig(),
    pairing: str = "random",
) -> jax.Array:
    """The mean ED of `f` on paths between a batch's examples, to add to any loss.

    Args:
      f: maps a batch to `[n, C]`. It is called once. It should apply no dropout, whose
        noise reads as high degree, and should not update BatchNorm's statistics.
      inputs: a float array, or a pytree of them, with one row for each example.
      key: a PRNG key; use a new one at every step.
      targets: integer labels `[B]`, or rows `[B, C]`. They anchor the paths: the targets
        stand in for the outputs at both ends, so `f` sees `r − 2` points a path, not `r`.
        A label outside `0..C − 1` is an error, or gives NaN if it is traced.
      config: the settings of the method.
      pairing: `random`, or `adjacent` for a shuffled batch that is sharded over devices.

    Returns:
      A scalar.

    >>> x = jax.random.normal(jax.random.key(0), (8, 5))
    >>> penalty = lambda f: ed_penalty(f, x, jax.random.key(1), config=EDConfig(output="raw"))
    >>> bool(penalty(lambda x: x**3) > penalty(lambda x: x))
    True
    """
    paths = sample_paths(inputs, key, targets=targets, config=config, pairing=pairing)
    return paths_ed(f, paths, config=config).mean()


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
    size = count_examples(inputs)
    if targets is not None:
        targets = jnp.asarray(targets)
        _check_targets(targets, size, config)
    num_paths = size // 2 if config.num_paths is None else config.num_paths
    pair_key, node_key = jax.random.split(key)
    (x1, y1), (x2, y2) = pair_examples((inputs, targets), pair_key, num_paths, pairing=pairing)
    draw = functools.partial(
        sample_nodes, num_nodes=config.num_nodes, nodes=config.nodes, anchored=targets is not None
    )
    return Paths(jax.vmap(draw)(jax.random.split(node_key, num_paths)), x1, x2, y1, y2)


def paths_ed(
    f: Callable[[PyTree], jax.Array], paths: Paths, *, config: EDConfig = EDConfig()
) -> jax.Array:
    """The deterministic half of `ed_penalty`: the ED of `f` on each path, `[P]`."""
    if paths.y1 is None or paths.y2 is None:
        outputs = path_outputs(f, paths.x1, paths.x2, paths.alphas, config.output)
    else:
        inner = path_outputs(f, paths.x1, paths.x2, paths.alphas[:, 1:-1], config.output)
        start, end = _anchor_rows(paths.y2, inner), _anchor_rows(paths.y1, inner)
        outputs = jnp.concatenate([start[:, None], inner, end[:, None]], axis=1)
    options: dict[str, Any] = config.fit_options | {"normalize": config.normalize}
    return jax.vmap(lambda alphas, y: path_ed(alphas, y, **options))(paths.alphas, outputs)


def _check_targets(targets: jax.Array, size: int, config: EDConfig) -> None:
    labels = targets.ndim == 1 and jnp.issubdtype(targets.dtype, jnp.integer)
    if not (labels or targets.ndim == 2) or len(targets) != size:
        raise InputError(
            f"targets must be integer labels [{size}] or rows [{size}, C], "
            f"not {targets.dtype}{list(targets.shape)}."
        )
    if labels and config.output == "raw":
        raise InputError(
            'Integer labels are probabilities, and cannot anchor output="raw". '
            'Use output="softmax", pass target rows [B, C], or leave targets out.'
        )
    if config.num_nodes < 3:
        raise InputError("Anchors take up both of 2 nodes; set num_nodes to at least 3.")


def _anchor_rows(targets: jax.Array, outputs: jax.Array) -> jax.Array:
    """Targets as rows of the width and dtype of `outputs`."""
    width = outputs.shape[-1]
    if targets.ndim == 2:
        if targets.shape[1] != width:
            raise InputError(
                f"targets have {targets.shape[1]} columns but the model has {width} outputs; "
                "pass rows as wide as the outputs, or integer labels of shape [B]."
            )
        return targets.astype(outputs.dtype)
    labels = targets.astype(jnp.int32)
    valid = (labels >= 0) & (labels < width)
    if not isinstance(valid, jax.core.Tracer) and not valid.all():
        raise InputError(
            f"Label {np.asarray(labels)[~np.asarray(valid)][0]} is out of range for a model "
            f"with {width} outputs; labels must lie in 0..{width - 1}."
        )
    return jnp.where(valid[:, None], jax.nn.one_hot(labels, width, dtype=outputs.dtype), jnp.nan)
