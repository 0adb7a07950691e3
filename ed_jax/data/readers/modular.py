"""Division modulo a prime, the task on which grokking was found (Power et al. 2022)."""

import math

import numpy as np

from ed_jax.core.errors import InputError
from ed_jax.data.sources import ArraySource, Catalog

_MAX_PRIME = 5000


def open_division(prime: int) -> Catalog:
    """Every pair of tokens `(a, b)` with `b ≠ 0`, labelled `a / b mod prime`."""
    if not 2 < prime < _MAX_PRIME or any(prime % n == 0 for n in range(2, math.isqrt(prime) + 1)):
        raise InputError(
            f"For modular_division, data.num_classes must be a prime from 3 to {_MAX_PRIME}, "
            f"not {prime}."
        )
    quotients, divisors = np.divmod(np.arange(prime * (prime - 1), dtype=np.int32), prime - 1)
    divisors += 1
    pairs = np.stack([quotients * divisors % prime, divisors], axis=1)
    source = ArraySource(pairs, quotients, f"division mod {prime}")
    return Catalog(source.origin, ("train",), lambda name: source, tuple(map(str, range(prime))))
