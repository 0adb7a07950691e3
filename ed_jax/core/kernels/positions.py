"""Maps a function of one path over all paths and positions, a block of positions at a time.

A language model's outputs are the largest array of its step, so nothing else of that size is kept.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ed_jax.core.kernels.batched import any_nonzero, with_zeros_filled_in

# A block holds about this many outputs, or this share of them all if that is more.
_BLOCK_SIZE, _BLOCK_SHARE = 2**20, 1 / 32


def over_positions(f: Callable[..., Any], designs: Any, outputs: jax.Array, *rest: Any) -> Any:
    """Maps `f(designs, outputs [n, C], *rest)` over paths and positions, to `[P, ...]`.

    `outputs` is `[P, n, ..., C]`. The arrays in `designs` start with `[P]`, and those in `rest`
    with `[P, ...]`.
    """
    if outputs.ndim == 3:
        return jax.vmap(f)(designs, outputs, *rest)
    return _scan_blocks(lambda a, y, *rest: (f(a, y, *rest), None), designs, outputs, rest)[0]


def scalar_over_positions(
    f: Callable[..., jax.Array], designs: Any, outputs: jax.Array, *rest: Any
) -> jax.Array:
    """Returns what `over_positions` does for a scalar `f`, and needs less memory for its gradient.

    Autodiff would keep every block's intermediate arrays for the backward pass. Here each block's
    gradient is computed together with its values, and is written over that block of the outputs.
    That serves a derivative in `outputs`. One in any other argument is left to autodiff.
    """
    plain = functools.partial(over_positions, f)
    if outputs.ndim == 3:
        return plain(designs, outputs, *rest)

    def jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
        designs, outputs, *rest = primals
        design_tangents, output_tangents, *other_tangents = tangents
        if any_nonzero((design_tangents, other_tangents)):
            return jax.jvp(plain, primals, with_zeros_filled_in(primals, tangents))
        values, gradient = _scan_blocks(jax.value_and_grad(f, 1), designs, outputs, tuple(rest))
        return values, jnp.sum(gradient.astype(values.dtype) * output_tangents, axis=(1, -1))

    tuned = jax.custom_jvp(lambda *arguments: plain(*arguments))
    tuned.defjvp(jvp, symbolic_zeros=True)
    return tuned(designs, outputs, *rest)


def _scan_blocks(
    f: Callable[..., Any], designs: Any, outputs: jax.Array, rest: tuple[Any, ...]
) -> tuple[Any, jax.Array]:
    """Maps `f` over paths and positions, a block at a time. Returns its results and the outputs.

    `f` returns a pair: its result, and an array that replaces the outputs it was given, or None.
    """
    shape, positions = outputs.shape, outputs.shape[2:-1]
    count = math.prod(positions)
    most = min(max(int(count * max(_BLOCK_SIZE / outputs.size, _BLOCK_SHARE)), 1), count)
    length = next(n for n in range(most, 0, -1) if count % n == 0)
    rest = jax.tree.map(lambda x: jax.lax.collapse(x, 1, 1 + len(positions)), rest)
    mapped = jax.vmap(jax.vmap(f, (None, 1, *(0,) * len(rest)), (0, 1)))

    def block(outputs: jax.Array, start: jax.Array) -> tuple[jax.Array, Any]:
        take = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=length)
        others = jax.tree.map(lambda x: take(x, axis=1), rest)
        result, new = mapped(designs, take(outputs, axis=2), *others)
        if new is not None:
            outputs = jax.lax.dynamic_update_slice_in_dim(outputs, new, start, axis=2)
        return outputs, result

    outputs, results = jax.lax.scan(
        block, jax.lax.collapse(outputs, 2, -1), jnp.arange(0, count, length)
    )
    results = jax.tree.map(
        lambda x: x.swapaxes(0, 1).reshape(shape[0], *positions, *x.shape[3:]), results
    )
    return results, outputs.reshape(shape)
