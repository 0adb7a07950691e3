"""Temperature scaling (Guo et al. 2017), and the calibration error that it lowers.

A model that is trained with ED is underconfident. Dividing its logits by one number, which is
fitted on held-out examples, mends that and changes no predicted class.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ed_jax.core.errors import InputError, nan_if, refuse_if
from ed_jax.core.numerics import upcast

__all__ = ["calibration_error", "fit_temperature"]

SCALED_SCORES = ("scaled_loss", "scaled_calibration_error")  # A run's scores after the scaling.
_LOG_RANGE = 7.0  # The temperature is sought between e⁻⁷ and e⁷.
_BISECTIONS = 24


def fit_temperature(logits: ArrayLike, labels: ArrayLike) -> jax.Array:
    """Returns the temperature `T` for which `softmax(logits / T)` best predicts the labels.

    It minimises the summed log loss, plus `(log T)² / 2`. That weak prior keeps `T` sane when the
    examples are few or all classified rightly, where the loss alone would drive it to 0. It is
    pure, and works under `jax.jit`.

    Args:
      logits: `[n, C]`, the model's outputs on examples that it was not trained on.
      labels: `[n]`, their classes as integers.

    Examples:
      >>> logits = jnp.tile(jnp.array([4.0, 0.0]), (1000, 1))  # 98% sure, and right 3 times in 4.
      >>> temperature = fit_temperature(logits, jnp.arange(1000) % 4 == 0)
      >>> round(float(jax.nn.softmax(logits / temperature)[0, 0]), 2)
      0.75
    """
    scores, classes = upcast(logits), jnp.asarray(labels)
    are_classes = not jnp.issubdtype(classes.dtype, jnp.floating)
    if scores.ndim != 2 or classes.shape != scores.shape[:1] or not are_classes:
        raise InputError(
            f"fit_temperature takes logits [n, C] and integer labels [n], not {list(scores.shape)} "
            f"and {classes.dtype}{list(classes.shape)}. For one-hot rows, pass labels.argmax(-1)."
        )
    temperature, labels_outside = _fit(scores, classes.astype(jnp.int32))
    message = f"Labels must be from 0 to {scores.shape[1] - 1}, as the logits have those classes."
    return nan_if(temperature, refuse_if(labels_outside, message))


@jax.jit
def _fit(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the temperature, and whether any label is out of range."""
    above_label = logits - jnp.take_along_axis(logits, labels[:, None], axis=1)

    def slope(log_temperature: jax.Array) -> jax.Array:
        """The objective's derivative. A masked class, whose logit is −∞, adds nothing to it."""
        scaled = above_label / jnp.exp(log_temperature)
        probabilities = jax.nn.softmax(scaled)
        return log_temperature - jnp.sum(probabilities * scaled, where=probabilities > 0)

    def halve(_: int, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = (low + high) / 2
        is_too_high = slope(middle) > 0
        return jnp.where(is_too_high, low, middle), jnp.where(is_too_high, middle, high)

    limit = jnp.asarray(_LOG_RANGE, logits.dtype)
    low, high = jax.lax.fori_loop(0, _BISECTIONS, halve, (-limit, limit))
    temperature = jnp.where(jnp.isnan(logits).any(), jnp.nan, jnp.exp((low + high) / 2))
    return temperature, jnp.any((labels < 0) | (labels >= logits.shape[1]))


def calibration_error(confidence: np.ndarray, right: np.ndarray, bins: int = 15) -> float:
    """Returns the mean gap between confidence and accuracy, over bins of equal width.

    Args:
      confidence: `[n]`, the probability of each example's predicted class.
      right: `[n]`, whether that class is the true one.
      bins: the number of bins of confidence into which the examples are grouped.
    """
    return float(np.abs(gaps_by_bin(confidence, right, bins)).sum() / len(right))


def gaps_by_bin(confidence: np.ndarray, right: np.ndarray, bins: int = 15) -> np.ndarray:
    """Sums `confidence − right` within each bin of confidence. Sums of several data sets add up."""
    bin_of_example = np.minimum(np.nan_to_num(confidence) * bins, bins - 1).astype(int)
    return np.bincount(bin_of_example, weights=confidence - right, minlength=bins)
