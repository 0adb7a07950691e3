"""How the reports of sweeps and of comparisons write scores and their headings."""

import math
from typing import NamedTuple

from ed_jax import plots

_MAX_DECIMALS = 12


class NumberFormat(NamedTuple):
    """Writes numbers that are already in the unit in which they are shown.

    Attributes:
      decimals: the number of digits after the point.
      signed: whether a positive number has a plus sign, as a difference does.
      grouped: whether commas separate the thousands.
    """

    decimals: int
    signed: bool = False
    grouped: bool = False

    def number(self, value: float) -> str:
        """Writes one number. NaN, which stands for an undefined one, gives an empty text."""
        if math.isnan(value):
            return ""
        sign = "+" if self.signed else ""
        comma = "," if self.grouped else ""
        return f"{value:{sign}{comma}.{self.decimals}f}"

    def interval(self, mean: float, low: float, high: float) -> str:
        """Writes `mean [low, high]`."""
        return f"{self.number(mean)} [{self.number(low)}, {self.number(high)}]"

    def spread(self, mean: float, std: float) -> str:
        """Writes `mean ± std`, or the mean alone if the deviation is undefined."""
        if math.isnan(std):
            return self.number(mean)
        return f"{self.number(mean)} ± {self.number(std)}"


def decimals_for(size: float, *, digits: int, at_least: int) -> int:
    """Counts the decimals that show so many significant digits of a number of this size.

    >>> decimals_for(0.00123, digits=2, at_least=2), decimals_for(45.6, digits=2, at_least=2)
    (4, 2)
    """
    magnitude = math.floor(math.log10(abs(size))) if abs(size) > 0 else 0
    return min(max(digits - 1 - magnitude, at_least), _MAX_DECIMALS)


def is_percent(metric: str) -> bool:
    """Says whether a metric is shown in percent, as accuracy is."""
    return metric.endswith(plots.PERCENT)


def unit(metric: str) -> float:
    """Returns the factor from a metric's stored value to the one that is shown."""
    return 100.0 if is_percent(metric) else 1.0


def title(metric: str) -> str:
    """Returns a metric's heading in tables and plots."""
    heading = plots.score_title(metric)
    return f"{heading} (%)" if is_percent(metric) else heading


def count_of(number: int, noun: str) -> str:
    """Writes a count with its noun, as in `1 trial` or `3 trials`."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
