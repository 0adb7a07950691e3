"""The head, from a model's outputs to ED and its gradient, against two plain versions."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ed_jax
from ed_jax.benchmarks import timing

Shape = tuple[int, int, int, int]  # Paths, r, K and C.
SHAPES = ((64, 4, 3, 10), (512, 4, 3, 1000), (256, 15, 7, 10), (256, 15, 7, 1000))
_DAMPING, _AXES = 1e-6, 3


def example(shape: Shape) -> tuple[jax.Array, jax.Array]:
    """Nodes, and the softmax of random logits at them."""
    paths, nodes, _, width = shape
    keys = jax.random.split(jax.random.key(0), paths + 1)
    alphas = jax.vmap(lambda key: ed_jax.sample_nodes(key, nodes))(keys[1:])
    return alphas, jax.nn.softmax(2 * jax.random.normal(keys[0], (paths, nodes, width)))


def ours(degree: int, alphas: jax.Array, outputs: jax.Array) -> jax.Array:
    """The mean of `path_ed`."""
    return jax.vmap(functools.partial(ed_jax.path_ed, degree=degree))(alphas, outputs).mean()


def plain_jax(degree: int, alphas: jax.Array, outputs: jax.Array) -> jax.Array:
    """A vmapped SVD and LU solve."""
    centred = outputs - outputs.mean(axis=1, keepdims=True)
    left, lengths, _ = jax.vmap(functools.partial(jnp.linalg.svd, full_matrices=False))(centred)
    scores = left[..., :_AXES] * lengths[:, None, :_AXES]
    # Run side by side, the SVD and the LU can deadlock on a CPU.
    degrees = jnp.arange(degree + 1) + 0 * jax.lax.stop_gradient(lengths[0, 0])
    design = jnp.cos(jnp.arccos(2 * alphas - 1)[..., None] * degrees[None, None])
    gram = design.mT @ design + _DAMPING * jnp.eye(degree + 1)[None]
    coefficients = jax.vmap(jnp.linalg.solve)(gram, design.mT @ scores)
    return (degrees[None, :, None] * jnp.abs(coefficients)).sum(axis=1).mean()


def plain_torch(degree: int, alphas: jax.Array, outputs: jax.Array) -> Callable[[], Any]:
    """One batched SVD and one batched solve. The function returns the value and the gradient."""
    torch = importlib.import_module("torch")
    device = "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"
    nodes = torch.tensor(np.array(alphas), device=device)
    values = torch.tensor(np.array(outputs), device=device, requires_grad=True)
    degrees = torch.arange(degree + 1.0, device=device)
    damping = _DAMPING * torch.eye(degree + 1, device=device)

    def run() -> tuple[float, Any]:
        centred = values - values.mean(1, keepdim=True)
        left, lengths, _ = torch.linalg.svd(centred, full_matrices=False)
        scores = left[..., :_AXES] * lengths[:, None, :_AXES]
        design = torch.cos(torch.arccos(2 * nodes - 1)[..., None] * degrees)
        coefficients = torch.linalg.solve(design.mT @ design + damping, design.mT @ scores)
        ed = (degrees[:, None] * coefficients.abs()).sum(1).mean()
        (gradient,) = torch.autograd.grad(ed, values)
        return ed.item(), gradient

    return run


def contenders(shape: Shape) -> dict[str, timing.Contender]:
    """Each version's value and gradient, with PyTorch's if it is installed."""
    degree, arguments = shape[2], example(shape)
    found = {
        name: timing.jitted(jax.value_and_grad(functools.partial(f, degree), 1), *arguments)
        for name, f in (("ed_jax", ours), ("plain JAX", plain_jax))
    }
    if importlib.util.find_spec("torch"):
        found["PyTorch"] = timing.Contender(plain_torch(degree, *arguments))
    return found


def compare(budget: timing.Budget, shapes: Sequence[Shape] = SHAPES) -> Iterator[timing.Row]:
    """A row for each shape and version, with its value of ED."""
    for shape in shapes:
        found = contenders(shape)
        rows = timing.rows(str(shape), found, timing.race(found, budget))
        yield from (row | {"ed": float(found[row["contender"]].run()[0])} for row in rows)


def language_model_buffers() -> dict[str, float]:
    """The MiB that XLA plans for each loss of a linear head on 32 × 128 tokens of 32,000 kinds."""
    weights = jax.ShapeDtypeStruct((64, 32_000), jnp.float32)
    states = jax.ShapeDtypeStruct((32, 128, 64), jnp.float32)
    tokens = jax.ShapeDtypeStruct((32, 128), jnp.int32)

    def cross_entropy(w: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(x @ w, y).mean(where=y >= 0)

    def penalty(w: jax.Array, x: jax.Array, y: jax.Array, anchored: bool = True) -> jax.Array:
        key, targets = jax.random.key(0), y if anchored else None
        return ed_jax.ed_penalty(lambda x: x @ w, x, key, targets=targets, where=y >= 0)

    losses: dict[str, Callable[..., jax.Array]] = {
        "cross-entropy": cross_entropy,
        "ED": penalty,
        "ED without anchors": functools.partial(penalty, anchored=False),
    }
    return {
        name: timing.compile_timed(jax.jit(jax.value_and_grad(f)), weights, states, tokens)[2] or 0
        for name, f in losses.items()
    }
