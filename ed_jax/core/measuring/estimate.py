"""The result of a measurement, and the ways to take it apart."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax.core.errors import InputError, check_integer, nan_if, refuse_if

_MAX_CLASSES = 4096
# With more of its ED than this in the top quarter of degrees, an estimate still grows with K.
CONVERGED_TAIL = 0.02


class EDDifference(NamedTuple):
    """One estimate minus another, path by path. `float(difference)` is its mean."""

    mean: jax.Array
    stderr: jax.Array  # Paired, and so free of what both models owe to the choice of paths.
    per_path: jax.Array

    def __float__(self) -> float:
        return float(self.mean)

    def __repr__(self) -> str:
        if not _is_number(self.mean):
            return f"EDDifference({self._asdict()})"
        return f"ED difference {self.mean:+.4g} ± {self.stderr:.2g} ({len(self.per_path):,} paths)"


class EDByClass(NamedTuple):
    """The mean ED of the paths between each two classes, and its standard error, as matrices."""

    classes: np.ndarray  # [C]: the distinct labels, sorted.
    mean: np.ndarray  # NaN where no path joins the two.
    stderr: np.ndarray  # Infinite where only one does.
    num_paths: np.ndarray


class EDEstimate(NamedTuple):
    """A measurement of ED on `P` paths. It is a pytree, in which `config` is static.

    `float(estimate)` is its mean, and `a - b` is the `EDDifference` of two on the same pairs.

    Attributes:
      mean: over paths, in which every kept position counts alike.
      stderr: of the mean, over paths. It is infinite for a single path.
      per_path: `[P]`, each path's mean over its kept positions, or NaN if it has none.
      spectrum: `[K + 1]`, the mean `|c_k|` over paths and outputs.
      residual: the share of variance, after PCA, that the fit misses. It can be tiny while ED
        still grows with `K`: read `tail` for that.
      config: the `EDConfig`, whose `num_paths` is `P`.
      pairs: `[P, 2]`, the rows of each path's `x1` and `x2`. Pass it as `pairs=` to reuse them.
      spectra: `[P, K + 1]`, each path's own spectrum.
      tail: the share of ED in the top quarter of degrees. Above 2%, ED has not converged in `K`.
      kept: `[P]`, the share of each path's positions that `where` keeps.
      sizes: `[P]`, for `EDConfig.for_ranking`: each path's margin over the mean margin.
      passes: `[P]`, at how many of each path's nodes the model ran. See `EDConfig.kernel`.
    """

    mean: jax.Array
    stderr: jax.Array
    per_path: jax.Array
    spectrum: jax.Array
    residual: jax.Array
    config: Any
    pairs: Any = None
    spectra: Any = None
    tail: Any = None
    kept: Any = None
    sizes: Any = None
    passes: Any = None

    def __float__(self) -> float:
        return float(self.mean)

    def __sub__(self, other: "EDEstimate") -> EDDifference:
        if not isinstance(other, EDEstimate):
            return NotImplemented
        unpaired = refuse_if(
            self.pairs.shape != other.pairs.shape or (self.pairs != other.pairs).any(),
            "The two estimates are of different paths, so their difference is not paired. "
            "Measure both with one key on the same data, or the second with pairs=first.pairs.",
        )
        first, second = (_errors(x.per_path, x.kept, x.mean, x.sizes) for x in (self, other))
        stderr = _stderr(first - second, (self.kept > 0) | (other.kept > 0))
        difference = EDDifference(self.mean - other.mean, stderr, self.per_path - other.per_path)
        return nan_if(difference, unpaired)

    def most_complex(self, count: int = 5) -> np.ndarray:
        """The numbers of the paths with the highest ED, falling: rows of `pairs` and `spectra`."""
        check_integer("count", count, 1)
        eds = np.asarray(self.per_path)
        return np.argsort(-eds, kind="stable")[: min(count, np.isfinite(eds).sum())]

    def by_class(self, labels: Any) -> EDByClass:
        """ED by the classes of a path's two ends. `labels` has one for each row of the data."""
        labels, pairs, kept = (np.asarray(x) for x in (labels, self.pairs, self.kept))
        if labels.ndim != 1 or len(labels) <= pairs.max():
            raise InputError(
                f"labels need one class for each row of the measured data, which has at least "
                f"{pairs.max() + 1}, not the shape {list(labels.shape)}."
            )
        classes, numbers = np.unique(labels, return_inverse=True)
        size = len(classes)
        check_integer("The number of classes", size, 1, _MAX_CLASSES)
        low, high = np.sort(numbers[pairs], axis=1).T
        cells = low * size + high  # Each path's place in the flattened upper triangle.

        def table(values: np.ndarray) -> np.ndarray:
            upper = np.bincount(cells, values, size * size).reshape(size, size)
            return upper + np.triu(upper, 1).T

        eds, count = np.nan_to_num(np.asarray(self.per_path, float)), table(kept > 0).astype(int)
        with np.errstate(divide="ignore", invalid="ignore"):
            mean = table(kept * eds) / table(kept)
            squares = table(np.nan_to_num(kept * (eds - mean.ravel()[cells])) ** 2)
            stderr = np.sqrt(squares * count / (count - 1)) / table(kept)
        return EDByClass(classes, mean, np.where(count == 1, np.inf, stderr), count)

    def __repr__(self) -> str:
        if not _is_number(self.mean):
            return f"EDEstimate({self._asdict()})"
        if self.config.scale_free:  # It compares models at one degree.
            return f"Ranking ED {self.mean:.4g} ± {self.stderr:.2g} ({len(self.per_path):,} paths)"
        state = "not converged: " if self.tail > CONVERGED_TAIL else ""
        return (
            f"ED {self.mean:.4g} ± {self.stderr:.2g} ({len(self.per_path):,} paths, "
            f"degree {self.config.degree}, {state}tail {self.tail:.1%})"
        )


def mean_and_stderr(
    values: jax.Array, weights: jax.Array, sizes: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """A weighted mean over paths, and its standard error."""
    mean = jnp.sum(weights * values) / weights.sum()
    return mean, _stderr(_errors(values, weights, mean, sizes), weights > 0)


def _errors(values: jax.Array, weights: jax.Array, mean: jax.Array, sizes: Any) -> jax.Array:
    """What each path adds to the error of a weighted mean, or of its ratio to that of `sizes`."""
    expected = mean if sizes is None else mean * sizes
    return jnp.where(weights > 0, weights * (values - expected), 0) / weights.sum()


def _stderr(errors: jax.Array, counted: jax.Array) -> jax.Array:
    count = counted.sum()
    variance = jnp.sum(errors**2) * count / jnp.maximum(count - 1, 1)
    return jnp.where(count > 1, jnp.sqrt(variance), jnp.inf)


def _is_number(x: Any) -> bool:
    return not isinstance(x, jax.core.Tracer) and getattr(x, "shape", None) == ()
