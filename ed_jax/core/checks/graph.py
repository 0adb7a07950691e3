"""A traced function as a graph of operations, with its nested calls opened up.

It is the same whether or not parts of a model are under `jit`, `checkpoint` or `lax.map`.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

# These operations pass on the values of their first operand, in another arrangement.
_MOVES = frozenset({
    "broadcast_in_dim", "convert_element_type", "copy", "dynamic_slice", "gather", "name", "pvary",
    "reshape", "reshard", "scan", "sharding_constraint", "slice", "squeeze", "stop_gradient",
    "transpose",
})  # fmt: skip


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One array in the graph.

    Attributes:
      operation: the name of the JAX primitive that computes it, or `input` or `literal`.
      aval: its shape and dtype.
      operands: the arrays that it is computed from.
      depth: the longest chain of operations from the varying inputs, or 0 if it ignores them.
      repeats: how often it is computed, by the scans around it.
      value: of a literal.
    """

    operation: str
    aval: Any
    operands: tuple["Node", ...] = ()
    depth: int = 0
    repeats: int = 1
    value: object = None

    def source(self) -> "Node":
        """The node whose values this one holds, before any reshaping, slicing or casting."""
        node = self
        while node.operation in _MOVES:
            node = node.operands[0]
        return node


def output_nodes(jaxpr: Jaxpr, varying: Sequence[bool]) -> list[Node]:
    """The graph behind each output. `varying` marks the inputs from which depth is counted."""
    inputs = [
        Node("input", variable.aval, depth=int(varies))
        for variable, varies in zip(jaxpr.invars, varying, strict=True)
    ]
    return _follow(jaxpr, inputs, repeats=1)


def ancestors(
    nodes: Iterable[Node], passes: Callable[[Node], bool] = lambda node: True
) -> Iterator[Node]:
    """These nodes and all that they are computed from, except behind one that does not pass."""
    waiting = list(nodes)
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        yield node
        if passes(node):
            unseen = set(node.operands) - seen
            seen |= unseen
            waiting.extend(unseen)


def called_jaxpr(eqn: JaxprEqn) -> Jaxpr | None:
    """The function that an equation merely calls, as `jit`, `checkpoint` and `custom_vjp` do.

    Such an equation is known by its signature, because its name differs between JAX's versions.
    """
    inner = list(jaxprs_in_params(eqn.params))
    if len(inner) != 1 or eqn.primitive.name in ("scan", "shard_map"):
        return None
    outside = [variable.aval.shape for variable in (*eqn.invars, *eqn.outvars)]  # type: ignore[attr-defined]
    inside = [variable.aval.shape for variable in (*inner[0].invars, *inner[0].outvars)]  # type: ignore[attr-defined]
    return inner[0] if outside == inside else None


def _follow(jaxpr: Jaxpr, inputs: Sequence[Node], repeats: int) -> list[Node]:
    nodes = {variable: Node("input", variable.aval) for variable in jaxpr.constvars}
    nodes.update(zip(jaxpr.invars, inputs, strict=True))

    def node_of(variable: Any) -> Node:
        if isinstance(variable, Literal):
            return Node("literal", variable.aval, value=variable.val)
        return nodes[variable]

    for eqn in jaxpr.eqns:
        results = _results(eqn, [node_of(variable) for variable in eqn.invars], repeats)
        nodes.update(zip(eqn.outvars, results, strict=True))
    return [node_of(variable) for variable in jaxpr.outvars]


def _results(eqn: JaxprEqn, operands: list[Node], repeats: int) -> list[Node]:
    """Returns the nodes of one equation's results. A depth of 0 marks a constant, and stays 0."""
    name = eqn.primitive.name

    def computed(aval: Any, sources: Sequence[Node]) -> Node:
        depth = max((source.depth for source in sources), default=0)
        return Node(name, aval, tuple(sources), depth + 1 if depth else 0, repeats)

    if (called := called_jaxpr(eqn)) is not None:
        return _follow(called, operands, repeats)
    if name == "scan":
        (body,) = jaxprs_in_params(eqn.params)
        steps = _follow(body, operands, repeats * eqn.params["length"])
        return [computed(x.aval, [step]) for x, step in zip(eqn.outvars, steps, strict=True)]

    # Any result may depend on every operand, and on all that a branch or a loop computes inside.
    sources = list(operands)
    for inner in jaxprs_in_params(eqn.params):
        inputs = [computed(variable.aval, operands) for variable in inner.invars]
        sources += _follow(inner, inputs, repeats)
    return [computed(variable.aval, sources) for variable in eqn.outvars]
