"""Times the method's head, from a model's outputs to ED and its gradient, against plain code."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ed_jax import ed_penalty, path_ed, sample_nodes

from . import timing


class HeadShape(NamedTuple):
    num_paths: int
    num_nodes: int
    degree: int
    num_classes: int


SHAPES = (
    HeadShape(64, 4, 3, 10),
    HeadShape(512, 4, 3, 1000),
    HeadShape(256, 15, 7, 10),
    HeadShape(256, 15, 7, 1000),
)
# The plain versions use the defaults of `path_ed`.
_DAMPING = 1e-6
_PCA_DIM = 3


def random_paths(shape: HeadShape) -> tuple[jax.Array, jax.Array]:
    """Returns nodes `[P, r]`, and the softmax `[P, r, C]` of random logits at them."""
    keys = jax.random.split(jax.random.key(0), shape.num_paths + 1)
    alphas = jax.vmap(lambda key: sample_nodes(key, shape.num_nodes))(keys[1:])
    logits = 2 * jax.random.normal(keys[0], (shape.num_paths, shape.num_nodes, shape.num_classes))
    return alphas, jax.nn.softmax(logits)


def library_ed(degree: int, alphas: jax.Array, outputs: jax.Array) -> jax.Array:
    """Computes the paths' mean ED with `path_ed`."""
    return jax.vmap(functools.partial(path_ed, degree=degree))(alphas, outputs).mean()


def plain_jax(degree: int, alphas: jax.Array, outputs: jax.Array) -> jax.Array:
    """Computes the paths' mean ED with a vmapped SVD and LU solve."""
    centred = outputs - outputs.mean(axis=1, keepdims=True)
    left, singular_values, _ = jax.vmap(functools.partial(jnp.linalg.svd, full_matrices=False))(
        centred
    )
    scores = left[..., :_PCA_DIM] * singular_values[:, None, :_PCA_DIM]
    # Run side by side, the SVD and the LU can deadlock on a CPU. The term of 0 orders them.
    degrees = jnp.arange(degree + 1) + 0 * jax.lax.stop_gradient(singular_values[0, 0])
    design = jnp.cos(jnp.arccos(2 * alphas - 1)[..., None] * degrees[None, None])
    gram = design.mT @ design + _DAMPING * jnp.eye(degree + 1)[None]
    coefficients = jax.vmap(jnp.linalg.solve)(gram, design.mT @ scores)
    return (degrees[None, :, None] * jnp.abs(coefficients)).sum(axis=1).mean()


def torch_device() -> str:
    """Names the device on which PyTorch runs: the GPU only if JAX is timed there too."""
    torch = importlib.import_module("torch")
    return "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"


def torch_ed(degree: int, alphas: Any, outputs: Any) -> Any:
    """Computes the paths' mean ED in PyTorch, with a batched SVD and solve."""
    torch = importlib.import_module("torch")
    degrees = torch.arange(degree + 1.0, device=outputs.device)
    damping = _DAMPING * torch.eye(degree + 1, device=outputs.device)
    centred = outputs - outputs.mean(1, keepdim=True)
    left, singular_values, _ = torch.linalg.svd(centred, full_matrices=False)
    scores = left[..., :_PCA_DIM] * singular_values[:, None, :_PCA_DIM]
    design = torch.cos(torch.arccos(2 * alphas - 1)[..., None] * degrees)
    coefficients = torch.linalg.solve(design.mT @ design + damping, design.mT @ scores)
    return (degrees[:, None] * coefficients.abs()).sum(1).mean()


def plain_torch(degree: int, alphas: jax.Array, outputs: jax.Array) -> Callable[[], Any]:
    """Returns a function that computes mean ED and its gradient in PyTorch."""
    torch = importlib.import_module("torch")
    device = torch_device()
    nodes = torch.tensor(np.array(alphas), device=device)
    values = torch.tensor(np.array(outputs), device=device, requires_grad=True)

    def run() -> tuple[float, Any]:
        ed = torch_ed(degree, nodes, values)
        (gradient,) = torch.autograd.grad(ed, values)
        return ed.item(), gradient

    return run


def contenders(shape: HeadShape) -> dict[str, timing.Contender]:
    """Returns each version of ED with its gradient, and PyTorch's only if it is installed."""
    alphas, outputs = random_paths(shape)
    versions = {}
    for name, mean_ed in (("ed_jax", library_ed), ("plain JAX", plain_jax)):
        with_gradient = jax.value_and_grad(functools.partial(mean_ed, shape.degree), argnums=1)
        versions[name] = timing.jitted(with_gradient, alphas, outputs)
    if importlib.util.find_spec("torch"):
        versions["PyTorch"] = timing.Contender(plain_torch(shape.degree, alphas, outputs))
    return versions


def compare(
    length: timing.RaceLength, shapes: Sequence[HeadShape] = SHAPES
) -> Iterator[timing.TimingRow]:
    """Yields a row for each shape and version, with the ED that the version computed."""
    for shape in shapes:
        versions = contenders(shape)
        times = timing.race(versions, length)
        for row in timing.rows(str(tuple(shape)), versions, times):
            ed, _ = versions[row["contender"]].run()
            row["ed"] = float(ed)
            yield row


def language_model_buffers() -> dict[str, float]:
    """Returns the MiB that XLA plans for each loss of a linear head with 32,000 classes."""
    weights = jax.ShapeDtypeStruct((64, 32_000), jnp.float32)
    states = jax.ShapeDtypeStruct((32, 128, 64), jnp.float32)
    tokens = jax.ShapeDtypeStruct((32, 128), jnp.int32)

    def cross_entropy(w: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(x @ w, y).mean(where=y >= 0)

    def penalty(w: jax.Array, x: jax.Array, y: jax.Array, anchored: bool = True) -> jax.Array:
        targets = y if anchored else None
        return ed_penalty(lambda x: x @ w, x, jax.random.key(0), targets=targets, where=y >= 0)

    losses: dict[str, Callable[..., jax.Array]] = {
        "cross-entropy": cross_entropy,
        "ED": penalty,
        "ED without anchors": functools.partial(penalty, anchored=False),
    }
    buffers = {}
    for name, loss in losses.items():
        with_gradient = jax.jit(jax.value_and_grad(loss))
        compilation = timing.compile_timed(with_gradient, weights, states, tokens)
        buffers[name] = compilation.buffers_mib or 0
    return buffers
