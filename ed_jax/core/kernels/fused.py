"""ED and its gradient for many short paths at once: what `path_ed` runs on a CPU.

It is the mathematics of `pca.py`, `fit.py` and `degree.py`, with the backward pass written out.
Small arrays have the paths on their last axis, so that a tiny matrix product is one vectorised
loop and not a call for each path. Arrays as large as the outputs are read few times.
"""

import functools
import math
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax.core.kernels import jacobi
from ed_jax.core.numerics import TINY_SIZE, matmul, safe_divide, sum_over, unit_scale, usable_scale
from ed_jax.core.pca import inverse_gaps

MAX_NODES = 16
Pair = tuple[jax.Array, jax.Array]
Backward = Callable[[jax.Array], jax.Array]


def value_and_gradient(
    designs: Pair,
    outputs: jax.Array,
    degree_of: Callable[[jax.Array, jax.Array], jax.Array],
    pca_dim: int,
    damping: float,
    normalize: bool,
) -> Pair:
    """Each path's ED `[P]`, and its gradient in the outputs.

    Args:
      designs: `T`, as `[P, r, K + 1]`, and the weights `[P, K + 1]`.
      outputs: `[P, r, C]`.
      degree_of: maps one path's coefficients and weights to its ED.
      pca_dim: at least 1.
      damping: `ε`.
      normalize: whether `degree_of` ignores their scale, or is proportional to it.
    """
    (design, weights), (_, num_nodes, width) = designs, outputs.shape
    keep = min(pca_dim, width, num_nodes - 1)
    scale, scores, backward = (_narrow if width < num_nodes else _wide)(outputs, keep)
    inverse = _damped_pseudoinverse(jnp.moveaxis(design, 0, -1), damping)
    of_each = jax.vmap(jax.value_and_grad(degree_of), (-1, 0), (0, -1))
    ed, cotangent = of_each(_product(inverse, scores), weights)
    gradient = backward(_product(_t(inverse), cotangent))
    if normalize:
        return ed, gradient * safe_divide(1.0, scale)[:, None, None]
    return scale * ed, gradient


def _wide(outputs: jax.Array, keep: int) -> tuple[jax.Array, jax.Array, Backward]:
    """PCA from the Gram matrix of the rows, for at least as many outputs as nodes.

    Returns the scale, the scores `[r, keep, P]` at unit scale, and their backward pass.
    """
    scale, products = _scaled_gram(outputs)
    shrink = safe_divide(1.0, scale)[None, None]
    gram = _whiten(_t(_whiten(products)))
    values, vectors = jacobi.eigh(gram)
    directions = _to_nodes(vectors[:, :keep])
    axes = _stored_outer(shrink * _t(directions[1:]), outputs)
    overlaps = _over_pairs(jnp.multiply, axes, 0)
    lengths = jnp.sqrt(overlaps[np.arange(keep), np.arange(keep)])[None]

    def backward(cotangent: jax.Array) -> jax.Array:
        stretches = safe_divide(_total(directions * cotangent), lengths)
        # Exact axes are orthogonal, but a short one can be mostly rounding from a long one.
        # Its stretch would then push along the long one at full size. This term takes that out.
        leaks = _product(vectors[:, :keep], overlaps * stretches)
        turns = _to_nodes(_turns(values, vectors, _from_nodes(cotangent) * lengths + leaks))
        along = _outer(turns + directions * stretches, _rows(axes))
        across = shrink * _t(turns[1:])
        if len(values) <= 2 * keep:
            return along + _outer(_product(directions, across), _shifted_rows(outputs))
        return along + _outer(directions, _rows(_stored_outer(across, outputs)))

    return scale, directions * lengths, backward


