"""Eigenvectors of many small symmetric matrices, by Jacobi rotations across all at once.

At this size, the overhead of LAPACK or of an accelerator's solver outweighs the arithmetic.
Here the matrices lie along the last axis, so each step is one vectorised loop.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax.core.numerics import sum_over

_MAX_SWEEPS = 30  # Convergence is quadratic, and takes fewer than ten.
# The matrices' upper triangles `[n (n + 1) / 2, P]`, and their eigenvectors as rows `[n, n, P]`.
State = tuple[jax.Array, jax.Array]


class _Round(NamedTuple):
    """The indices for one set of disjoint rotations, each of an index `i` with its partner `p`."""

    partner: np.ndarray  # [n]
    sign: np.ndarray  # [n]: of `i − p`.
    corners: np.ndarray  # [3, n]: the entries (low, low), (high, high) and (low, high).
    sources: np.ndarray  # [3, entries]: for the entry (i, j), those of (i, q), (p, j) and (p, q).


def eigh(matrices: jax.Array, sweeps: int | None = None) -> tuple[jax.Array, jax.Array]:
    """Eigenvalues, falling, and eigenvectors as columns, of positive semi-definite `[n, n, P]`.

    It takes that many `sweeps`, or else as many as it needs.

    >>> eigh(jnp.array([[2.0, 1.0], [1.0, 2.0]])[..., None])[0].round().tolist()
    [[3.0], [1.0]]
    """
    size = len(matrices)
    rows, columns = np.triu_indices(size)
    diagonal = np.flatnonzero(rows == columns)
    entries = _take(matrices.reshape(size * size, -1), rows * size + columns)
    negligible = jnp.finfo(entries.dtype).eps / 2 * entries[diagonal].sum(axis=0, keepdims=True)

    def play(state: State, indices: _Round) -> tuple[State, None]:
        return _rotate(state, indices, negligible), None

    def sweep(carry: tuple[int, State]) -> tuple[int, State]:
        return carry[0] + 1, jax.lax.scan(play, carry[1], _tournament(size))[0]

    def unfinished(carry: tuple[int, State]) -> jax.Array:
        large = (jnp.abs(carry[1][0]) > negligible) & (rows != columns)[:, None]
        return jnp.any(large) & (carry[0] < _MAX_SWEEPS)

    # Under `jax.shard_map`, `zeros_like` makes it vary over the devices as the matrices do.
    eye = jnp.zeros_like(matrices) + jnp.eye(size, dtype=entries.dtype)[..., None]
    if sweeps is None:
        _, (entries, vectors) = jax.lax.while_loop(unfinished, sweep, (0, (entries, eye)))
    else:
        rounds = jax.tree.map(lambda x: np.concatenate([x] * sweeps), _tournament(size))
        (entries, vectors), _ = jax.lax.scan(play, (entries, eye), rounds)
    values, vectors = _falling(entries[diagonal], vectors)
    return values, vectors.swapaxes(0, 1)


def eigh_in_fixed_steps(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`eigh` of one matrix, for an accelerator, where each test of convergence would have the
    devices wait for each other and for the host."""
    sweeps = 1 if len(matrix) < 3 else 5 + len(matrix) // 3 + 2 * (matrix.dtype == jnp.float64)
    values, vectors = eigh(matrix[..., None], sweeps)
    return values[..., 0], vectors[..., 0]


def _tournament(size: int) -> _Round:
    """Rounds in which every pair of indices meets once. An index with a bye is its own partner."""
    odd, indices = size - 1 + size % 2, np.arange(size)
    partners = (np.arange(odd)[:, None] - indices) % odd
    if size > odd:  # The last index takes the one that would have had a bye.
        for row in partners:
            bye = np.flatnonzero(row[:odd] == indices[:odd])[0]
            row[bye], row[odd] = odd, bye
    i, j = np.triu_indices(size)
    entry = np.zeros((size, size), np.int32)
    entry[i, j] = entry[j, i] = np.arange(len(i))
    low, high = np.minimum(indices, partners), np.maximum(indices, partners)
    p, q = partners[:, i], partners[:, j]
    return _Round(
        partners.astype(np.int32),
        np.sign(indices - partners).astype(np.int32),
        np.stack([entry[low, low], entry[high, high], entry[low, high]], axis=1),
        np.stack([entry[i, q], entry[p, j], entry[p, q]], axis=1),
    )


def _rotate(state: State, indices: _Round, negligible: jax.Array) -> State:
    """Zeroes the entry of every index with its partner. A negligible one is left exactly alone."""
    entries, vectors = state
    first, second, shared = (_take(entries, corner) for corner in indices.corners)
    gap = (second - first) / 2
    tangent = shared / (gap + jnp.copysign(jnp.sqrt(gap**2 + shared**2), gap))
    tangent = jnp.where(jnp.abs(shared) <= negligible, 0, indices.sign[:, None] * tangent)
    cos = jax.lax.rsqrt(1 + tangent**2)
    sin = tangent * cos

    i, j = np.triu_indices(len(vectors))
    iq, pj, pq = (_take(entries, source) for source in indices.sources)
    own_row = _take(cos, j) * entries + _take(sin, j) * iq
    partner_row = _take(cos, j) * pj + _take(sin, j) * pq
    return (
        _take(cos, i) * own_row + _take(sin, i) * partner_row,
        cos[:, None] * vectors + sin[:, None] * _take(vectors, indices.partner),
    )


def _take(x: jax.Array, rows: np.ndarray) -> jax.Array:
    return x.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _falling(values: jax.Array, vectors: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Sorts by counting, which unlike a sort is vectorised. A NaN spreads."""
    places = jnp.arange(len(values))[:, None]

    def ahead(other: jax.Array, place: jax.Array) -> jax.Array:
        return jnp.where(place[None] < places, other[None] >= values, other[None] > values) * 1

    ranks = sum_over(ahead, values, places)
    return (
        sum_over(lambda rank, x: (rank[None] == places) * x[None], ranks, values),
        sum_over(lambda rank, x: (rank[None] == places)[:, None] * x[None], ranks, vectors),
    )
