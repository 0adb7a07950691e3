"""Compiling a user's functions by what they compute, and not by which objects they are.

`jax.jit` keeps a program for each function object. A new lambda is then compiled again, and an old
one is never traced again, though the model that it closes over may have trained since.
"""

import dataclasses
import functools
import hashlib
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from ed_jax.core.errors import InputError
from ed_jax.core.numerics import PyTree

# Beside what they compute, these hold rules for transformations, which are new at every trace.
_WITH_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call")


class Program:
    """A function, traced now, for arguments of these shapes.

    Attributes:
      jaxpr: its operations.
      consts: the arrays that it closes over. They are arguments to the compiled program.
      shapes: those of its results.
    """

    def __init__(self, f: Callable[..., PyTree], *arguments: PyTree) -> None:
        closed, self.shapes = jax.make_jaxpr(lambda *x: f(*x), return_shape=True)(*arguments)
        self.jaxpr, self.consts = closed.jaxpr, list(closed.consts)

    def __call__(self, *arguments: PyTree) -> PyTree:
        """Runs it compiled. Programs with the same operations share one compilation."""
        leaves = jax.tree.leaves(arguments)
        if any(isinstance(x, jax.core.Tracer) for x in (*self.consts, *leaves)):
            return jax.jit(lambda *x: self.inline(*x))(*arguments)  # Its own rules count here.
        return jax.tree.unflatten(
            jax.tree.structure(self.shapes), _run(self._key, self.consts, leaves)
        )

    def inline(self, *arguments: PyTree) -> PyTree:
        """Runs its operations within the current trace."""
        results = jax.core.eval_jaxpr(self.jaxpr, self.consts, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(self.shapes), results)

    def lower(self, *arguments: PyTree) -> jax.stages.Lowered:
        """As for a jitted function."""
        return _run.lower(self._key, self.consts, jax.tree.leaves(arguments))

    @functools.cached_property
    def _key(self) -> "_Operations":
        return _Operations(_fingerprint(self.jaxpr), self.jaxpr)


@dataclasses.dataclass
class _Operations:
    fingerprint: Hashable
    jaxpr: Any = dataclasses.field(compare=False, repr=False)

    def __hash__(self) -> int:
        return len(self.jaxpr.eqns)


@functools.partial(jax.jit, static_argnums=0)
def _run(operations: _Operations, consts: list[Any], leaves: list[Any]) -> list[Any]:
    return jax.core.eval_jaxpr(operations.jaxpr, consts, *leaves)


def _fingerprint(x: Any) -> Any:
    """Equal only for equal computations. What it does not know is compared as the object it is."""
    if isinstance(x, tuple | list):
        return tuple(map(_fingerprint, x))
    if isinstance(x, jax.Array):  # It cannot change, and `_Operations` keeps it alive.
        return id(x)
    if not hasattr(x, "eqns"):
        if hasattr(x, "__array__") or isinstance(x, float):
            x = np.asarray(x)
            return x.dtype, x.shape, hashlib.sha256(x.tobytes()).digest()
        return type(x), x
    jaxpr, numbers = getattr(x, "jaxpr", x), dict[Any, int]()

    def names(variables: Any) -> tuple[Any, ...]:
        return tuple(
            (v.aval, _fingerprint(np.asarray(v.val)))
            if isinstance(v, Literal)
            else (v.aval, numbers.setdefault(v, len(numbers)))
            for v in variables
        )

    def step(eqn: Any) -> tuple[Any, ...]:
        ruled = eqn.primitive.name in _WITH_RULES
        settings = [item for item in eqn.params.items() if not ruled or hasattr(item[1], "eqns")]
        return eqn.primitive, names(eqn.invars), names(eqn.outvars), _fingerprint(settings)

    inputs = names((*jaxpr.constvars, *jaxpr.invars))
    steps = tuple(map(step, jaxpr.eqns))
    return inputs, steps, names(jaxpr.outvars), _fingerprint(list(getattr(x, "consts", ())))


def operations(jaxpr: Any) -> Iterator[Any]:
    """Every equation of a jaxpr, at any depth."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from operations(inner)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Static:
    value: Any


def wrap_static(params: Any) -> Any:
    """`params` with only numbers as leaves: those of an Equinox module's that are arrays."""
    module = getattr(sys.modules.get("equinox"), "Module", ())

    def in_module(leaf: Any) -> Any:
        is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
        return leaf if is_array else _Static(leaf)

    def wrap(path: Any, node: Any) -> Any:
        if isinstance(node, module):
            return jax.tree.map(in_module, node)
        try:
            jax.typeof(node)
        except TypeError:
            raise InputError(
                f"params{jax.tree_util.keystr(path)} is a {type(node).__name__}, which JAX cannot "
                "trace. Pass arrays, or an NNX or Equinox module; for a model of another library, "
                "use measure_ed(..., on_host=True)."
            ) from None
        return node

    return jax.tree.map_with_path(wrap, params, is_leaf=lambda node: isinstance(node, module))


def unwrap_static(params: Any) -> Any:
    """Undoes `wrap_static`."""
    return jax.tree.map(
        lambda node: node.value if isinstance(node, _Static) else node,
        params,
        is_leaf=lambda node: isinstance(node, _Static),
    )