def _narrow(outputs: jax.Array, keep: int) -> tuple[jax.Array, jax.Array, Backward]:
    """PCA from the Gram matrix of the columns, for fewer outputs than nodes.

    Returns the scale, the scores `[r, keep, P]` at unit scale, and their backward pass.
    """
    rows, scale = jax.vmap(unit_scale, out_axes=(-1, 0))(outputs[:, 1:] - outputs[:, :1])
    rows = _whiten(rows)
    values, vectors = jacobi.eigh(_product(_t(rows), rows))
    axes = vectors[:, :keep]
    scores = _product(rows, axes)

    def backward(cotangent: jax.Array) -> jax.Array:
        cotangent = _from_nodes(cotangent)
        turns = _turns(values, vectors, _product(_t(rows), cotangent))
        change = _product(cotangent + _product(rows, turns), _t(axes)) + _product(scores, _t(turns))
        return jnp.moveaxis(_to_nodes(change), -1, 0)

    return scale, _to_nodes(scores), backward


def _scaled_gram(outputs: jax.Array) -> Pair:
    """A scale `[P]`, and the Gram matrices `[r − 1, r − 1, P]` of the shifted rows over it.

    They come from the squared distances between rows, which take the fewest reads.
    """

    def rescale_first() -> Pair:
        x = outputs[:, 1:] - outputs[:, :1]
        scale = usable_scale(jnp.abs(x).max(axis=(1, 2)))
        unit = x * safe_divide(1.0, scale)[:, None, None]
        return scale, jnp.moveaxis(matmul(unit, unit.mT), 0, -1)

    if outputs.size <= TINY_SIZE:
        return rescale_first()
    distances = _over_pairs(lambda a, b: jnp.square(a - b), outputs, 1)
    to_first = distances[0, 1:]
    products = (to_first[:, None] + to_first[None, :] - distances[1:, 1:]) / 2
    squares = _add(to_first[i] for i in range(len(to_first)))
    in_range = jnp.all((squares > 1e-24) & (squares < 1e24))  # No square was lost.
    return jax.lax.cond(
        in_range, lambda: (jnp.sqrt(squares), products / squares[None, None]), rescale_first
    )


def _over_pairs(term: Callable[..., jax.Array], x: jax.Array, offset: int) -> jax.Array:
    """The sum of a symmetric `term` for each pair of rows of `[P, n, C]`, as `[n, n, P]`.

    With an `offset` of 1, the diagonal is 0 and is not computed.
    """
    size = x.shape[1]
    rows, columns = np.triu_indices(size, offset)
    entry = np.zeros((size, size), np.int32)
    entry[rows, columns] = entry[columns, rows] = np.arange(len(rows))

    def terms(y: jax.Array) -> jax.Array:
        return term(*(y.at[:, i].get(mode="promise_in_bounds") for i in (rows, columns)))

    sums = _sum_columns(terms, x).T[entry]
    return jnp.where(np.eye(size, dtype=bool)[..., None], 0, sums) if offset else sums


def _turns(values: jax.Array, vectors: jax.Array, cotangent: jax.Array) -> jax.Array:
    """`g`, such that a `cotangent` of the top eigenvectors `v` is `g vᵀ` in their matrix."""
    weights = inverse_gaps(values)[:, : cotangent.shape[1]]
    return _product(vectors, weights * _product(_t(vectors), cotangent))


def _damped_pseudoinverse(design: jax.Array, damping: float) -> jax.Array:
    """As in `fit.py`, by modified Gram-Schmidt on `[T; √ε·I]`. Returns `[K + 1, r, P]`."""
    num_nodes, size, count = design.shape
    rows = num_nodes + size
    eye = jnp.tile(jnp.eye(size, dtype=design.dtype)[..., None], (1, 1, count))
    columns = jnp.concatenate([_t(design), math.sqrt(damping) * eye, eye], axis=1)

    def orthonormalize(k: jax.Array, columns: jax.Array) -> jax.Array:
        column = columns.at[k].get(wrap_negative_indices=False)
        overlaps = _product(columns[:, :rows], column[:rows, None])
        squared = overlaps.at[k].get(wrap_negative_indices=False)
        is_current = (jnp.arange(size) == k)[:, None, None]
        later = (jnp.arange(size) > k)[:, None, None]
        shares = jnp.where(
            is_current,
            1 - safe_divide(1.0, jnp.sqrt(squared))[None],
            later * safe_divide(overlaps, squared[None]),
        )
        return columns - shares * column[None]

    done = jax.lax.fori_loop(0, size, orthonormalize, columns)
    return _product(_t(done[:, rows:]), done[:, :num_nodes])


