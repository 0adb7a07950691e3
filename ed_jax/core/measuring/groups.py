"""The paths of a measurement, which are numbered, and are evaluated a group at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax.core.compiling import Effort
from ed_jax.core.config import EDConfig
from ed_jax.core.errors import InputError
from ed_jax.core.measuring.programs import Program
from ed_jax.core.nodes import sample_nodes
from ed_jax.core.numerics import Array, PyTree
from ed_jax.core.pairs import check_pairable
from ed_jax.core.paths import Paths

_THREEFRY = "threefry2x32"  # JAX's default generator of random numbers.


class Rows(NamedTuple):
    """Some examples: their inputs, and their rows of `where` and `context`."""

    inputs: PyTree
    where: PyTree = None
    context: PyTree = None


class Group(NamedTuple):
    """Paths that are evaluated together. Every array has one row for each."""

    numbers: Array  # The paths' serial numbers.
    paths: Paths
    where: Any  # The positions that are kept at both ends.
    context: PyTree  # That of each `x1`.

    @classmethod
    def between(cls, numbers: Array, alphas: Any, first: Rows, second: Rows) -> "Group":
        """Joins each of the first examples to one of the second."""
        where = None if first.where is None else first.where & second.where
        return cls(numbers, Paths(alphas, first.inputs, second.inputs), where, first.context)

    def at_nodes(self, alphas: Any) -> "Group":
        """Returns these paths with other nodes `[P, n]`."""
        return self._replace(paths=self.paths._replace(alphas=alphas))


def count_paths(config: EDConfig, pairs: Array | None, num_examples: int) -> int:
    """How many paths to measure: one for each of the user's `pairs`, or else `num_paths`."""
    if pairs is not None:
        return len(pairs)
    if config.num_paths is None:
        raise InputError(
            "num_paths=None means half the batch, and a measurement has no batch. "
            "Use EDConfig.for_measuring(), or set num_paths."
        )
    check_pairable(num_examples, config.num_paths)
    return config.num_paths


def path_drawer(
    key: jax.Array, config: EDConfig, num_examples: int, count: int, with_nodes: bool = True
) -> Callable[[int], tuple[Any, jax.Array]]:
    """Returns a function that draws `count` paths, from a given serial number on.

    It returns their nodes `[count, r]`, or None, and their pairs `[count, 2]`. Random numbers are
    slow to compile and quick to draw, so all measurements share this program of its own.
    """
    implementation = jax.random.key_impl(key)
    key_bits: Array = jax.random.key_data(key)
    if not isinstance(key_bits, jax.core.Tracer):
        key_bits = np.asarray(key_bits)  # These are free of any mesh.

    def draw(key_bits: Any, start: Any, num_examples: Any) -> tuple[Any, jax.Array]:
        key = jax.random.wrap_key_data(key_bits, impl=implementation)
        numbers = start + jnp.arange(count)
        nodes = draw_nodes(key, numbers, config) if with_nodes else None
        return nodes, draw_pairs(key, numbers, num_examples)

    program = Program(draw, key_bits, 0, num_examples, effort=Effort.NONE)
    return lambda start: program(key_bits, start, num_examples)


def draw_nodes(key: jax.Array, numbers: Array, config: EDConfig) -> jax.Array:
    """Draws the nodes `[P, r]` of the paths with these serial numbers."""

    def draw(number: jax.Array) -> jax.Array:
        node_key, _, _ = _path_keys(key, number)
        return sample_nodes(node_key, config.num_nodes, nodes=config.nodes)

    return jax.vmap(draw)(jnp.asarray(numbers))


def draw_pairs(key: jax.Array, numbers: Array, num_examples: Any) -> jax.Array:
    """Draws the rows `[P, 2]` of the two ends of the paths with these serial numbers."""

    def draw(number: jax.Array) -> jax.Array:
        def integer_from(least: jax.Array, key: jax.Array) -> jax.Array:
            return jax.random.randint(key, (), least, num_examples, jnp.int32)

        # The second end lies at least one row further on, so that it is another example.
        first, offset = jax.vmap(integer_from)(jnp.arange(2), _path_keys(key, number)[1:])
        return jnp.stack([first, (first + offset) % num_examples])

    return jax.vmap(draw)(jnp.asarray(numbers))


def _path_keys(key: jax.Array, number: jax.Array) -> jax.Array:
    """A path depends on the key and its number alone, and not on how paths are grouped."""
    if jax.random.key_impl(key) != _THREEFRY:
        # Under `jax.vmap`, the numbers of an `rbg` key would depend on the rest of the batch.
        key = jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl=_THREEFRY)
    return jax.random.split(jax.random.fold_in(key, number), 3)


def numbered_rows(by_path: Any, numbers: Array) -> Any:
    """Returns the rows of these paths. They start again to fill up the last group."""
    return by_path[numbers % len(by_path)]
