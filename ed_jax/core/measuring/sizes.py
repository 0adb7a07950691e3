"""How much of a measurement is held in memory at once.

A language model gives 25 million logits for one point, and 20 GB of them along a path. So the
model sees fewer points at once than `chunk_size` allows, and each path keeps only some positions.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ed_jax.core.compiling import Effort
from ed_jax.core.outputs import by_path, kept_positions

DEFAULT_CHUNK_SIZE = 256
# The most numbers in any array of one call of the model, and in the outputs that are kept of one
# path: 512 MiB of float32. A single point, and a single position, may be larger.
MAX_NUMBERS = 2**27
MAX_NODES_DRAWN = 2**17  # The most nodes, over all paths, that are drawn at once.
_FEW_NUMBERS = 2**26
_VERY_FEW_NUMBERS = 2**23
_NUMBERS_OF_FIT = 64  # Fitting costs each point about as much as a model of this width.
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class PathOutputs(NamedTuple):
    """One output of a model along a group of paths."""

    values: Any  # [P, r, ..., C]
    kept: Any  # [P, ...]: which of these positions count.
    share: Any  # [P]: the share of all the model's positions that `where` keeps.


def points_at_once(chunk_size: int, numbers_per_point: int) -> int:
    """Lowers `chunk_size` for a model whose largest array has this many numbers for each point."""
    return min(chunk_size, max(MAX_NUMBERS // numbers_per_point, 1))


def effort_for(num_points: int, numbers_per_point: int) -> Effort:
    """Lowers the compiler's effort for a measurement that is over within a second or two."""
    numbers = num_points * max(numbers_per_point, _NUMBERS_OF_FIT)
    if numbers <= _VERY_FEW_NUMBERS:
        return Effort.NONE
    return Effort.SOME if numbers <= _FEW_NUMBERS else Effort.FULL


def paths_at_once(chunk_size: int, num_nodes: int, num_paths: int) -> int:
    """How many whole paths fit in a chunk, or 1 if a path takes several chunks."""
    return min(max(chunk_size // num_nodes, 1), num_paths)


def positions_at_once(shape: tuple[int, ...], num_nodes: int) -> int:
    """How many positions a path keeps, of outputs `[..., C]` for each point."""
    return min(math.prod(shape[:-1]), max(MAX_NUMBERS // (num_nodes * shape[-1]), 1))


def piece_length(num_paths: int, num_nodes: int, chunk_size: int) -> int:
    """How many nodes of each path go into one call. All calls get equally many."""
    num_pieces = math.ceil(num_nodes / (chunk_size // num_paths))
    return math.ceil(num_nodes / num_pieces)


def split_nodes(alphas: Any, chunk_size: int) -> jax.Array:
    """Cuts the nodes `[P, r]` into `[pieces, P, n]`, with `P·n` within `chunk_size`."""
    num_paths, num_nodes = alphas.shape
    length = piece_length(num_paths, num_nodes, chunk_size)
    padded = jnp.pad(alphas, ((0, 0), (0, -num_nodes % length)))
    return padded.reshape(num_paths, -1, length).swapaxes(0, 1)


@functools.partial(jax.jit, static_argnames="num_nodes")
def join_pieces(pieces: PathOutputs, num_nodes: int) -> PathOutputs:
    """Puts together the outputs for the pieces of `split_nodes`."""
    values = jax.lax.collapse(pieces.values.swapaxes(0, 1), 1, 3)[:, :num_nodes]
    return PathOutputs(values, pieces.kept[0], pieces.share[0])


@functools.partial(jax.jit, static_argnames="count")
def keep_positions(values: jax.Array, where: Any, numbers: jax.Array, count: int) -> PathOutputs:
    """Sorts one call's outputs by path, and keeps at most `count` positions of each.

    They are spread evenly over those that `where` keeps, from an offset that changes with the
    path's number. Every position is as likely as any other, so the mean over paths is unbiased.
    """
    num_paths = len(numbers)
    values = by_path(values, num_paths)
    where = jnp.ones(num_paths, bool) if where is None else where
    kept = kept_positions(where, values.shape[2:-1])
    flat_kept = kept.reshape(num_paths, -1)
    share = flat_kept.mean(axis=1, dtype=float)
    if count == flat_kept.shape[1]:
        return PathOutputs(values, kept, share)

    def choose(kept: jax.Array, number: jax.Array) -> tuple[jax.Array, jax.Array]:
        available = kept.sum()
        stride = jnp.maximum(available / count, 1)
        offset = (number % 4096) * _GOLDEN_RATIO % 1
        ranks = ((jnp.arange(count) + offset) * stride).astype(int)
        positions = jnp.searchsorted(jnp.cumsum(kept), ranks, side="right")
        return jnp.minimum(positions, len(kept) - 1), ranks < available

    positions, kept = jax.vmap(choose)(flat_kept, numbers)
    values = jax.lax.collapse(values, 2, -1)
    return PathOutputs(jnp.take_along_axis(values, positions[:, None, :, None], 2), kept, share)