# Centred columns over r nodes have r − 1 free coordinates, in an orthonormal basis Q. With this
# choice of Q, the centred outputs are Q·M·(Y[1:] − Y[0]), where M = Q[1:] is symmetric.
def _whiten(x: jax.Array) -> jax.Array:
    """`M x`."""
    return x - (1 - (len(x) + 1) ** -0.5) / len(x) * _total(x)


def _to_nodes(x: jax.Array) -> jax.Array:
    """`Q x`."""
    return jnp.concatenate([-((len(x) + 1) ** -0.5) * _total(x), _whiten(x)])


def _from_nodes(x: jax.Array) -> jax.Array:
    """`Qᵀ x`."""
    return _whiten(x[1:]) - len(x) ** -0.5 * x[:1]


def _add(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.add, terms)


def _total(x: jax.Array) -> jax.Array:
    return sum_over(lambda row: row[None], x)


def _t(x: jax.Array) -> jax.Array:
    return x.swapaxes(0, 1)


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    """The matrix product of `[i, k, P]` and `[k, j, P]`."""
    return sum_over(lambda column, row: column[:, None] * row[None], _t(a), b)


def _rows(x: jax.Array) -> list[jax.Array]:
    return [x[:, k : k + 1] for k in range(x.shape[1])]


def _shifted_rows(outputs: jax.Array) -> list[jax.Array]:
    """`Y[1:] − Y[0]`, which is exactly zero on a constant path. Row by row, it is never stored."""
    first, *rest = _rows(outputs)
    return [row - first for row in rest]


def _outer(weights: jax.Array, rows: list[jax.Array]) -> jax.Array:
    """The product of `[i, k, P]` and k rows `[P, 1, C]`, as `[P, i, C]`, in one fusable loop."""
    weights = jnp.moveaxis(weights, -1, 0)
    return _add(weights[..., k, None] * row for k, row in enumerate(rows))


def _stored_outer(weights: jax.Array, outputs: jax.Array) -> jax.Array:
    """`_outer` with the shifted rows. A branch keeps XLA from recomputing it for each reader.

    That is not only quicker. Two copies may round differently, and an axis that is nothing but
    rounding could then have a negative squared length.
    """
    shape = len(outputs), len(weights), outputs.shape[2]
    return jax.lax.cond(
        weights.any(),
        lambda: _outer(weights, _shifted_rows(outputs)),
        lambda: jnp.zeros_like(outputs, shape=shape),
    )


def _sum_columns(f: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """`f(x).sum(-1)`, for an `f` that treats each column alone, without storing `f(x)`.

    One loop adds up at most 32 pieces. The rest is a product, as XLA would hand a reduction and
    all the arithmetic before it to a slower library.
    """
    width = x.shape[-1]
    least = max(math.ceil(width / 256), 4)
    exact = (8 * n for n in range(least, 2 * least) if width % (8 * n) == 0)
    length = next(exact, 8 * least)
    pieces = [x[..., start : start + length] for start in range(0, width, length)]
    sums = []
    for size in {piece.shape[-1] for piece in pieces}:
        total = _add(f(piece) for piece in pieces if piece.shape[-1] == size)
        rows = matmul(total.reshape(-1, size), jnp.ones((size, 2), x.dtype))
        sums.append(rows[:, 0].reshape(total.shape[:-1]))
    return _add(sums)
