"""Compiling a user's functions by what they compute, and not by which objects they are.

`jax.jit` keeps a program for each function object. A new lambda is then compiled again, and an old
one is never traced again, though the model that it closes over may have trained since.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal

from ed_jax.core.compiling import Effort, jit_with
from ed_jax.core.numerics import PyTree

# Beside what they compute, these hold rules for transformations, which are new at every trace.
_WITH_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call")


class Program:
    """A function, traced now, for arguments of these shapes.

    Attributes:
      jaxpr: its operations.
      consts: the arrays that it closes over. They are arguments to the compiled program.
      shapes: those of its results.
      effort: how hard the compiler is to work on it.
    """

    def __init__(
        self, f: Callable[..., PyTree], *arguments: PyTree, effort: Effort = Effort.FULL
    ) -> None:
        closed, self.shapes = jax.make_jaxpr(lambda *x: f(*x), return_shape=True)(*arguments)
        self.jaxpr, self.consts = closed.jaxpr, list(closed.consts)
        self.effort = effort
        self._f = f

    def __call__(self, *arguments: PyTree) -> PyTree:
        """Runs it compiled. Programs with the same operations share one compilation."""
        leaves = jax.tree.leaves(arguments)
        if any(isinstance(x, jax.core.Tracer) for x in (*self.consts, *leaves)):
            # The caller may differentiate it, and then its own derivative rules count.
            return jax.jit(lambda *x: self.inline(*x))(*arguments)
        results = jit_with(self.effort, _run, static_argnums=(0,))(self._key, self.consts, leaves)
        return jax.tree.unflatten(jax.tree.structure(self.shapes), results)

    def inline(self, *arguments: PyTree) -> PyTree:
        """Runs its operations within the current trace, or traces it anew for other types."""
        types = [jax.typeof(x) for x in jax.tree.leaves(arguments)]
        if types != [variable.aval for variable in self.jaxpr.invars]:
            return self._f(*arguments)
        results = jax.core.eval_jaxpr(self.jaxpr, self.consts, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(self.shapes), results)

    def lower(self, *arguments: PyTree) -> jax.stages.Lowered:
        """Lowers it for the compiler, as `jax.jit(f).lower` does."""
        run = jit_with(self.effort, _run, static_argnums=(0,))
        return run.lower(self._key, self.consts, jax.tree.leaves(arguments))

    @functools.cached_property
    def _key(self) -> "_Operations":
        return _Operations(_fingerprint(self.jaxpr), self.jaxpr)


@dataclasses.dataclass
class _Operations:
    fingerprint: Hashable
    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)

    def __hash__(self) -> int:
        return len(self.jaxpr.eqns)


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
        settings = list(eqn.params.items())
        if eqn.primitive.name in _WITH_RULES:
            settings = [(name, value) for name, value in settings if hasattr(value, "eqns")]
        return eqn.primitive, names(eqn.invars), names(eqn.outvars), _fingerprint(settings)

    inputs = names((*jaxpr.constvars, *jaxpr.invars))
    steps = tuple(map(step, jaxpr.eqns))
    return inputs, steps, names(jaxpr.outvars), _fingerprint(list(getattr(x, "consts", ())))
