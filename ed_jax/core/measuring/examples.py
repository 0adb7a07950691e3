"""Reads the examples of a measurement on the host, a few at a time."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from ed_jax.core.batches import as_batch, count_examples
from ed_jax.core.checks.arguments import check_rows
from ed_jax.core.errors import InputError
from ed_jax.core.measuring.groups import Group, Rows
from ed_jax.core.numerics import PyTree


class Indexable(Protocol):
    """A source of examples that can be read in any order."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


class Examples:
    """The data of `measure_ed`, from which the ends of paths are read.

    Args:
      source: yields one input for each index.
      where: a mask of the positions that count, with one row for each example, or None.
      context: further arguments of the model, with one row for each example, or None.
      transform: maps an item of `source` to the model's input.
      floats: whether a data frame of whole numbers holds features, and not token ids.
    """

    def __init__(
        self,
        source: Indexable | dict[str, Any],
        where: Any,
        context: PyTree,
        transform: Callable[[Any], PyTree] | None,
        floats: bool,
    ) -> None:
        if isinstance(source, dict) or hasattr(source, "shape"):
            source = to_host(as_batch(source, floats))
        self._source: Any = source
        self._transform = transform
        self._where, self._context = to_host(as_batch((where, context), floats=False))
        check_rows(self._where, self._context, len(self))

    def __len__(self) -> int:
        return count_examples(self._source) if isinstance(self._source, dict) else len(self._source)

    def read(self, indices: np.ndarray) -> Rows:
        """These examples, as a batch."""
        inputs = [self._read_input(index) for index in indices.tolist()]
        return Rows(
            jax.tree.map(lambda *leaves: np.stack(leaves), *inputs),
            *jax.tree.map(lambda x: np.asarray(x[indices]), (self._where, self._context)),
        )

    def group(self, numbers: np.ndarray, alphas: np.ndarray, pairs: np.ndarray) -> Group:
        """The paths between these pairs `[P, 2]` of examples."""
        return Group.between(numbers, alphas, self.read(pairs[:, 0]), self.read(pairs[:, 1]))

    def _read_input(self, index: int) -> PyTree:
        if isinstance(self._source, dict):
            item = jax.tree.map(lambda x: x[index], self._source)
        else:
            item = self._source[index]
        example = jax.tree.map(np.asarray, self._transform(item) if self._transform else item)
        floats = (x for x in jax.tree.leaves(example) if jnp.issubdtype(x.dtype, jnp.floating))
        if not all(np.isfinite(x).all() for x in floats):
            raise InputError(f"Example {index} holds NaN or infinite values; mend or remove it.")
        return example


def to_host(tree: PyTree) -> PyTree:
    """Indexing a sharded array would need its mesh, and a trip to the devices for each row."""
    return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, tree)
