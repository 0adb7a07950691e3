"""Tells probabilities from logits, so that ED does not activate a model's outputs twice."""

import enum
from typing import Any

import jax
import jax.numpy as jnp

from ed_jax.core.checks.graph import Node, ancestors
from ed_jax.core.errors import Flaw, InputError, refuse_if
from ed_jax.core.numerics import upcast
from ed_jax.core.outputs import by_path, kept_positions
from ed_jax.core.sharding import with_auto_sharding

# How far from 1 a row of probabilities may sum, after rounding to bfloat16.
SUM_TOLERANCE = 0.01
_PRODUCTS = ("dot_general", "conv_general_dilated")
# Scaling, averaging and masking logits leaves them logits.
_BLENDS = ("add", "sub", "neg", "mul", "div", "reduce_sum", "select_n", "concatenate")


class Ending(enum.Enum):
    """How a model computes an output last."""

    ACTIVATION = enum.auto()  # By a softmax or a sigmoid.
    DENSE_LAYER = enum.auto()  # By a product with weights, plus a bias.
    LINEAR = enum.auto()  # By scaling, averaging or masking such products.
    UNKNOWN = enum.auto()


def ending_of(output: Node) -> Ending:
    """Reads the last operations behind one of a model's outputs."""
    last = output.source()
    before = [operand.source().operation for operand in last.operands]
    if last.operation == "logistic":
        return Ending.ACTIVATION
    if last.operation == "div" and before == ["exp", "reduce_sum"]:
        return Ending.ACTIVATION
    has_bias = any(operand.depth == 0 for operand in last.operands)
    if last.operation == "add" and has_bias and set(before) & set(_PRODUCTS):
        return Ending.DENSE_LAYER

    def only_blends(node: Node) -> bool:
        return node.operation in _BLENDS or node.source() is not node

    origins = [
        node.operation
        for node in ancestors([last], only_blends)
        if node.depth and not only_blends(node) and node.aval.dtype != bool
    ]
    return Ending.LINEAR if set(origins) <= {"input", *_PRODUCTS} else Ending.UNKNOWN


def check_ending(ending: Ending, output: str) -> None:
    """Refuses a model that ends in an activation, if ED is to apply one."""
    if output != "raw" and ending is Ending.ACTIVATION:
        raise InputError(activated_twice(output))


def activated_twice(output: str) -> str:
    """The message for a model that returns probabilities, where logits were expected."""
    return (
        f'The outputs are already probabilities, and output="{output}" would take their {output} '
        'again, which flattens them. Return logits, or use EDConfig(output="raw").'
    )


def are_probabilities(values: jax.Array, tolerance: float | jax.Array = SUM_TOLERANCE) -> jax.Array:
    """Whether each row along the last axis is a distribution."""
    return (values >= 0).all(axis=-1) & (jnp.abs(upcast(values).sum(axis=-1) - 1) < tolerance)


def refuse_probabilities(values: jax.Array, where: Any, num_paths: int) -> Flaw:
    """Refuses outputs, for the points of these paths, whose rows already sum to 1."""
    values = jax.lax.stop_gradient(values)
    return refuse_if(
        with_auto_sharding(_look_like_probabilities, values, where, num_paths=num_paths),
        activated_twice("softmax"),
    )


def _look_like_probabilities(values: jax.Array, where: Any, num_paths: int) -> jax.Array:
    """Reads only the first kept position of each path, which is slight for a language model."""
    outputs = by_path(values, num_paths)
    where = jnp.ones(num_paths, bool) if where is None else where
    kept = kept_positions(where, outputs.shape[2:-1]).reshape(num_paths, -1)
    outputs = outputs.reshape(*outputs.shape[:2], kept.shape[1], outputs.shape[-1])
    first_kept = kept.argmax(axis=1)[:, None, None, None]
    rows = jnp.take_along_axis(outputs, first_kept, axis=2)[:, :, 0]  # [P, n, C]
    counted = kept.any(axis=1)
    # A few rows of logits can come near a distribution by chance.
    tolerance = jnp.where(counted.sum() * rows.shape[1] < 8, 1e-5, SUM_TOLERANCE)
    return counted.any() & are_probabilities(rows, tolerance).all(where=counted[:, None])
